// Photos and runs arrive by file dialog, drop, paste or webcam, and are uploaded byte for byte.
import { uploadFile } from "./connection.js";

function sendFiles(page, input, fileList) {
  if (!input || input.matches(":disabled")) return;
  const files = [...fileList].slice(0, input.multiple ? undefined : 1);
  const { limit: maxMegabytes, most: maxCount } = input.dataset;
  if (files.length > maxCount) return page.showStatus(`Choose at most ${maxCount} files.`);
  const action = { do: input.dataset.do, name: input.name };
  files.forEach((file, index) => {
    const position = files.length > 1 ? ` (${index + 1} of ${files.length})` : "";
    const showProgress = (fraction) => {
      const note = page.hasPendingAction("start") ? " The run starts after it." : "";
      page.showStatus(`Uploading ${file.name}${position}: ${Math.round(100 * fraction)}%.${note}`);
    };
    const refusal = `${file.name}: larger than the limit of ${maxMegabytes} MB.`;
    const upload = async () => ({ file: await uploadFile(file, showProgress), value: file.name });
    if (file.size > maxMegabytes * 1e6) {
      if (input.multiple) page.sendAction({ ...action, value: `Skipped ${refusal}` });
      else page.showStatus(refusal);
    } else if (action.do === "check_copy") page.copyChecker.setFile(file);
    else page.sendAction(action, upload);
  });
}

async function takePhoto(app) {
  const stream = await navigator.mediaDevices.getUserMedia({ video: true });
  const dialog = Object.assign(document.createElement("dialog"), {
    className: "webcam",
    innerHTML: `<video autoplay playsinline muted></video><form method="dialog">
      <button value="take" autofocus>Take the photo</button><button value="">Cancel</button></form>`,
  });
  const video = Object.assign(dialog.firstChild, { srcObject: stream });
  app.appendChild(dialog).showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  const files = [];
  if (dialog.returnValue && video.videoWidth) {
    const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight);
    canvas.getContext("2d").drawImage(video, 0, 0);
    files.push(new File([await canvas.convertToBlob()], "webcam.png"));
  }
  stream.getTracks().forEach((track) => track.stop());
  dialog.remove();
  return files;
}

export function listenToUploads(page) {
  const { app } = page;
  const findOwnInput = (node) => node?.closest(".picker, [data-drop]")?.querySelector("input[type=file]");
  const findNearestInput = (node) =>
    findOwnInput(node) ?? app.querySelector("[data-drop] input[type=file]") ?? app.querySelector(".picker input[type=file]");
  let lastInput = null;

  app.addEventListener("change", ({ target }) => {
    if (target.type !== "file") return;
    sendFiles(page, target, target.files);
    target.value = "";
  });
  app.addEventListener("click", ({ target }) => {
    if (!target.closest("[data-webcam]")) return;
    takePhoto(app).then(
      (files) => sendFiles(page, findOwnInput(target), files),
      () => page.showStatus("The browser gave no access to a camera."),
    );
  });
  for (const type of ["pointerover", "focusin"]) {
    app.addEventListener(type, ({ target }) => (lastInput = findOwnInput(target) ?? lastInput));
  }
  document.addEventListener("paste", ({ clipboardData }) => {
    sendFiles(page, findNearestInput(lastInput?.isConnected ? lastInput : null), clipboardData.files);
  });
  document.addEventListener("dragover", (event) => event.preventDefault());
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    if (event.dataTransfer.files.length) sendFiles(page, findNearestInput(event.target), event.dataTransfer.files);
    else page.showStatus("That is a link, not a file. Save or copy the picture, then drop or paste it here.");
  });
}
