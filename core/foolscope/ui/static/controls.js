// A control names its action in data-do. While presenting, a key activates the control that lists it in data-key.
const SINGLE_CLICK_ACTIONS = new Set(["start", "stop", "export", "freeze", "ask"]);

const readAction = (control) => ({ do: control.dataset.do, name: control.name, value: control.value });

export function listenToControls(page) {
  const { app } = page;
  app.addEventListener("click", ({ target, detail: clickCount }) => {
    const button = target.closest("button[data-do]");
    if (!button) return;
    const action = readAction(button);
    if (clickCount > 1 && SINGLE_CLICK_ACTIONS.has(action.do)) return;
    if (action.do === "stop") page.sendStop(action);
    else if (action.do !== "start" || !page.hasPendingAction("start")) page.sendAction(action);
  });
  app.addEventListener("input", ({ target }) => {
    if (!target.matches("input[data-do]:is([type=text], [type=range])")) return;
    target.editing = true;
    if ("live" in target.dataset) page.sendLatestAction(readAction(target));
  });
  app.addEventListener("change", ({ target }) => {
    target.editing = false;
    if (!target.dataset.do || target.type === "file") return;
    if (target.type === "range") page.sendLatestAction(readAction(target));
    else page.sendAction(readAction(target));
  });
  app.addEventListener("focusout", ({ target }) => (target.editing = false));
  app.addEventListener("keyup", ({ target, key }) => {
    if (key === "Enter" && target.matches(".asking input[type=text]")) page.sendAction({ do: "ask" });
  });
  document.addEventListener("keydown", (event) => {
    if (page.state.presenting) handlePresenterKey(page, event);
  });
}

function handlePresenterKey(page, event) {
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key !== "Escape" && event.target.matches("input[type=text]")) return;
  const control = findKeyControl(page.app, event.key);
  if (!control) return;
  event.preventDefault();
  if (control.matches("option")) page.sendAction({ ...readAction(control.closest("select")), value: control.value });
  else control.click();
}

function findKeyControl(app, key) {
  const runOffset = { "[": -1, "]": 1 }[key];
  if (runOffset) {
    const runs = [...app.querySelectorAll("#runs optgroup option")];
    return runs.at((runs.findIndex(({ selected }) => selected) + runOffset) % runs.length);
  }
  if (key === " ") return app.querySelector("[data-key~=Space]");
  return app.querySelector(`[data-key~="${CSS.escape(key.length === 1 ? key.toLowerCase() : key)}"]`);
}
