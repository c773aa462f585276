// The Camera tab. A frame is captured only when it can be sent, and is shown together with its labels.
import { sleep } from "./connection.js";

const FRAME_SIDE = 224;
const SWAY_MS = 900;
const RETRY_MS = 1000;
const FRAMES_IN_FLIGHT = 2; // one is encoded, sent or drawn while the server attacks the other
const RATE_WINDOW = 10; // frames

async function openCameraFeed() {
  const stream = await navigator.mediaDevices.getUserMedia({ video: { width: 640, height: 480 } });
  const video = Object.assign(document.createElement("video"), { srcObject: stream, muted: true, playsInline: true });
  await video.play();
  return {
    source: video,
    getSize: () => [video.videoWidth, video.videoHeight],
    zoom: 1,
    close: () => stream.getTracks().forEach((track) => track.stop()),
  };
}

async function openSampleFeed(url) {
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  return { source: image, getSize: () => [image.width, image.height], zoom: 0.9, sways: true, close() {} };
}

function captureFrame(context, { source, getSize, zoom, sways }) {
  const [width, height] = getSize();
  const side = zoom * Math.min(width, height);
  const phase = sways ? performance.now() / SWAY_MS : 0;
  const left = ((width - side) / 2) * (1 + Math.sin(phase));
  const top = ((height - side) / 2) * (1 + Math.sin(1.7 * phase));
  context.imageSmoothingQuality = "high";
  context.drawImage(source, left, top, side, side, 0, 0, FRAME_SIDE, FRAME_SIDE);
  return context.canvas.toDataURL("image/jpeg", 0.95);
}

async function decodeImage(src) {
  const image = Object.assign(new Image(), { src });
  await image.decode();
  return image;
}

function formatRate(timings) {
  const seconds = (timings.at(-1).shownAt - timings[0].shownAt) / 1000;
  const lag = timings.reduce((sum, { capturedAt, shownAt }) => sum + shownAt - capturedAt, 0) / timings.length / 1000;
  return `${((timings.length - 1) / seconds).toFixed(1)} frames a second, ${lag.toFixed(2)} s behind. None is stored.`;
}

export function createCamera(page) {
  const { app } = page;
  const canvas = Object.assign(document.createElement("canvas"), { width: FRAME_SIDE, height: FRAME_SIDE });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  let activeFeed = null;
  let shownFrame = null;
  let timings = [];
  let discardBefore = 0; // frames captured earlier are out of order, or from another attack

  const showStatus = (text) => app.querySelector("#feed-status")?.replaceChildren(text);

  function fillFigures(images, labels, outcome) {
    const figures = app.querySelectorAll("#frames figure");
    figures.forEach((figure, index) => {
      const previous = figure.querySelector("img");
      previous.replaceWith(Object.assign(images[index], { alt: previous.alt }));
      figure.querySelector("b").textContent = labels[index];
    });
    if (!figures.length) return;
    figures[1].querySelector("b").className = `claim ${outcome?.role ?? ""}`;
    const textContent = outcome ? `Adversarial: ${outcome.text}` : "Adversarial";
    Object.assign(figures[1].querySelector("figcaption"), { className: outcome?.role ?? "", textContent });
  }

  function clearFrames() {
    discardBefore = performance.now();
    shownFrame = null;
    timings = [];
    const createPlaceholder = () => Object.assign(new Image(), { hidden: true });
    fillFigures([createPlaceholder(), createPlaceholder()], ["", ""]);
  }

  async function processFrames(feed) {
    while (activeFeed === feed) {
      const capturedAt = performance.now();
      const frame = captureFrame(context, feed);
      const reply = await page.attackFrame(frame).catch(() => ({ error: "The server does not answer." }));
      const images = reply.image && (await Promise.all([frame, reply.image].map(decodeImage)));
      if (activeFeed !== feed || capturedAt < discardBefore) continue;
      if (images) {
        fillFigures(images, reply.labels, reply.outcome);
        discardBefore = capturedAt;
        shownFrame = frame;
        timings = [...timings, { capturedAt, shownAt: performance.now() }].slice(-RATE_WINDOW);
        if (timings.length > FRAMES_IN_FLIGHT) showStatus(formatRate(timings));
      } else if (reply.error) {
        clearFrames();
        showStatus(reply.error);
        await sleep(RETRY_MS);
      }
    }
  }

  function stopFeed() {
    activeFeed?.close();
    activeFeed = null;
    timings = [];
  }

  async function startFeed(openFeed) {
    showStatus("Starting; a model's first use loads it…");
    const placeholder = { close() {} };
    activeFeed = placeholder;
    const feed = await openFeed().catch(() => null);
    if (activeFeed !== placeholder) return feed?.close();
    activeFeed = feed;
    if (!feed) return showStatus("There is no camera, or the browser gave no access to it. Try the moving sample.");
    for (let count = 0; count < FRAMES_IN_FLIGHT; count += 1) processFrames(feed);
  }

  app.addEventListener("click", ({ target, detail: clickCount }) => {
    const { feed: feedName, picture: sampleUrl, freeze } = target.closest("button")?.dataset ?? {};
    if (clickCount > 1) return;
    if (freeze !== undefined) {
      if (shownFrame && app.querySelector("#frames img:not([hidden])")) page.sendAction({ do: "freeze", value: shownFrame });
      else showStatus("Start the camera first.");
    } else if (feedName !== undefined) {
      stopFeed();
      if (feedName) startFeed(feedName === "sample" ? () => openSampleFeed(sampleUrl) : openCameraFeed);
      else showStatus("Stopped.");
    }
  });

  return { stopFeed, clearFrames };
}
