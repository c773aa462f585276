// The "Your copy" section. Each cell with data-endpoint names a documented endpoint, which is called with the file.
import { callQueuedEndpoint, uploadFile } from "./connection.js";

const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
const RESULT_FORMATTERS = {
  "/classify": ({ predictions: [{ label, probability }] }) => [label, formatPercent(probability)],
  "/ask": ({ answer, p_yes: pYes }) => [answer, pYes === null ? "" : `P(yes) ${formatPercent(pYes)}`],
};

/** Return the colour class of the result in `cell`'s row that reads `text`, the clean image's first; or "" if none does. */
function findMatchingRole(cell, text) {
  const results = [...cell.closest(".verdict").querySelectorAll(".cell > b, .bars li")];
  return results.find((result) => result.firstChild.textContent === text)?.className ?? "";
}

function fillCell(cell, text, note) {
  Object.assign(cell.querySelector("b"), { textContent: text, className: findMatchingRole(cell, text) });
  cell.querySelector("small").textContent = note;
}

export function createCopyChecker(app) {
  let copy = null;
  let isCalling = false;

  const listEmptyCells = () => [...app.querySelectorAll("[data-endpoint]")].filter((cell) => !copy.cells.has(cell));

  // One call at a time, since each holds one of the browser's six connections.
  async function callEndpoints({ file, cells }) {
    const upload = uploadFile(file); // for each series of calls, since the server's copy expires
    for (const cell of listEmptyCells()) {
      if (copy.file !== file || !cell.isConnected) break;
      cells.add(cell);
      const { endpoint, arguments: encodedArguments } = cell.dataset;
      const [text, note] = await upload
        .then((path) => ({ path, orig_name: file.name, meta: { _type: "gradio.FileData" } }))
        .then((image) => callQueuedEndpoint(endpoint, [image, ...JSON.parse(encodedArguments)]))
        .then(RESULT_FORMATTERS[endpoint])
        .catch((error) => ["", error.message]);
      if (copy.file === file) fillCell(cell, text, note);
    }
  }

  /** Show the copy beside the run that it was given for, and fill the cells that lack a result. Call it after each redraw. */
  async function updateSection() {
    if (!copy || copy.sectionId !== app.querySelector(".copy")?.id) return;
    const image = app.querySelector("#copy img");
    if (image.src !== copy.url) Object.assign(image, { src: copy.url, hidden: false });
    const emptyCells = listEmptyCells();
    for (const cell of emptyCells) fillCell(cell, "", "Waiting…");
    if (isCalling || !emptyCells.length) return;
    isCalling = true;
    await callEndpoints(copy);
    isCalling = false;
    updateSection();
  }

  function setFile(file) {
    if (copy) URL.revokeObjectURL(copy.url);
    copy = { file, url: URL.createObjectURL(file), cells: new WeakSet(), sectionId: app.querySelector(".copy").id };
    updateSection();
  }

  return { setFile, updateSection };
}
