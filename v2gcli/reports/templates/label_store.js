// The user's edits to the label table, with undo and redo.
//
// Edits are records of { value, savedValue, savedTime } in localStorage, which all pages of a dataset read. Their keys:
//   "shape ID"     { label, isExcluded, isConfirmed }, in place of the shape's row of the table
//   "rename NAME"  the new name of a class of the table; "" if the class was deleted
//   "classes"      [name, shortcut key] of each class
// The undo history belongs to one page in one tab, and is in sessionStorage.
const { table } = data;
const [FILE_COLUMN, LABEL_COLUMN, SPLIT_COLUMN] = [0, 1, 2];
const CLASS_KEYS = [..."1234567890"];
const MAX_UNDO_ACTIONS = 1000;
const RECORDS_STORAGE_KEY = "v2g dataset " + table.dataset_id;
const SESSION_STORAGE_KEY = "v2g page " + data.page_id;
const [CONFIRMED_LABEL_COLUMN, CLASS_KEY_COLUMN] = [data.confirmed_label_column, data.class_key_column].map((name) =>
  table.column_names.indexOf(name),
);
const shapeRows = table.rows.slice(0, table.shape_ids.length);

let records = new Map();
let session = { undoStack: [], redoStack: [], itemIndex: null };
let isStorageAvailable = true;

const isEqual = (first, second) => JSON.stringify(first ?? null) === JSON.stringify(second ?? null);
const isUnsaved = (record) => record !== undefined && !isEqual(record.value, record.savedValue);
const getShapeKey = (sampleIndex) => "shape " + table.shape_ids[sampleIndex];

function accessStorage(operation) {
  try {
    operation();
  } catch {
    isStorageAvailable = false; // Storage is disabled or full, which the save status reports.
  }
}

function readRecords() {
  if (isStorageAvailable) accessStorage(() => (records = new Map(JSON.parse(localStorage.getItem(RECORDS_STORAGE_KEY)))));
}

function writeRecords() {
  accessStorage(() => localStorage.setItem(RECORDS_STORAGE_KEY, JSON.stringify([...records])));
}

function writeSession() {
  accessStorage(() => sessionStorage.setItem(SESSION_STORAGE_KEY, JSON.stringify(session)));
}

/** Return the record, unless it was saved before the table was last modified: the table then supersedes it. */
function getActiveRecord(key) {
  const record = records.get(key);
  return isUnsaved(record) || record?.savedTime > table.modified_time ? record : undefined;
}

const getValue = (key) => getActiveRecord(key)?.value ?? null;
const setValue = (key, value) => records.set(key, { ...getActiveRecord(key), value });
const getRenamedClass = (name) => name && (getValue("rename " + name) ?? name);

function getShapeState(sampleIndex) {
  const row = shapeRows[sampleIndex];
  const label = getRenamedClass(row[LABEL_COLUMN]);
  const isConfirmed = label !== "" && row[CONFIRMED_LABEL_COLUMN] === row[LABEL_COLUMN];
  return getValue(getShapeKey(sampleIndex)) ?? { label, isExcluded: false, isConfirmed };
}

/** Return a Map from each label to its number of shapes, not counting excluded ones. */
function countLabels() {
  const counts = new Map();
  shapeRows.forEach((_, sampleIndex) => {
    const { label, isExcluded } = getShapeState(sampleIndex);
    if (label && !isExcluded) counts.set(label, (counts.get(label) ?? 0) + 1);
  });
  return counts;
}

const tableClassKeys = new Map(
  shapeRows.filter((row) => row[CLASS_KEY_COLUMN] && row[LABEL_COLUMN]).map((row) => [row[LABEL_COLUMN], row[CLASS_KEY_COLUMN]]),
);

/** Return a Map from each class to its shortcut key, or "". A known class keeps its key, and a new one gets a free key. */
function computeClasses() {
  const activeClasses = getValue("classes") ?? [];
  const labels = [...countLabels()].sort((first, second) => second[1] - first[1]).map(([label]) => label);
  const names = new Set([...activeClasses.map(([name]) => name), ...labels]);
  const freeKeys = new Set(CLASS_KEYS);
  const classes = new Map();
  for (const [name, key] of [...activeClasses, ...tableClassKeys, ...(records.get("classes")?.value ?? [])]) {
    if (names.has(name) && !classes.has(name) && (key === "" || freeKeys.delete(key))) classes.set(name, key);
  }
  for (const name of names.difference(classes)) {
    const [key = ""] = freeKeys;
    freeKeys.delete(key);
    classes.set(name, key);
  }
  return classes;
}

function initialiseStore() {
  readRecords();
  accessStorage(() => (session = JSON.parse(sessionStorage.getItem(SESSION_STORAGE_KEY)) ?? session));
  // Store the keys that the table's classes were just given, for later rounds. This is not an edit of the user's.
  const value = [...computeClasses()];
  if (!isUnsaved(records.get("classes"))) records.set("classes", { value, savedValue: value, savedTime: Date.now() });
  writeRecords();
}

/** Apply `edits`, a list of [key, value], as one action that can be undone. */
function commitAction(description, itemIndex, edits) {
  const changes = [];
  function applyEdit([key, value]) {
    if (isEqual(getValue(key), value)) return;
    changes.push({ key, before: getValue(key), after: value });
    setValue(key, value);
  }
  edits.forEach(applyEdit);
  applyEdit(["classes", [...computeClasses()]]);
  if (!changes.length) return;
  session.undoStack = [...session.undoStack, { description, itemIndex, changes }].slice(-MAX_UNDO_ACTIONS);
  session.redoStack = [];
  writeRecords();
}

/** Revert the last action of `source` and move it to `target`. Return false if another tab has overwritten its edits. */
function revertAction(source, target) {
  const action = source.pop();
  if (action.changes.some(({ key, after }) => key !== "classes" && !isEqual(getValue(key), after))) return false;
  const changes = action.changes.toReversed().map(({ key, before, after }) => ({ key, before: after, after: before }));
  for (const { key, after } of changes) setValue(key, after);
  target.push({ ...action, changes });
  writeRecords();
  return true;
}

/** Return the edits that move every shape of a class to `newName`: a new class, an existing one, or "" for no label. */
function listRenameEdits(oldName, newName) {
  const edits = getValue("rename " + oldName) === null ? [["rename " + oldName, newName]] : [];
  for (const key of records.keys()) {
    const value = getValue(key);
    if (key.startsWith("rename ") && value === oldName) edits.push([key, newName]);
    if (key.startsWith("shape ") && value?.label === oldName) {
      edits.push([key, { ...value, label: newName, isConfirmed: value.isConfirmed && newName !== "" }]);
    }
  }
  const classes = computeClasses();
  const isRemoved = newName === "" || classes.has(newName);
  const entries = [...classes].filter(([name]) => !(isRemoved && name === oldName));
  return [...edits, ["classes", entries.map(([name, key]) => [name === oldName ? newName : name, key])]];
}

const listClassRecordKeys = () => [...records.keys()].filter((key) => !key.startsWith("shape "));
const listShapeRecordKeys = () => shapeRows.map((_, sampleIndex) => getShapeKey(sampleIndex));

function formatCsvCell(text) {
  const escaped = /^[=+\-@\t\r]/.test(text) ? "'" + text : text; // A spreadsheet would evaluate it as a formula.
  return /[",;\n\r]/.test(escaped) ? `"${escaped.replaceAll('"', '""')}"` : escaped;
}

function formatTable() {
  const classes = computeClasses();
  const pageColumns = [data.confirmed_label_column, data.class_key_column];
  const removePageColumns = (row) => row.filter((_, column) => !pageColumns.includes(table.column_names[column]));
  const rows = table.rows.map((row, sampleIndex) => {
    if (sampleIndex >= shapeRows.length) return [...removePageColumns(row), "", ""];
    const { label, isExcluded, isConfirmed } = getShapeState(sampleIndex);
    // An excluded shape keeps its row, or import would add it again as a new file of the library.
    if (isExcluded) return [...removePageColumns(row.with(LABEL_COLUMN, "").with(SPLIT_COLUMN, "excluded")), "", ""];
    return [...removePageColumns(row.with(LABEL_COLUMN, label)), isConfirmed ? label : "", classes.get(label) ?? ""];
  });
  const header = [...removePageColumns(table.column_names), ...pageColumns];
  return [header, ...rows].map((row) => row.map(formatCsvCell).join(",") + "\r\n").join("");
}

function downloadTable() {
  const savedTime = Date.now();
  // The byte order mark makes Excel read the file as UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", formatTable()], { type: "text/csv" }));
  for (const key of [...listClassRecordKeys(), ...listShapeRecordKeys()]) {
    const record = getActiveRecord(key);
    if (record) records.set(key, { value: record.value, savedValue: record.value, savedTime });
  }
  writeRecords();
  createElement("a", { href, download: "labels.csv" }).click();
}
