// Updating panels in place, so that the focus, open <details> and half-typed text survive a redraw.
// A script owns an element with data-script, and the style of one with data-local.

let focusedControl = null;

/** Replace the content of each panel named in `panels` with its HTML. */
export function drawPanels(app, panels) {
  const focusedElement = document.activeElement;
  const focusedPanel = focusedElement?.closest(".panel");
  if (focusedElement !== focusedPanel) focusedControl = focusedElement;
  for (const [name, html] of Object.entries(panels)) {
    const { content } = Object.assign(document.createElement("template"), { innerHTML: html });
    patchChildren(app.querySelector(`[data-panel=${name}]`), content);
  }
  if (focusedPanel && focusedControl) restoreFocus(app, focusedPanel);
}

/** Give every control the server's value, even one whose change was refused. */
export function resetControls(app) {
  for (const control of app.querySelectorAll("input[data-do]:not([type=file]), select[data-do]")) {
    if (control.matches("select")) {
      const index = Math.max(0, [...control.options].findIndex(({ defaultSelected }) => defaultSelected));
      if (control.selectedIndex !== index) control.selectedIndex = index;
    } else if (control.type === "checkbox" || control.type === "radio") control.checked = control.defaultChecked;
    else if (!control.editing && control.value !== control.defaultValue) control.value = control.defaultValue;
  }
}

// When the focused control is disabled or removed, the focus moves to an equal control, or waits on its panel for one.
function restoreFocus(app, panel) {
  const isUsable = (control) => control.isConnected && !control.matches(":disabled");
  const { dataset, name, value } = focusedControl;
  const controls = [...panel.querySelectorAll("[data-do]"), ...app.querySelectorAll("[data-do]")];
  const candidates = [
    focusedControl,
    ...controls.filter((each) => each.dataset.do === dataset.do && each.name === name && each.value === value),
  ];
  const target = candidates.find(isUsable) ?? Object.assign(panel, { tabIndex: -1 });
  if (target !== document.activeElement) target.focus({ preventScroll: true });
}

function patchNode(node, update) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== update.data) node.data = update.data;
    return;
  }
  if ("script" in node.dataset) return;
  const isOwnedByBrowser = (name) => name === "open" || (name === "style" && "local" in node.dataset);
  for (const { name } of [...node.attributes]) {
    if (!update.hasAttribute(name) && !isOwnedByBrowser(name)) node.removeAttribute(name);
  }
  for (const { name, value } of update.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, update);
}

// Nodes are matched by identity, not by index, so that one inserted above a control does not displace it.
function patchChildren(parent, update) {
  const getIdentity = (node) => [node.nodeName, node.id, node.type, node.name, node.dataset?.do, node.classList?.[0]].join();
  const unmatched = Map.groupBy(parent.childNodes, getIdentity);
  const children = [...update.childNodes].map((child) => {
    const match = unmatched.get(getIdentity(child))?.shift();
    if (match) patchNode(match, child);
    return match ?? child;
  });
  for (const nodes of unmatched.values()) nodes.forEach((node) => node.remove());
  children.forEach((child, index) => {
    const holdsFocus = child.parentNode === parent && child.contains(document.activeElement);
    // Moving a node would blur it, so the nodes before a focused one move instead.
    if (holdsFocus) while (parent.childNodes[index] !== child) parent.append(parent.childNodes[index]);
    else if (parent.childNodes[index] !== child) parent.insertBefore(child, parent.childNodes[index] ?? null);
  });
}
