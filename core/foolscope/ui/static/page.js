// The page shows what the server last rendered. Actions are sent one at a time, in order, and each reply holds the
// panels that changed. A stream of revision numbers says when background work has changed them; the page then asks,
// so a slow connection skips intermediate states and never falls behind.
import { callEndpoint, downloadExport, probeServer, sleep, startJob, watchSession } from "./connection.js";
import { listenToControls } from "./controls.js";
import { createCopyChecker } from "./copy_check.js";
import "./panels.js";
import { drawPanels, resetControls } from "./redraw.js";
import { listenToUploads } from "./uploads.js";
import { createCamera } from "./webcam.js";

const RETRY_MS = 700;
const REFRESH_TIMEOUT_MS = 15_000;
const ACTION_TIMEOUT_MS = 60_000;
const MAX_ATTEMPTS = 3;
const MIN_REFRESH_INTERVAL_MS = 400;
const IDLE_TO_REFRESH_RATIO = 8; // of time: redrawing a live run must leave the processor to the run
const STORAGE_KEY = "foolscope";

const getPageTheme = () => (document.body.matches(".dark") ? "dark" : "light");
const createId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

// Storage throws in a third-party frame when cookies are blocked. The session then lasts until the next reload.
function loadIdentity() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
  } catch {
    return {};
  }
}

function saveIdentity(identity) {
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(identity));
  } catch {}
}

class Page {
  /** What the server's renderer tells the script: tab, view, busy, running, presenting and camera. */
  state = {};
  #identity = loadIdentity();
  #checksums = {};
  #drawnRevision = 0;
  #announcedRevision = 0;
  #refreshRequested = true;
  #nextRefreshAt = 0;
  #hasJob = false;
  /** Entries of `{ action, upload, uploading, sent }`. */
  #pending = [];
  #failureCount = 0;
  #exportCount = 0;
  #jobStart = null;
  #watcher = null;
  #resume = () => {};

  constructor(app) {
    this.app = app;
    this.camera = createCamera(this);
    this.copyChecker = createCopyChecker(app);
  }

  /** Show `text` in the status line, which the browser owns; "" hides it. */
  showStatus(text) {
    this.app.querySelector("#local").textContent = text;
  }

  /** Queue an action. `upload` runs when its turn comes, so Run never overtakes the photo that it is for. */
  sendAction(action, upload) {
    this.#pending.push({ action: this.#completeAction(action), upload });
    this.app.toggleAttribute("data-pending", true);
    this.#resume();
  }

  /** Queue an action in place of an unsent one from the same control. */
  sendLatestAction(action) {
    const last = this.#pending.at(-1);
    if (last && !last.sent && last.action.do === action.do && last.action.name === action.name) this.#pending.pop();
    this.sendAction(action);
  }

  /** Stop overtakes the queue, and is also repeated in order, in case it overtook the Run that it is meant for. */
  sendStop(action) {
    this.#pending = this.#pending.filter((entry) => entry.sent || entry.action.do !== "start");
    if (this.#pending.length) this.#requestUpdate(this.#completeAction(action)).catch(() => {});
    this.sendAction(action);
  }

  hasPendingAction(name) {
    return this.#pending.some(({ action }) => action.do === name);
  }

  attackFrame(frame) {
    return callEndpoint("/attack_frame", [this.#identity.token, frame], ACTION_TIMEOUT_MS);
  }

  requestRefresh() {
    this.#refreshRequested = true;
    this.#resume();
  }

  async runUpdateLoop() {
    for (;;) {
      const [entry] = this.#pending;
      if (entry?.upload && !entry.uploading) this.#uploadFile(entry);
      const outdated = this.#refreshRequested || this.#announcedRevision > this.#drawnRevision;
      const delay = this.#hasJob ? this.#nextRefreshAt - performance.now() : 0; // a job's result is never delayed
      if (entry && !entry.upload) await this.#exchangeUpdate(entry);
      else if (outdated && delay <= 0) await this.#exchangeUpdate();
      else {
        await new Promise((resolve) => {
          this.#resume = resolve;
          if (outdated) setTimeout(resolve, delay);
        });
      }
    }
  }

  #completeAction(action) {
    const theme = this.app.querySelector("#export-theme")?.value || getPageTheme();
    return { id: createId(), tab: this.state.tab, view: this.state.view, theme, ...action };
  }

  async #uploadFile(entry) {
    entry.uploading = true;
    try {
      Object.assign(entry.action, await entry.upload());
      entry.upload = null;
    } catch (error) {
      this.#pending = []; // the later actions relied on this file
      this.showStatus(error.message);
    }
    this.requestRefresh();
  }

  #requestUpdate(action) {
    const request = { ...this.#identity, checksums: this.#checksums, theme: getPageTheme(), action };
    return callEndpoint("/update_page", [request], action ? ACTION_TIMEOUT_MS : REFRESH_TIMEOUT_MS);
  }

  async #exchangeUpdate(entry) {
    const startedAt = performance.now();
    this.#refreshRequested = false;
    if (entry) entry.sent = true;
    const update = await this.#requestUpdate(entry?.action).catch((error) => this.#handleFailure(error));
    if (!update) return;
    if (update.token !== this.#identity.token) {
      this.#watcher?.abort();
      this.#announcedRevision = 0;
    }
    this.#identity = { token: update.token, has_work: update.has_work, tab: update.state.tab };
    saveIdentity(this.#identity);
    if (entry) this.#pending.splice(0, update.refused ? Infinity : 1); // later actions relied on a refused one
    if ((entry && !this.#exportCount) || this.#failureCount) this.showStatus("");
    this.#failureCount = 0;
    this.#setOffline(false);
    if (update.job_endpoint) this.#jobStart ??= this.#startJob(update.job_endpoint);
    else this.#jobStart = null;
    if (entry?.action.do === "export" && !update.refused) this.#downloadExport(entry.action.id);
    this.#drawUpdate(update);
    this.#updateWatcher();
    const interval = Math.max(MIN_REFRESH_INTERVAL_MS, IDLE_TO_REFRESH_RATIO * (performance.now() - startedAt));
    this.#nextRefreshAt = this.state.running && !entry ? performance.now() + Math.min(interval, RETRY_MS) : 0;
  }

  async #handleFailure(error) {
    const status = await probeServer();
    if (status === "signed-out") location.reload(); // to the sign-in form
    this.#refreshRequested = true;
    this.#setOffline(status !== "online");
    if (status !== "online") {
      this.#failureCount = 1;
      this.showStatus("The connection to the server is lost. Trying again…");
    } else if (++this.#failureCount >= MAX_ATTEMPTS) {
      this.#pending = [];
      this.showStatus(error.message);
    }
    await sleep(RETRY_MS);
  }

  #setOffline(offline) {
    this.app.classList.toggle("offline", offline);
    this.app.querySelector("#tab").inert = offline;
  }

  #drawUpdate({ panels, checksums, revision, state }) {
    const { app } = this;
    drawPanels(app, panels);
    this.copyChecker.updateSection();
    if (!this.#pending.length) resetControls(app); // earlier, it would undo on screen what is about to be sent
    if (state.running && !this.state.running) app.querySelector(".heading")?.scrollIntoView({ block: "nearest" });
    if (state.tab !== "camera") this.camera.stopFeed();
    if (JSON.stringify(state.camera) !== JSON.stringify(this.state.camera)) this.camera.clearFrames();
    this.#checksums = checksums;
    this.#drawnRevision = revision;
    this.state = state;
    app.dataset.tab = state.tab;
    app.dataset.busy = state.busy;
    app.toggleAttribute("data-pending", this.#pending.length > 0);
    document.documentElement.classList.toggle("presenting", state.presenting);
  }

  // The server starts a job once, however often it is asked. If this call fails, the next update asks again.
  async #startJob(endpoint) {
    const finished = startJob(endpoint, this.#identity.token).catch(() => sleep(RETRY_MS));
    await Promise.race([finished, sleep(REFRESH_TIMEOUT_MS)]);
    this.#jobStart = null;
    this.requestRefresh();
  }

  async #downloadExport(actionId) {
    this.#exportCount += 1;
    this.showStatus("Preparing the file…");
    const failure = await downloadExport(this.#identity.token, actionId).catch(() => "The download failed. Try again.");
    this.#exportCount -= 1;
    if (failure || !this.#exportCount) this.showStatus(failure ?? "");
  }

  // A browser opens six connections to a host at most, so a hidden page with nothing to wait for holds none.
  async #updateWatcher() {
    if (document.hidden && !this.state.busy) return this.#watcher?.abort();
    if (this.#watcher) return;
    this.#watcher = new AbortController();
    const onRevision = ({ revision, has_job: hasJob }) => {
      this.#announcedRevision = revision;
      this.#hasJob = hasJob;
      this.#resume();
    };
    await watchSession(this.#identity.token, onRevision, this.#watcher);
    await sleep(RETRY_MS);
    this.#watcher = null;
    if (!document.hidden || this.state.busy) this.requestRefresh();
  }
}

/** Bring the skeleton in `app` to life. */
export function startPage(app) {
  const page = new Page(app);
  listenToControls(page);
  listenToUploads(page);
  const requestRefresh = () => page.requestRefresh();
  new MutationObserver(requestRefresh).observe(document.body, { attributeFilter: ["class"] }); // the theme
  document.addEventListener("visibilitychange", requestRefresh);
  for (const type of ["online", "offline", "pageshow"]) window.addEventListener(type, requestRefresh);
  const url = new URL(location);
  if (url.searchParams.has("present")) {
    page.sendAction({ do: "present", value: "on" });
    url.searchParams.delete("present"); // the session now holds the mode, so Exit survives a reload
    history.replaceState(null, "", url);
  }
  page.runUpdateLoop();
}
