// The user interface of the labelling page. label_store.js has the edits.
// The cells that import reads as no label.
const NO_LABEL_PATTERN = /^((unlabell?ed|no[ _-]?labels?)([ _-]?(set|data|split|pool|shapes))?|#?n\/a|na|<na>|nan|null|\?)$/i;
const MAX_COMPLETIONS = 8;
const KEEP_ALL = -1;
const { items, shapes } = data;
const classInput = getElement("class-input");
const shownIndices = new Set(items.flatMap((item) => item.sample_indices));

let classes = new Map();
let completions = [];
let completionIndex = 0;
let retainedIndex; // The sample index of the duplicate to keep, or KEEP_ALL.

const getCurrentItem = () => items[session.itemIndex];
const isGroup = (item) => item.sample_indices.length > 1;
const isDecided = (item) => item.sample_indices.some((index) => getValue(getShapeKey(index)) !== null);
const getSuggestedClass = (item) => getRenamedClass(item.suggested ?? "");
const normaliseClassName = (text) => text.normalize("NFC").replace(/[\s\p{Cc}]+/gu, " ").trim();
const findClass = (text) => classes.keys().find((name) => name.toLowerCase() === text.toLowerCase());

function formatState({ label, isExcluded, isConfirmed }) {
  return isExcluded ? "left out" : (label || "no label") + (isConfirmed ? " (confirmed)" : "");
}

/** Return the distinct states of an item's shapes, as text. */
const formatItemState = (item) => [...new Set(item.sample_indices.map(getShapeState).map(formatState))].join(" / ");

/** Return the label that all the included shapes of an item have, or "". */
function getCommonLabel(item) {
  const states = item.sample_indices.map(getShapeState).filter((state) => !state.isExcluded);
  return new Set(states.map((state) => state.label)).size === 1 ? states[0].label : "";
}

function showMessage(text, isError = false) {
  for (const element of document.querySelectorAll(".message")) {
    element.textContent = element.title = text;
    element.classList.toggle("error", isError);
  }
}

// Rendering

const cards = items.map((item, itemIndex) => {
  const shape = shapes[item.sample_indices[0]];
  const kinds = new Set(item.findings.map(([, kind]) => kind));
  const caption = createElement(
    "figcaption",
    {},
    createElement("b"),
    createElement("span", { className: "name" }, shape.name),
    createElement("div", { className: "muted" }, formatDimensions(shape.dimensions)),
    createElement("div", { className: "finding" }, [...kinds, ...(isGroup(item) ? [`${item.sample_indices.length} files`] : [])].join(", ")),
  );
  const image = createElement("img", { alt: "", loading: "lazy", decoding: "async", src: shape.image });
  return createElement("figure", { onclick: () => selectItem(itemIndex) }, image, caption);
});

function renderCards() {
  items.forEach((item, itemIndex) => {
    const card = cards[itemIndex];
    const title = card.lastChild.firstChild;
    const state = formatItemState(item);
    const text = state === "no label" && !isDecided(item) && getSuggestedClass(item) ? getSuggestedClass(item) + "?" : state;
    const className = state === "left out" ? "excluded" : isDecided(item) ? "decided" : "";
    if (title.textContent !== text) title.textContent = text;
    if (card.className !== className) card.className = className;
  });
}

function renderClassButtons(counts) {
  const buttons = [...classes].map(([name, key]) =>
    createElement(
      "button",
      { title: name, onclick: ignoreDoubleClick(() => labelItem(name)) },
      key && createElement("kbd", {}, key),
      createElement("span", { className: "name" }, name),
      createElement("small", {}, String(counts.get(name) ?? 0)),
    ),
  );
  getElement("classes").replaceChildren(...buttons);
}

function renderClassEditor(counts) {
  const rows = [...classes].map(([name, key]) => {
    const options = ["", ...CLASS_KEYS].map((option) => new Option(option || "–", option, false, option === key));
    const keySelect = createElement("select", { ariaLabel: `Key of ${name}` }, ...options);
    keySelect.onchange = () => assignClassKey(name, keySelect.value);
    const nameInput = createElement("input", { value: name, maxLength: 200, ariaLabel: `Name of ${name}` });
    nameInput.setAttribute("list", "class-names");
    const renameButton = createElement("button", { className: "rename", disabled: true }, "Rename");
    nameInput.oninput = () => {
      const text = normaliseClassName(nameInput.value);
      renameButton.disabled = text === "" || text === name;
      renameButton.textContent = (findClass(text) ?? name) === name ? "Rename" : "Merge";
    };
    function handleSubmit(event) {
      event.preventDefault();
      const text = normaliseClassName(nameInput.value);
      if (validateClassName(text)) renameClass(name, (findClass(text) ?? name) === name ? text : findClass(text));
    }
    const onclick = ignoreDoubleClick(() => renameClass(name, ""));
    const deleteButton = createElement("button", { type: "button", className: "delete", onclick }, "Delete");
    const count = createElement("small", {}, formatCount(counts.get(name) ?? 0, "shape"));
    return createElement("form", { onsubmit: handleSubmit }, keySelect, nameInput, count, renameButton, deleteButton);
  });
  getElement("class-rows").replaceChildren(...rows);
  getElement("class-names").replaceChildren(...classes.keys().map((name) => new Option(name)));
}

function createShapeDetails(item, sampleIndex) {
  const shape = shapes[sampleIndex];
  const findings = item.findings.filter(([index]) => index === sampleIndex);
  return createElement(
    "div",
    {},
    createElement("b", { className: "name" }, shape.name),
    " ",
    createElement("span", { className: "state name" }, formatState(getShapeState(sampleIndex))),
    createElement("div", { className: "details name" }, formatShapeDetails(shape)),
    ...findings.map(([, kind, reason]) => createElement("div", { className: "finding name" }, `${kind}: ${reason}`)),
  );
}

function createShapeButton(sampleIndex) {
  const shape = shapes[sampleIndex];
  const image = createElement("img", { alt: `${shape.name}, from four sides`, src: shape.image });
  return createElement("button", { className: "enlarge", title: "Enlarge and rotate", onclick: () => openViewer(shape) }, image);
}

function createRetainOption(sampleIndex, text) {
  const onchange = () => (retainedIndex = sampleIndex);
  const input = createElement("input", { type: "radio", name: "keep", checked: sampleIndex === retainedIndex, onchange });
  return createElement("label", {}, input, text);
}

function renderCurrentItem() {
  const item = getCurrentItem();
  const indices = item.sample_indices;
  const includedIndices = indices.filter((index) => !getShapeState(index).isExcluded);
  const keepsAll = isDecided(item) ? includedIndices.length > 1 : item.keep_all;
  retainedIndex = keepsAll ? KEEP_ALL : (includedIndices[0] ?? indices[0]);
  const createMember = (index) =>
    createElement("div", { className: "member" }, createRetainOption(index, "Keep only this"), createShapeButton(index), createShapeDetails(item, index));
  const children = isGroup(item)
    ? [
        createElement("p", {}, createRetainOption(KEEP_ALL, `Keep all ${indices.length} duplicates`)),
        ...indices.map(createMember),
      ]
    : [createShapeButton(indices[0]), createShapeDetails(item, indices[0])];
  getElement("current").replaceChildren(...children);
  getElement("suggested").textContent = getElement("accept").title = getSuggestedClass(item);
  getElement("accept").disabled = !getSuggestedClass(item);
  getElement("confirm").disabled = !getCommonLabel(item);
  getElement("exclude-text").textContent = isGroup(item) ? "Leave copies out" : "Leave out";
  const decidedCount = items.filter(isDecided).length;
  getElement("progress").textContent = `${session.itemIndex + 1} of ${items.length}; ${decidedCount} decided`;
}

/** List the edits that have no card: renamed classes of the table, and shapes that were decided on another page. */
function renderOtherEdits() {
  const renamedClasses = [...new Set(shapeRows.map((row) => row[LABEL_COLUMN]))].filter((name) => getRenamedClass(name) !== name);
  const classLines = renamedClasses.map((name) => `class ${name}: ${getRenamedClass(name) || "deleted"}`);
  const shapeLines = shapeRows.flatMap((row, index) =>
    shownIndices.has(index) || getValue(getShapeKey(index)) === null ? [] : [`${row[FILE_COLUMN]}: ${formatState(getShapeState(index))}`],
  );
  const lines = [...classLines, ...shapeLines];
  getElement("other-edits").hidden = !lines.length;
  getElement("other-edits-summary").textContent = `${formatCount(lines.length, "change")} to shapes that are not on this page`;
  getElement("other-edits-list").textContent = lines.join("\n");
}

function listUnsavedEdits() {
  const shapeCount = listShapeRecordKeys().filter((key) => isUnsaved(records.get(key))).length;
  const hasClassEdits = listClassRecordKeys().some((key) => isUnsaved(records.get(key)));
  return [shapeCount && formatCount(shapeCount, "shape"), hasClassEdits && "class changes"].filter(Boolean);
}

function renderSaveStatus() {
  const unsavedEdits = listUnsavedEdits();
  const location = isStorageAvailable ? "Kept in this browser." : "This browser cannot keep them: save before you close the page.";
  const status = getElement("save-status");
  status.textContent = unsavedEdits.length ? `Not saved yet: ${unsavedEdits.join(", and ")}. ${location}` : "No unsaved changes.";
  status.className = unsavedEdits.length ? (isStorageAvailable ? "warning" : "error") : "muted";
}

function renderPage() {
  const counts = countLabels();
  classes = computeClasses();
  renderCards();
  renderClassButtons(counts);
  if (getElement("class-editor").open) renderClassEditor(counts);
  if (items.length) renderCurrentItem();
  renderOtherEdits();
  getElement("undo").disabled = !session.undoStack.length;
  getElement("redo").disabled = !session.redoStack.length;
  writeSession();
  renderSaveStatus();
}

// Actions

function selectItem(itemIndex) {
  if (items.length) {
    cards[session.itemIndex]?.removeAttribute("aria-current");
    session.itemIndex = Math.min(Math.max(itemIndex, 0), items.length - 1);
    cards[session.itemIndex].setAttribute("aria-current", "true");
  }
  classInput.value = "";
  renderCompletions();
  renderPage();
  cards[session.itemIndex]?.scrollIntoView({ block: "nearest" });
}

/** Set each shape of the current item to the state that `computeState(sampleIndex)` returns, and advance. */
function decideItem(computeState) {
  readRecords();
  const item = getCurrentItem();
  const previousState = formatItemState(item);
  const edits = item.sample_indices.map((index) => [getShapeKey(index), computeState(index)]);
  const includedIndices = item.sample_indices.filter((_, position) => !edits[position][1].isExcluded);
  const name = shapes[includedIndices[0] ?? item.sample_indices[0]].name;
  const copyCount = item.sample_indices.length - 1;
  const copies = copyCount ? `; ${formatCount(copyCount, "duplicate")} ${includedIndices.length > 1 ? "too" : "left out"}` : "";
  const state = (edits.find(([, { isExcluded }]) => !isExcluded) ?? edits[0])[1];
  const newClass = state.label && !state.isExcluded && !classes.has(state.label) ? ", a new class" : "";
  const description = `${formatState(state)}${newClass} (was ${previousState}): ${name}${copies}`;
  commitAction(description, session.itemIndex, edits);
  showMessage(description);
  selectItem(session.itemIndex + 1);
}

function labelItem(label, isConfirmed = false) {
  const excludesDuplicates = isGroup(getCurrentItem()) && retainedIndex !== KEEP_ALL;
  decideItem((index) => ({ label, isExcluded: excludesDuplicates && index !== retainedIndex, isConfirmed }));
}

/** Exclude the current shape. Of a group of duplicates, one always stays. */
function excludeItem() {
  const item = getCurrentItem();
  const includedIndex = isGroup(item) && (retainedIndex === KEEP_ALL ? item.sample_indices[0] : retainedIndex);
  decideItem((index) => ({ ...getShapeState(index), isExcluded: index !== includedIndex }));
}

function validateClassName(name) {
  if (NO_LABEL_PATTERN.test(name)) showMessage(`In a table, "${name}" means no label. Choose another class name.`, true);
  return !NO_LABEL_PATTERN.test(name);
}

function commitClassAction(description, edits) {
  commitAction(description, session.itemIndex, edits);
  showMessage(description);
  renderPage();
}

function renameClass(oldName, newName) {
  readRecords();
  const count = formatCount(countLabels().get(oldName) ?? 0, "shape");
  const change = classes.has(newName) ? `Merged ${oldName} into ${newName}` : `Renamed ${oldName} to ${newName}`;
  commitClassAction(newName ? `${change}: ${count}` : `Deleted ${oldName}: ${count} now unlabelled`, listRenameEdits(oldName, newName));
}

/** Give a class a shortcut key. The class that had it gets this one's previous key. */
function assignClassKey(className, newKey) {
  readRecords();
  const entries = [...classes].map(([name, key]) => [name, name === className ? newKey : key && key === newKey ? classes.get(className) : key]);
  commitClassAction(`Key of ${className}: ${newKey || "none"}`, [["classes", entries]]);
}

function moveInHistory(source, target, verb) {
  const action = source.at(-1);
  if (!action) return showMessage(`Nothing can be ${verb.toLowerCase()} on this page.`);
  readRecords();
  if (revertAction(source, target)) showMessage(`${verb}: ${action.description}`);
  else showMessage(`Not ${verb.toLowerCase()}, since another tab has changed it: ${action.description}`, true);
  selectItem(action.itemIndex);
}

const itemActions = {
  accept: () => (getSuggestedClass(getCurrentItem()) ? labelItem(getSuggestedClass(getCurrentItem())) : classInput.focus()),
  confirm: () => getCommonLabel(getCurrentItem()) && labelItem(getCommonLabel(getCurrentItem()), true),
  clear: () => labelItem(""),
  exclude: excludeItem,
};
const pageActions = {
  back: () => selectItem(session.itemIndex - 1),
  skip: () => selectItem(session.itemIndex + 1),
  undo: () => moveInHistory(session.undoStack, session.redoStack, "Undone"),
  redo: () => moveInHistory(session.redoStack, session.undoStack, "Redone"),
  save() {
    readRecords();
    downloadTable();
    showMessage(`Saved labels.csv to this browser's downloads: ${formatCount(table.rows.length, "row")}`);
    renderPage();
  },
  "edit-classes"() {
    getElement("class-editor").showModal();
    renderPage();
  },
};

// Input

/** List the classes that contain the typed text, prefix matches first, and then the text itself as a new class. */
function updateCompletions() {
  const text = normaliseClassName(classInput.value);
  const getOffset = (name) => name.toLowerCase().indexOf(text.toLowerCase());
  const matches = [...classes.keys()].filter((name) => getOffset(name) >= 0);
  matches.sort((first, second) => getOffset(first) - getOffset(second) || first.length - second.length);
  completions = [...matches.slice(0, MAX_COMPLETIONS), ...(findClass(text) ? [] : [text])];
  completionIndex = 0;
  renderCompletions();
}

function renderCompletions() {
  if (!classInput.value.trim()) completions = [];
  const options = completions.map((name, index) => {
    const properties = { role: "option", ariaSelected: String(index === completionIndex), onclick: () => acceptCompletion(name) };
    return createElement("li", properties, classes.has(name) ? name : `New class: ${name}`);
  });
  getElement("completions").replaceChildren(...options);
  classInput.ariaExpanded = String(options.length > 0);
}

function acceptCompletion(name) {
  if (name !== undefined && !validateClassName(name)) return;
  classInput.blur();
  if (name !== undefined) labelItem(name);
}

function moveCompletion(step) {
  completionIndex = (completionIndex + step + completions.length) % completions.length;
  renderCompletions();
}

function cancelTyping() {
  classInput.blur();
  selectItem(session.itemIndex);
}

// No letter is a shortcut, so that typing a class name can never trigger an action.
const INPUT_KEYS = new Map([
  ["Enter", () => acceptCompletion(completions[completionIndex])],
  ["ArrowDown", () => moveCompletion(1)],
  ["ArrowUp", () => moveCompletion(-1)],
  ["Escape", cancelTyping],
]);
const ITEM_KEYS = new Map([
  ["Enter", itemActions.accept],
  ["=", itemActions.confirm],
  ["Delete", itemActions.clear],
  ["Shift+Delete", itemActions.exclude],
  ["+", () => openViewer(shapes[getCurrentItem().sample_indices[0]])],
  ...[" ", "ArrowRight", "ArrowDown"].map((key) => [key, pageActions.skip]),
  ...["ArrowLeft", "ArrowUp"].map((key) => [key, pageActions.back]),
]);

function findKeyAction({ key, target, shiftKey, ctrlKey, metaKey, altKey }) {
  const isTyping = target.matches("input:not([type=radio])");
  if ((ctrlKey || metaKey) && !altKey) {
    const historyActions = isTyping ? {} : { z: shiftKey ? pageActions.redo : pageActions.undo, y: pageActions.redo };
    return { ...historyActions, s: pageActions.save }[key.toLowerCase()];
  }
  if (target === classInput) return INPUT_KEYS.get(key);
  if (altKey || !items.length || document.querySelector("dialog[open]")) return undefined;
  if (target.matches("button, summary") && (key === "Enter" || key === " ")) return undefined;
  if (target.matches("input") && (key.startsWith("Arrow") || key === " ")) return undefined;
  if (CLASS_KEYS.includes(key)) {
    const [name] = classes.entries().find(([, classKey]) => classKey === key) ?? [];
    return () => (name ? labelItem(name) : showMessage(`No class has the key ${key}.`, true));
  }
  return ITEM_KEYS.get(shiftKey && key === "Delete" ? "Shift+Delete" : key);
}

function handleKeyDown(event) {
  if (event.isComposing) return;
  const action = findKeyAction(event);
  // A held key repeats navigation only. Enter would also repeat the click of a focused button.
  if (action || (event.repeat && event.key === "Enter")) event.preventDefault();
  if (action && (!event.repeat || event.key.startsWith("Arrow"))) action();
  const isText = [...event.key].length === 1 ? event.key !== " " : ["Dead", "Process"].includes(event.key);
  if (!action && isText && !event.ctrlKey && !event.metaKey) classInput.focus(); // The browser then inserts the character.
}

/** Wrap a click handler that advances to the next shape, which the second click of a double click would change too. */
function ignoreDoubleClick(action) {
  return (event) => event.detail <= 1 && items.length && action();
}

for (const [id, action] of Object.entries(itemActions)) getElement(id).onclick = ignoreDoubleClick(action);
for (const [id, action] of Object.entries(pageActions)) getElement(id).onclick = action;
classInput.addEventListener("input", updateCompletions);
addEventListener("keydown", handleKeyDown);
// A clicked control must not take the focus, or Enter and Space would activate it again.
getElement("panel").addEventListener("mousedown", (event) => event.target.closest("button, li, summary") && event.preventDefault());
getElement("current").addEventListener("click", (event) => event.pointerType && event.target.matches("input") && event.target.blur());
addEventListener("beforeunload", (event) => !isStorageAvailable && listUnsavedEdits().length && event.preventDefault());
addEventListener("storage", (event) => {
  if (event.key !== RECORDS_STORAGE_KEY) return;
  readRecords(); // Another tab has made an edit.
  renderPage();
});

initialiseStore();
getElement("cards").append(...cards);
getElement("item-controls").hidden = !items.length;
if (!items.length) showMessage("Nothing was found.");
selectItem(session.itemIndex ?? items.findIndex((item) => !isDecided(item)));
