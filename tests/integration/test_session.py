"""The page's actions and panels, on tiny models. Workers advance only while a test waits or steps them."""

import io
import json
import re
import zipfile
from dataclasses import replace

import pytest
import torch
from PIL import Image
from tiny_models import create_tiny_backend, replace_run_text
from ui_client import connect_in_process

from foolscope import FoolscopeError, explain
from foolscope.constants import DEFAULT_SURROGATES
from foolscope.data.images import encode_data_url, encode_png, from_pil
from foolscope.data.samples import load_samples
from foolscope.runs.examples import load_example
from foolscope.runs.io import encode_run_zip
from foolscope.runs.schema import VQABenchmark
from foolscope.ui import actions, settings
from foolscope.ui.session_manager import SessionManager
from foolscope.ui.view_tasks import find_view_work


@pytest.fixture
def backend(model):
    return create_tiny_backend(model, device="cpu", judges=["smolvlm", "blip"])


@pytest.fixture
def client(backend):
    return connect_in_process(SessionManager(backend))


@pytest.fixture
def target_client(client):
    """On the Any target tab, with a source and a target that the tiny model knows, and no run."""
    client.do("tab", value="target")
    client.set(surrogates="paper")
    upload_image(client, "pick", "source", load_samples()["bee"])
    client.do("pick", "target", "crab")
    return client


@pytest.fixture
def known_labels(backend, model):
    backend.get_labels = lambda name: model.labels


def upload_image(client, action, name, image, file_name="photo.png"):
    return client.do(action, name, file_name, file=client.upload(encode_png(image)))


def open_zip(client, run):
    update = client.do("open", value="run.zip", file=client.upload(encode_run_zip(run)))
    assert not update["refused"], client.text("notice")


def export_record(client):
    return json.loads(zipfile.ZipFile(io.BytesIO(client.export("run"))).read("run.json"))


def read_section(client, name):
    client.do("section", value=name)
    return client.wait_until_idle().text(name)


def get_shown_run(client):
    return client.session.get_attack_tab(client.state["tab"]).view.run


def step_job(client, step_count):
    for _ in range(step_count):
        client.manager.jobs.run_step()
    client.poll()


def list_controls(client, action):
    return [control for control in client.controls.found if control["do"] == action]


def list_slides(client):
    panel_names = []
    for _ in range(int(re.search(r"\d+/(\d+)", client.text("bar"))[1])):
        panel_names += [name for name, html in client.panels.items() if html and name not in ("top", "bar")]
        client.do("slide", value="next")
    return panel_names


# The first view


def test_stored_runs_follow_the_controls_without_loading_a_model(backend, client):
    backend.cache.get_classifier = None
    backend.cache.get_vlm = None
    assert "VGG-16 · white-box" in client.text("equation")
    assert "semi-white-box, 4 of 16 layers" in client.set(access=25).text("equation")
    assert not client.state["busy"]
    assert "ResNet-50 · semi-white-box" in client.set(recipe="plus", victim="resnet50").text("equation")
    assert "Nothing has been made" in client.set(access=30).text("equation")
    client.do("tab", value="target")
    assert "Stored example" in client.text("equation")
    assert not client.state["busy"]


def test_a_stored_run_shows_its_measured_rates_with_n(client):
    run = load_example("universal_vgg16_paper")
    assert f"{run.record.measured.hits / run.record.measured.n:.0%} of {run.record.measured.n:,}" in client.text()
    benchmarks = [
        VQABenchmark(judge="smolvlm", hits=30, clean_hits=2, n=40),
        VQABenchmark(judge="blip", hits=10, clean_hits=4, n=40),
    ]
    open_zip(client, run.with_record(vqa_benchmarks=benchmarks))
    assert "75% of 40 such runs (clean photos: 5%)" in client.text("equation")
    client.do("ask", value="blip")
    assert "25% of 40 such runs (clean photos: 10%)" in client.text("equation")


def test_the_first_view_has_each_pictures_label_sentence_and_answers(target_client):
    text = target_client.run(kind="pgd", eps=32).text("equation")
    assert re.search(r"bee \d+% crab \d+%.*A bee\. A crab\..*bee\? Yes .* No .*crab\? No .* Yes ", text), text
    assert "ResNet-50 · white-box" in text
    assert "SmolVLM-500M, transfer" in text


def test_the_second_judge_is_one_click_away_and_both_are_exported(target_client):
    target_client.run()
    target_client.do(**next(control for control in list_controls(target_client, "ask") if control["value"] == "blip"))
    assert "BLIP-VQA, transfer" in target_client.text("equation")
    assert "Asking" in target_client.text("equation")
    assert "A bee." in target_client.wait_until_idle().text("equation")
    record = export_record(target_client)
    assert [each["judge"] for each in (record["interview"], *record["additional_interviews"])] == ["smolvlm", "blip"]
    assert target_client.do("ask", value="llava")["refused"]


def test_the_surrogates_are_one_choice_and_are_named_in_the_caption(target_client):
    assert get_shown_run(target_client.run(surrogates="default")).record.classifiers == list(DEFAULT_SURROGATES)
    assert "ResNet-50 + SigLIP-B/16 + DINOv2-S/14 · white-box" in target_client.text("equation")
    assert "ResNet-50 alone (the paper's setting)" in target_client.text("controls")
    assert get_shown_run(target_client.run(surrogates="paper")).record.classifiers == ["resnet50"]
    assert "ResNet-50 + VGG-16" in target_client.set(surrogate="vgg16").text("controls")


def test_the_one_pass_method_takes_a_photo_and_resnet50_and_restores_the_surrogates(target_client, monkeypatch):
    monkeypatch.setattr(settings, "list_shipped_generators", list)
    assert target_client.do("set", "kind", "one-pass")["refused"]
    monkeypatch.setattr(settings, "list_shipped_generators", lambda: ["one-pass"])
    state = target_client.set(surrogates="default", name="toaster", kind="one-pass").session.get_attack_tab("target")
    assert (state.request.generator, state.request.attack.steps, state.request.models) == ("one-pass", 0, ["resnet50"])
    assert torch.equal(state.request.target.photo, load_samples()["crab"])
    assert "name" not in target_client.controls.values
    target_client.set(kind="target")
    assert (state.request.generator, state.request.attack.steps) == (None, None)
    assert state.request.models == list(DEFAULT_SURROGATES)


@pytest.mark.parametrize(("name", "value", "default"), [("aim", "invisible", "transfer"), ("kind", "pgd", "target")])
def test_other_algorithms_start_on_one_surrogate_and_transfer_gets_its_own_back(target_client, name, value, default):
    state = target_client.set(surrogates="default").session.get_attack_tab("target")
    target_client.set(**{name: value})
    assert list(state.request.models) == ["resnet50"]
    target_client.set(**{name: default})
    assert list(state.request.models) == list(DEFAULT_SURROGATES)


def test_a_minimum_norm_aim_states_eps_as_a_ceiling_and_claims_no_screenshot(target_client):
    assert "ε = 16/255" in target_client.run().text("equation")
    assert "ε ≤ 16/255" in target_client.run(aim="shareable").text("equation")
    assert not re.search("shown|screenshot", target_client.text("controls", "settings"))


# Targets


@pytest.mark.parametrize("surrogates", ["paper", "default"])
def test_an_unknown_name_offers_classes_and_starts_no_run(target_client, surrogates):
    target_client.set(surrogates=surrogates, name="cat")
    offered = {control["value"] for control in target_client.controls.found if control["name"] == "name"}
    assert {"tabby", "Persian cat"} <= offered
    assert target_client.do("start")["refused"]
    assert "tabby" in target_client.text("notice")
    assert not target_client.session.task
    assert "Did you mean" not in target_client.set(name="tabby").text("controls")


def test_a_phrase_needs_a_surrogate_that_reads_text(target_client):
    assert "Keep my words" not in target_client.set(name="cat").text("controls")
    assert "only SigLIP-B/16 will aim" in target_client.set(surrogates="default", phrase="").text("controls")
    assert target_client.set(surrogates="paper").do("start")["refused"]


def test_an_unknown_universal_target_is_refused_before_the_run(client):
    assert "Persian cat" in client.set(recipe="plus", target="cat").text("settings")
    assert client.do("start")["refused"]


def test_a_name_replaces_the_target_photo_and_a_photo_the_name(target_client, known_labels):
    run = get_shown_run(target_client.run(name="coffee"))
    assert run.target is None
    assert run.record.attack.target.label == "coffee"
    assert "The target photo" not in target_client.panels["equation"]
    target_client.do("pick", "target", "bison")
    assert target_client.controls.values["name"] == [""]
    assert get_shown_run(target_client.run()).record.attack.target.label == "bison"


def test_a_target_photo_is_classified_before_any_run(target_client, model, photos):
    upload_image(target_client, "pick", "target", photos[2])
    confidence = model.predict(photos[2])[0][0].probability
    assert f"ResNet-50 sees “chameleon”, {confidence:.0%}" in target_client.wait_until_idle().text("controls")
    target_client.do("pick", "target", "coffee")
    assert "chameleon”" not in target_client.text("controls")


# Runs and controls


def test_only_a_stopped_run_says_that_it_stopped(target_client):
    target_client.set(kind="pgd", eps=1, steps=500).do("start")
    step_job(target_client, 3)
    assert "Live PGD" in target_client.text("equation")
    assert "stopped" not in target_client.text("equation")
    assert target_client.do("export", "run")["refused"]
    assert target_client.do("set", "eps", 3)["refused"]
    target_client.do("stop")
    assert "stopped early" in target_client.wait_until_idle().text("equation")
    assert "--stop-after" in export_record(target_client)["command"]


def test_stopping_before_there_is_a_result_keeps_the_last_run(client):
    before = client.text("equation")
    client.do("start")
    client.do("stop")
    assert client.wait_until_idle().text("equation") == before
    assert "Stopped before there was a result" in client.text("start")


def test_pressing_start_twice_runs_once_and_leaves_no_notice(client):
    client.do("start")
    assert not client.do("start")["refused"]
    assert client.do("set", "eps", 3)["refused"]
    assert not client.wait_until_idle().text("notice")
    assert len(client.session.get_attack_tab("universal").history) == 1


def test_the_live_region_does_not_change_with_each_step(target_client):
    target_client.set(kind="pgd", eps=1, steps=500).do("start")
    step_job(target_client, 2)
    panels = set()
    for _ in range(3):
        step_job(target_client, 1)
        panels.add(target_client.panels["start"])
    assert len(panels) == 3
    assert len({re.search(r'role="status">(.*?)</span>', html)[1] for html in panels}) == 1


def test_a_new_photo_hides_the_last_run_which_stays_one_click_away(target_client):
    before = target_client.run().text("equation")
    own_run = list_controls(target_client, "open")[0]
    target_client.do("pick", "source", "coffee")
    assert "Nothing has been made" in target_client.text("equation")
    assert target_client.text("sections") == "Result"
    assert not list_controls(target_client, "export")
    target_client.do(**own_run)
    assert target_client.text("equation") == before


def test_eps_returns_to_the_run_crafted_at_it_and_otherwise_rescales_the_nearest(client):
    crafted = get_shown_run(client.run(victim="alexnet", eps=10)).perturbation
    client.run(eps=1)
    assert "rescaled" not in client.set(eps=10).text("equation")
    assert torch.equal(get_shown_run(client).perturbation.values, crafted.values)
    assert "rescaled from ε = 10" in client.set(eps=9).text("equation")
    assert "rescaled from ε = 1 " in client.set(eps=2).text("equation")


def test_a_pattern_crafted_at_eps_0_is_not_scaled_up(client):
    assert "Nothing has been made" in client.run(victim="alexnet", eps=0).set(eps=32).text("equation")


def test_a_changed_tuning_setting_marks_the_result_stale(client):
    assert "Settings changed" not in client.text("equation")
    assert "Settings changed since this run" in client.set(seed=3).text("equation")
    assert "Settings changed" not in client.run().text("equation")


def test_runs_that_differ_in_any_setting_have_different_titles(target_client):
    for controls in ({"steps": 2}, {"steps": 3}, {"seed": 1}, {"kind": "pgd"}, {"kind": "fgsm"}):
        target_client.run(**controls)
    titles = re.findall(r'data-do="open" value="\w{32}"[^>]*>(.*?)<', target_client.panels["tools"])
    assert len(set(titles)) == 5


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("eps", "-1", "from 0 to 32"),
        ("eps", "50", "from 0 to 32"),
        ("eps", "4.5", "from 0 to 32"),
        ("access", "2", "from 5 to 100"),
        ("seed", "", "a whole number"),
        ("colour", "1", "got 'colour'"),
    ],
)
def test_an_invalid_setting_is_refused_and_changes_nothing(client, name, text, expected):
    before = client.controls.values
    assert client.do("set", name, text)["refused"]
    assert client.controls.values == before
    assert expected in client.text("notice")


def test_an_uploaded_photo_stays_when_another_universal_run_is_opened(client, photos):
    photo = photos[1].flip(2)
    upload_image(client, "pick", "source", photo)
    client.do("open", value="universal_resnet50")
    assert torch.equal(get_shown_run(client).source, photo)
    assert get_shown_run(client).record.model == "resnet50"
    open_zip(client, load_example("universal_densenet121"))
    assert torch.equal(get_shown_run(client).source, photo)
    assert "“bison”" in client.wait_until_idle().text("equation")


def test_an_opened_file_shows_its_own_photo_in_place_of_a_sample(client):
    client.do("pick", "source", "bee")
    run = load_example("universal_densenet121")
    open_zip(client, run)
    assert torch.equal(get_shown_run(client).source, run.source)


def test_the_note_on_a_scaled_down_photo_stays_as_long_as_the_photo(target_client, photos, monkeypatch):
    monkeypatch.setattr(actions, "read_megapixels", lambda *_: 40)
    upload_image(target_client, "pick", "source", photos[1], "large.png")
    assert "large.png was scaled down" in target_client.run(eps=8).text("controls")
    target_client.do("pick", "source", "bee")
    assert "scaled down" not in target_client.text()


def test_freezing_a_frame_keeps_the_tabs_settings(target_client, photos):
    target_client.set(surrogates="default", eps=12).do("camera", value="target")
    target_client.do("tab", value="camera")
    target_client.do("freeze", value=encode_data_url(encode_png(photos[1])))
    run = get_shown_run(target_client.wait_until_idle())
    assert (run.record.classifiers, run.record.eps) == (list(DEFAULT_SURROGATES), 12)
    assert torch.equal(run.source, photos[1])


# Questions and failures


def test_after_opening_a_run_the_judge_is_asked_about_the_new_runs_labels(client):
    open_zip(client, replace(load_example("universal_vgg16_paper"), source=load_samples()["bee"]))
    record = export_record(client.run(victim="alexnet"))
    assert record["interview"]["things"]["source"] == "bee"


def test_an_open_question_gets_a_worded_answer_and_survives_a_change_of_eps(target_client):
    target_client.run().do("question", "question", "What animal is this?")
    target_client.do("question", "source", "a birthday cake")
    text = read_section(target_client, "judge")
    assert "What animal is this? A bee." in text
    assert "birthday cake?" in text
    assert "any a" not in text
    assert "What animal is this? A bee." in target_client.set(eps=5).wait_until_idle().text("judge")


def test_try_again_asks_a_judge_that_failed_to_load(backend, target_client, monkeypatch):
    def fail_to_load(*args, **kwargs):
        raise FoolscopeError("smolvlm: could not be downloaded.")

    with monkeypatch.context() as patch:
        patch.setattr(backend.cache, "get_vlm", fail_to_load)
        assert "Unavailable. smolvlm: could not be downloaded" in target_client.run().text("equation")
        assert export_record(target_client)["interview"] is None
        assert "The export lacks" in target_client.text("notice")
    target_client.do("retry")
    assert "A bee." in target_client.wait_until_idle().text("equation")


def test_a_classifier_that_fails_to_load_is_marked_and_the_others_are_shown(backend, target_client):
    def load_classifier(name, load=backend.cache.get_classifier):
        if name == "vgg16":
            raise FoolscopeError("vgg16: could not be downloaded.")
        return load(name)

    backend.cache.get_classifier = load_classifier
    text = read_section(target_client.run(), "models")
    assert "VGG-16 Unavailable. vgg16: could not be downloaded" in text
    assert re.search(r"DenseNet-121 \w+ \d+%", text)


def test_a_failed_job_is_explained_and_the_next_one_works(client, monkeypatch):
    def run_out_of_memory(*args):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with monkeypatch.context() as patch:
        patch.setattr("foolscope.ui.backend.record_attack", run_out_of_memory)
        assert "ran out of memory" in client.run().text("notice")
    assert "Done." in client.run().text("start")


def test_text_from_a_file_is_escaped_in_every_section(client):
    markup = "<script>alert(1)</script>"
    run = replace_run_text(load_example("universal_vgg16_paper"), markup, markup + "!", markup)
    open_zip(client, run.with_record(command=markup, device=markup))
    for name in ("equation", "gallery", "models", "judge", "details"):
        assert markup in read_section(client, name)
        assert markup not in "".join(client.panels.values())


# Why it works, and what stops it


@pytest.mark.parametrize("section", ["heatmaps", "path", "fade", "defence"])
def test_a_section_is_computed_only_once_it_is_opened(target_client, section):
    view = target_client.run().session.get_attack_tab("target").view
    assert not view.results
    target_client.do("section", value=section)
    assert target_client.state["busy"]
    assert "waiting" not in target_client.wait_until_idle().panels[section]
    assert view.results
    assert not view.errors


def test_the_fade_section_shows_the_flip_point_and_both_probabilities(target_client, model):
    curve = explain.compute_fade_curve(get_shown_run(target_client.run(kind="pgd", eps=32)), model)
    text = read_section(target_client, "fade")
    assert f"flips at {curve.flip_fraction:.0%}" in text
    last = curve.points[-1]
    assert (
        f"At 100% of the change: crab bee {last.original_probability:.0%} crab {last.adversarial_probability:.0%}"
        in text
    )


def test_the_layers_section_has_a_singular_value_for_each_layer(client, model):
    read_section(client.run(victim="alexnet"), "layers")
    assert len(re.findall(r'title="[^"]*: ×[\d.]+"', client.panels["layers"])) == len(model.layers)


def test_the_defence_slider_changes_the_label_cost_and_answer(target_client, model):
    run = get_shown_run(target_client.run(kind="pgd", eps=32))
    target_client.do("defence", "type", "gaussian")
    for index, name in ((0, "gaussian0.5"), (9, "gaussian8")):
        target_client.do("defence", "level", index)
        text = read_section(target_client, "defence")
        result = explain.apply_defence(run, model, name)
        assert result.summary in text
        assert explain.measure_defence_cost(model, name).summary in text
        assert f"A {result.clean[0].label}. A {result.adversarial[0].label}." in text
    assert target_client.do("defence", "level", 99)["refused"]


@pytest.mark.parametrize("controls", [{"kind": "fgsm"}, {"surrogates": "default", "aim": "invisible"}])
def test_attacking_through_a_defence_shows_both_runs_side_by_side(target_client, controls):
    read_section(target_client.run(**controls), "defence")
    for level, name, title in ((7, "jpeg20", "JPEG 20"), (9, "jpeg10", "JPEG 10")):
        target_client.do("defence", "level", level)
        assert not target_client.do("defend")["refused"], target_client.text("notice")
        assert f"Attack, defended Attack through {title}" in target_client.wait_until_idle().text("defence")
        assert export_record(target_client)["settings"]["defence"] == name
    assert target_client.export("defence", "svg").count(b"<image") >= 2
    assert "through" not in target_client.set(defence="").text("controls")
    assert not get_shown_run(target_client).record.settings["defence"]
    assert "Side by side" not in target_client.text("sections")


def test_a_compared_universal_run_follows_the_photo(client):
    client.do("beside", value="universal_vgg16")
    client.do("pick", "source", "bee")
    assert client.wait_until_idle().text("comparison").count("“bee”") == 2
    assert b"against IntriUAP+ (ours)" in client.export("comparison", "svg")


def test_the_slides_are_the_runs_own_sections(client, target_client):
    target_client.run().do("present", value="on")
    assert list_slides(client) == ["equation", "models", "judge", "heatmaps", "path", "fade", "defence"]
    assert client.panels["defence"]
    client.do("tab", value="universal")
    assert list_slides(client) == [
        *("equation", "gallery", "models", "judge"),
        *("heatmaps", "layers", "access", "fade", "defence"),
    ]


def test_how_it_works_credits_each_method_and_draws_the_current_run(target_client):
    target_client.run().do("tab", value="how")
    for name in ("intriuap", "intriuap_plus", "gaker", "guided", "vlm", "defences"):
        target_client.do("section", value=name)
        assert re.search(r"(The paper's|Published) .* Ours ", target_client.text("how"))
    assert b"bee" in target_client.export("defences", "svg")


# Exports


def test_an_export_just_after_the_run_has_every_model_and_the_answers(target_client):
    target_client.do("start")
    while target_client.session.task:
        step_job(target_client, 1)
    assert get_shown_run(target_client).record.interview is None
    record = export_record(target_client)
    assert {verdict["model"] for verdict in record["verdicts"]} == {"resnet50", "vgg16", "densenet121", "vit_b_16"}
    assert record["interview"]["answers"]
    assert record["visibility"]


def test_a_slow_worker_does_not_overwrite_what_an_export_computed_meanwhile(backend, target_client, monkeypatch):
    target_client.run(kind="pgd")
    target_client.set(eps=9).manager.run_pending_work()
    target_client.do("section", value="models")
    work = find_view_work(target_client.session, backend, "analysis")
    outdated_result = work.computation.compute(work.computation.load_model(backend))
    verdict_count = len(export_record(target_client)["verdicts"])
    assert len(outdated_result["verdicts"]) < verdict_count
    monkeypatch.setattr(type(work.computation), "compute", lambda *_: outdated_result)
    work.execute()
    assert len(get_shown_run(target_client).record.verdicts) == verdict_count


def test_an_opened_run_gets_the_results_that_it_lacks(target_client):
    run = get_shown_run(target_client.run())
    own_verdicts = [verdict for verdict in run.record.verdicts if verdict.model == "resnet50"]
    open_zip(target_client, run.with_record(verdicts=own_verdicts, interview=None))
    record = get_shown_run(target_client.wait_until_idle()).record
    assert record.verdicts == run.record.verdicts
    assert record.interview == run.record.interview


def test_an_export_of_a_run_that_is_no_longer_shown_is_refused(client):
    stale_view = client.state["view"]
    assert client.set(eps=4).wait_until_idle().do("export", "run", view=stale_view)["refused"]


def test_every_offered_export_is_a_file_of_its_format(target_client):
    signatures = {"png": b"\x89PNG", "pdf": b"%PDF", "zip": b"PK", "gif": b"GIF", "html": b"<!"}
    exports = {each["name"]: each["value"] for each in reversed(list_controls(target_client.run(), "export"))}
    assert {"deck", "handout", "heatmaps", "path", "fade", "defence"} <= exports.keys()
    for name, suffix in exports.items():
        assert target_client.export(name, suffix).startswith(signatures[suffix or "png"]), name
        assert not target_client.text("notice")
    downloaded = from_pil(Image.open(io.BytesIO(target_client.export("photo"))))
    assert torch.equal(downloaded, get_shown_run(target_client).picture("adversarial"))


# The Stress test tab


def test_a_stress_test_is_of_the_shown_run_and_is_marked_stale_by_a_change(client):
    client.run(victim="alexnet", access=25).do("tab", value="stress")
    assert "semi-white-box, 1 of 7 layers" in client.run().text("report")
    row = json.loads(client.export("results", "json"))[0]
    assert row["white_box"] is False
    assert f"fools AlexNet on {row['hits']} of 20 photos" in client.text("report")
    assert "Settings changed" not in client.text("report")
    client.do("stress", "defence", "jpeg50")
    assert "Settings changed" in client.text("report")


def test_stress_test_uploads_add_up_and_unreadable_files_are_counted(client, photos):
    client.do("tab", value="stress")
    upload_image(client, "photos", "", photos[0])
    client.do("photos", value="empty.png", file=client.upload(b""))
    upload_image(client, "photos", "", photos[1])
    assert "2 photos of yours" in client.text("controls")
    assert "Skipped empty.png" in client.run().text("controls")
    assert {(row["n"], row["skipped"]) for row in json.loads(client.export("results", "json"))} == {(2, 1)}
    client.do("clear_photos")
    assert "The 20 samples" in client.text("controls")
    assert "Skipped" not in client.text("controls")


def test_an_audit_shows_its_findings_and_exports_its_plot(client, photos, brief_universal_runs):
    client.do("tab", value="stress")
    for photo in photos[:3]:
        upload_image(client, "photos", "", photo)
    client.do("stress", "subject", "audit")
    client.do("stress", "strength", "2")
    findings = client.run().session.evaluation_tab.report.result
    assert findings.verdict in client.text("report")
    assert "median ε" in client.text("report")
    assert "consistency" in client.text("report")
    assert client.export("report").startswith(b"<!")
    assert zipfile.ZipFile(io.BytesIO(client.export("plots", "pdf"))).namelist() == ["accuracy.pdf", "attacks.pdf"]
    findings.data_problems.append("the labels are offset by one.")
    client.poll()
    assert "Inconclusive: the labels are offset by one." in client.text("report")
