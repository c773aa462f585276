from dataclasses import replace

import pytest
from chromium import launch_chromium
from tiny_models import FakeVLM, replace_run_text

from foolscope import TargetAttack, craft_target
from foolscope.explain import explain_run
from foolscope.reporting.handout import render_handout
from foolscope.runs.vqa import add_vqa_results

MARKUP = '</script></title><img src=x onerror="document.body.remove()"> {{ 7 * 7 }} \'&amp;'


def test_handout_works_offline_and_keeps_user_text_as_text(model, photos, tmp_path):
    run = add_vqa_results(craft_target(photos[0], photos[1], [model], TargetAttack(eps=64, steps=12)), FakeVLM(model))
    explanations = explain_run(run, replace(model, labels=tuple(f"{label} {MARKUP}" for label in model.labels)))
    path = tmp_path / "handout.html"
    path.write_bytes(render_handout(replace_run_text(run, "bee", MARKUP, MARKUP), explanations))
    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 720}, offline=True)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())
        assert MARKUP in page.locator("h1").inner_text()
        assert MARKUP in page.locator("table").inner_text()
        assert page.evaluate("[...document.images].every(image => image.naturalWidth && /^data:/.test(image.src))")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        flip_fraction = explanations.fade.flip_fraction
        for point in explanations.fade.points:
            if point.fraction in (0, flip_fraction, 1):
                page.get_by_role("slider").fill(str(round(100 * point.fraction)))
                assert page.locator("#fade-label").inner_text() == point.label
                opacity = page.locator("#fade-adversarial").evaluate("image => Number(image.style.opacity)")
                assert opacity == pytest.approx(point.fraction)
        assert errors == []
