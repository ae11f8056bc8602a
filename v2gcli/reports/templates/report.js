// A click on a cell of a confusion matrix lists its shapes. `data` has the samples of each result of the page.
function createSampleFigure(resultIndex, { position, name, confidence, image }) {
  // The image of an error is already in the page's gallery of mistakes.
  const source = image ?? document.getElementById(`sample-${resultIndex}-${position}`)?.src;
  const caption = createElement(
    "figcaption",
    {},
    createElement("span", { className: "name" }, name),
    createElement("div", { className: "muted" }, confidence === null ? "" : `${Math.round(100 * confidence)}% confident`),
  );
  return createElement("figure", {}, source ? createElement("img", { alt: "", src: source }) : "", caption);
}

function showConfusionCell(resultIndex, trueLabel, predictedLabel) {
  const { classes, samples } = data[resultIndex];
  const cellSamples = samples.filter((sample) => sample.truth === trueLabel && sample.predicted === predictedLabel);
  const count = formatCount(cellSamples.length, "shape");
  getElement("cell-title").textContent = `${count} labelled ${classes[trueLabel]} and predicted as ${classes[predictedLabel]}`;
  getElement("cell-shapes").replaceChildren(...cellSamples.map((sample) => createSampleFigure(resultIndex, sample)));
  getElement("cell").showModal();
  getElement("cell").scrollTop = 0;
}

for (const button of document.querySelectorAll(".confusion button")) {
  button.addEventListener("click", () => showConfusionCell(...JSON.parse(button.dataset.cell)));
}
