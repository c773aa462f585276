// Calls to the server's Gradio endpoints.
import { Client } from "./vendor/gradio-client.js";

const STREAM_TIMEOUT_MS = 12_000; // the server sends a keepalive every 5 s
const PROBE_TIMEOUT_MS = 5000;

// The page's own origin is right behind any proxy; only the path prefix comes from the server.
const ROOT_URL = location.origin + new URL(window.gradio_config.root).pathname.replace(/\/$/, "");
const API_URL = `${ROOT_URL}/gradio_api`;

// Connecting makes no request, since the client reads its configuration from the page.
const createClient = () => Client.connect(ROOT_URL, { events: ["data", "status"], record_history: false });
const directClient = createClient();

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function withTimeout(promise, milliseconds) {
  const { promise: timeout, reject } = Promise.withResolvers();
  const timer = setTimeout(() => reject(new Error("The server did not answer in time.")), milliseconds);
  return Promise.race([promise, timeout]).finally(() => clearTimeout(timer));
}

/** Call an endpoint that skips the queue, and return its output. */
export async function callEndpoint(endpoint, inputs, timeoutMs) {
  const { data } = await withTimeout((await directClient).predict(endpoint, inputs), timeoutMs);
  return data[0];
}

/** Call an endpoint through the queue, and yield its outputs. Aborting `signal` closes the stream. */
async function* streamEndpoint(endpoint, inputs, { headers, signal } = {}) {
  const client = await createClient(); // a client cannot reopen a stream that has failed
  const submission = client.submit(endpoint, inputs, null, null, true, { "x-gradio-user": "app", ...headers });
  const close = () => {
    submission.return();
    client.close();
  };
  signal?.addEventListener("abort", close);
  try {
    for await (const message of submission) {
      if (message.type === "data") yield message.data[0];
      else if (message.stage === "error") throw new Error(message.message);
    }
  } finally {
    close();
  }
}

/** Call an endpoint through the queue, and return its first output. */
export async function callQueuedEndpoint(endpoint, inputs, options) {
  const [output] = await Array.fromAsync(streamEndpoint(endpoint, inputs, options));
  return output;
}

/** Upload `file` byte for byte, and return its path on the server. */
// XMLHttpRequest, since neither fetch nor Gradio's client reports the progress of a request body.
export function uploadFile(file, onProgress = () => {}) {
  return new Promise((resolve, reject) => {
    const body = new FormData();
    // Under a unique name, so that the server can delete it without touching another visitor's copy.
    body.append("files", file, crypto.getRandomValues(new Uint32Array(4)).join("-"));
    const request = new XMLHttpRequest();
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    request.onloadend = () => {
      if (request.status === 200) return resolve(JSON.parse(request.response)[0]);
      const cause = request.status === 413 ? "The server or its proxy refuses a file of this size." : "The connection may be cut, or the server's disk full.";
      reject(new Error(`${file.name}: the upload failed. ${cause}`));
    };
    onProgress(0);
    request.open("POST", `${API_URL}/upload`);
    request.send(body);
  });
}

/** Start the job that the session submitted. It goes through the queue, where ZeroGPU identifies the visitor. */
export async function startJob(endpoint, token) {
  const { inputs } = window.gradio_config.dependencies.find(({ api_name }) => `/${api_name}` === endpoint);
  await callQueuedEndpoint(endpoint, inputs.map(() => null), { headers: { "x-foolscope-session": token } });
}

/** Have the server write the file of an export action, and download it by its URL. */
export async function downloadExport(token, actionId) {
  const file = await callQueuedEndpoint("/export_file", [token, actionId]);
  if (!file) return; // the notice panel gives the reason
  const href = ROOT_URL + file.url.slice(file.url.indexOf("/gradio_api/"));
  Object.assign(document.createElement("a"), { href, download: file.orig_name }).click();
}

/** Call `onRevision` whenever the session changes, until the stream fails, falls silent or is aborted. */
export async function watchSession(token, onRevision, controller) {
  const revisions = streamEndpoint("/watch_session", [token], { signal: controller.signal });
  try {
    for (;;) {
      const { value, done } = await withTimeout(revisions.next(), STREAM_TIMEOUT_MS);
      if (done) return;
      onRevision(value);
    }
  } catch {
    // The caller's next update finds out whether the server is reachable.
  } finally {
    controller.abort();
  }
}

/** Return "online", "offline", or "signed-out" if the server has forgotten the sign-in, as after a restart. */
export async function probeServer() {
  const response = await fetch(`${API_URL}/login_check`, { signal: AbortSignal.timeout(PROBE_TIMEOUT_MS) }).catch(() => null);
  if (response?.status === 401) return "signed-out";
  return response?.ok ? "online" : "offline";
}
