"""Remake the README's pictures: a slide, and screenshots of the running app. Needs `chromium` on the PATH."""

import runpy
from pathlib import Path

from foolscope.reporting.export import export_slide
from foolscope.runs.examples import load_example

ROOT = Path(__file__).resolve().parents[1]
SCREENSHOTS = (("Any target", "target.png", "light"), ("Universal", "universal.png", "dark"))
FONT_LOAD_MILLISECONDS = 1000


def write_pictures(output_directory: Path) -> None:
    """Write aims.png and each of `SCREENSHOTS`, at 1280×720, to `output_directory`."""
    invisible = load_example("target_dog_to_koala_invisible")
    slide = export_slide(invisible, "png", beside=load_example("target_dog_to_koala"))
    (output_directory / "aims.png").write_bytes(slide)
    helpers = runpy.run_path(str(ROOT / "tests/helpers/chromium.py"))
    with helpers["run_server"]() as (url, _), helpers["launch_chromium"]() as browser:
        for tab, file_name, theme in SCREENSHOTS:
            page = helpers["open_page"](browser, url, 1280, 720, theme)
            helpers["open_tab"](page, tab)
            page.mouse.move(0, 0)
            page.wait_for_timeout(FONT_LOAD_MILLISECONDS)
            page.screenshot(path=output_directory / file_name)


if __name__ == "__main__":
    write_pictures(ROOT / "docs")
