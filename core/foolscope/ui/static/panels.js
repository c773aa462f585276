// Behaviour of the panels that needs no server: local sliders, the zoom's origin, and arrow keys between tabs.

// A slider with data-variable sets that CSS variable on its data-variables container.
document.addEventListener("input", ({ target }) => {
  const container = target.dataset?.variable && target.closest("[data-variables]");
  if (!container) return;
  container.style.setProperty(`--${target.dataset.variable}`, target.value);
  const readout = [...container.querySelectorAll("[data-from]")].findLast((stop) => Number(stop.dataset.from) <= target.valueAsNumber);
  if (readout) target.setAttribute("aria-valuetext", readout.textContent.trim().replace(/\s+/g, " "));
});

document.addEventListener("pointermove", ({ target, clientX, clientY }) => {
  const bounds = target.closest?.(".compare .window")?.getBoundingClientRect();
  if (bounds) target.closest(".compare").style.setProperty("--origin", `${clientX - bounds.left}px ${clientY - bounds.top}px`);
});

document.addEventListener("keydown", (event) => {
  const group = event.target.closest?.("#app :is([role=tablist], [role=toolbar])");
  if (!group || event.altKey || event.ctrlKey || event.metaKey) return;
  const buttons = [...group.querySelectorAll("button")];
  const index = buttons.indexOf(event.target);
  const nextIndex = { ArrowLeft: index - 1, ArrowRight: (index + 1) % buttons.length, Home: 0, End: -1 }[event.key];
  if (nextIndex === undefined) return;
  event.preventDefault();
  buttons.at(nextIndex).focus();
  buttons.at(nextIndex).click();
});
