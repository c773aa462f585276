"""The page's response times through Chromium, in seconds and in passes. Linux only.

python benchmarks/page.py [--quick]

A pass is one forward and backward of stock ResNet-50. Times run from the click to the frame that shows the result,
so run it on a quiet machine. The server's CPU seconds are given too, since other load barely changes them.
"""

import argparse
import os
import runpy
import time
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from common import measure_pass_seconds

from foolscope import load_classifier
from foolscope.utils.devices import choose_device, describe_device

HELPERS = runpy.run_path(str(Path(__file__).parents[1] / "tests/helpers/chromium.py"))
get_classifier = cache(load_classifier)
SOURCES = ("panda", "pig", "macaw", "bee", "bison")

# Activates a control, and returns the seconds until each selector matches, in order.
TIME_STAGES = """async ([control, key, selectors]) => {
  const element = document.querySelector(control);
  const startedAt = performance.now();
  if (key) {
    element.value = key;
    element.dispatchEvent(new Event("change", { bubbles: true }));
  } else element.click();
  const seconds = [];
  for (const selector of selectors) {
    await new Promise((resolve, reject) => {
      setTimeout(() => reject(new Error(`Nothing matched ${selector} in 5 minutes.`)), 300_000);
      const check = () => document.querySelector(selector) && (observer.disconnect(), resolve());
      const observer = new MutationObserver(check);
      observer.observe(document.querySelector("#app"), { subtree: true, childList: true, attributes: true });
      check();
    });
    await new Promise(requestAnimationFrame);
    seconds.push((performance.now() - startedAt) / 1000);
  }
  return seconds;
}"""
COUNT_FRAMES = """async (seconds) => {
  let count = 0;
  const observer = new MutationObserver(() => (count += 1));
  observer.observe(document.querySelector("#frames .frame"), { childList: true });
  await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
  observer.disconnect();
  return count;
}"""
SETTLED = "#app:not([data-pending])"
IDLE = f"{SETTLED}[data-busy=false]"
CAN_STOP = "[data-do=stop][aria-disabled=false]"
ADVERSARIAL_LABEL = ".verdict.label .adversarial .bars"
SURROGATE_TITLES = {"paper": "ResNet-50 alone", "default": "The default surrogates"}
RUN_STAGES = {
    "to the first adversarial picture and its label": f"{SETTLED} {ADVERSARIAL_LABEL}",
    "to the final label": f"#app:not(:has({CAN_STOP})) {ADVERSARIAL_LABEL}",
    "to the last answer": ".equation:not(:has(.waiting)) .verdict.answer",
    "to the other models' labels too": IDLE,
}


def read_cpu_seconds(process_id: int) -> float:
    """Return the user and system time that a process has used."""
    fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class PageBenchmark:
    """Drives one page, and prints a Markdown row for each measurement."""

    def __init__(self, page: Any, server_id: int, seconds_per_pass: float) -> None:
        self.page = page
        self.server_id = server_id
        self.seconds_per_pass = seconds_per_pass

    def time_stages(self, control: str, selectors: list[str], value: str = "") -> list[float]:
        """Click `control`, or give it `value`, and return the seconds until each of `selectors` matches."""
        return self.page.evaluate(TIME_STAGES, [control, value, selectors])

    def print_row(self, title: str, seconds: list[float]) -> None:
        median_seconds = median(seconds)
        passes = median_seconds / self.seconds_per_pass
        print(f"| {title} | {len(seconds)} | {median_seconds:.3f} | {max(seconds):.3f} | {passes:.1f} |", flush=True)

    def measure_controls(self, title: str) -> None:
        """Time each tab, then the ε control on the Universal tab, to the redrawn page."""
        tabs = ("target", "camera", "stress", "how", "universal")
        seconds = [self.time_stages(f"[role=tab][value={tab}]", [SETTLED])[0] for tab in tabs]
        seconds += [self.time_stages("[type=range][name=eps]", [SETTLED], eps)[0] for eps in ("6", "13", "10")]
        self.print_row(title, seconds)

    def measure_runs(self, surrogates: str, repeats: int) -> None:
        """Time runs with a key of `SURROGATE_TITLES`, each on another photo, after one that loads the models."""
        HELPERS["open_tab"](self.page, "Any target")
        self.time_stages(f"[name=surrogates][value={surrogates}]", [IDLE])
        timings = []
        cpu_seconds = []
        pass_seconds = []
        for source in SOURCES[: repeats + 1]:
            self.time_stages("#source-picker select", [IDLE], source)
            cpu_start = read_cpu_seconds(self.server_id)
            timings.append(self.time_stages("[data-do=start]", list(RUN_STAGES.values())))
            cpu_seconds.append(read_cpu_seconds(self.server_id) - cpu_start)
            pass_seconds.append(measure_pass_seconds(get_classifier("resnet50")))  # a shared machine's speed drifts
        self.seconds_per_pass = median(pass_seconds)
        prefix = SURROGATE_TITLES[surrogates]
        self.print_row(f"{prefix}, the first Run, which loads the models, to the final label", [timings[0][1]])
        for title, seconds in zip(RUN_STAGES, zip(*timings[1:], strict=True), strict=True):
            self.print_row(f"{prefix}, {title}", list(seconds))
        self.print_row(f"{prefix}, the server's CPU time in all", cpu_seconds[1:])

    def measure_camera(self, duration: float) -> None:
        """Count the frames shown in `duration` seconds, for ResNet-50's pattern and generator."""
        HELPERS["open_tab"](self.page, "Universal")
        self.time_stages("select[name=victim]", [IDLE], "resnet50")
        HELPERS["open_tab"](self.page, "Camera")
        for attack, title in (("universal", "pattern"), ("target", "generator")):
            self.time_stages(f"[data-do=camera][value={attack}]", [SETTLED])
            self.time_stages("[data-feed=camera]", ["#frames img:not([hidden])"])
            cpu_start = read_cpu_seconds(self.server_id)
            frame_count = max(1, self.page.evaluate(COUNT_FRAMES, duration))
            cpu_seconds = read_cpu_seconds(self.server_id) - cpu_start
            self.page.locator("[data-feed='']").click()
            self.print_row(f"Camera frame, {title}: {frame_count / duration:.1f} a second", [duration / frame_count])
            self.print_row(f"Camera frame, {title}: the server's CPU time", [cpu_seconds / frame_count])

    def measure_during_job(self, other_page: Any) -> None:
        """Time the controls while `other_page` runs a long job, then its Stop."""
        other = PageBenchmark(other_page, self.server_id, self.seconds_per_pass)
        HELPERS["open_tab"](other_page, "Any target")
        other.time_stages("[name=steps]", [SETTLED], "100000")
        other.time_stages("[data-do=start]", [f"#app:has({CAN_STOP}) {ADVERSARIAL_LABEL}"])
        self.measure_controls("A control, during another visitor's job")
        self.print_row("Stop", other.time_stages("[data-do=stop]", ["[data-do=start][aria-disabled=false]"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="One timed run, and 3 s of each camera attack.")
    quick = parser.parse_args().quick
    seconds_per_pass = measure_pass_seconds(get_classifier("resnet50"), repeats=15)
    print(f"{describe_device(choose_device())}. One pass: {seconds_per_pass:.3f} s.\n")
    print("| | n | Median, s | Slowest, s | Median, passes |\n|---|---|---|---|---|")
    launched_at = time.perf_counter()
    with HELPERS["launch_chromium"]() as browser, HELPERS["run_server"]() as (url, server):
        benchmark = PageBenchmark(HELPERS["open_page"](browser, url), server.pid, seconds_per_pass)
        benchmark.print_row("Launch, to the first page", [time.perf_counter() - launched_at])
        benchmark.measure_controls("A control, just after launch")
        for surrogates in SURROGATE_TITLES:
            benchmark.measure_runs(surrogates, repeats=1 if quick else len(SOURCES) - 1)
        benchmark.measure_controls("A control, on an idle server")
        benchmark.measure_camera(duration=3 if quick else 10)
        benchmark.measure_during_job(HELPERS["open_page"](browser, url))


if __name__ == "__main__":
    main()
