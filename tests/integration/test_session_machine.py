"""For any sequence of actions and worker steps, the page is about one run, one source image and one ε."""

import io
import re

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from PIL import Image
from tiny_models import LABELS, create_tiny_backend
from ui_client import connect_in_process

from foolscope.data.images import from_pil
from foolscope.data.samples import load_samples
from foolscope.ui import display
from foolscope.ui.render import MAIN_PANELS
from foolscope.ui.run_view import Origin
from foolscope.ui.session_manager import SessionManager

# These refusals name an invalid choice. Any other means that the page offered a control that does not work.
EXPECTED_REFUSALS = ("Keep at least one", "shows no run yet", "Choose at least one", "is not one of")
SLOW_CONTROLS = {("set", "judge"), ("stress", "audit"), ("stress", "access"), ("set", "best")}


def create_state_machine(model):
    backend = create_tiny_backend(model)

    class PageMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.client = connect_in_process(SessionManager(backend))

        @property
        def state(self):
            return self.client.session.get_attack_tab(self.client.session.tab)

        def is_on_attack_tab(self):
            return self.client.state["tab"] in ("universal", "target")

        @initialize(tab=st.sampled_from(["universal", "target"]))
        def open_tab(self, tab):
            self.client.do("tab", value=tab)

        @rule(data=st.data())
        def use_any_control(self, data):
            controls = [
                control
                for control in self.client.controls.found
                if control["do"] != "export"
                and not {(control["do"], control["name"]), (control["do"], control["value"])} & SLOW_CONTROLS
            ]
            kind = data.draw(st.sampled_from(sorted({(each["do"], each["name"]) for each in controls})))
            control = data.draw(st.sampled_from([each for each in controls if (each["do"], each["name"]) == kind]))
            if self.client.do(**control)["refused"]:
                notice = self.client.session.notice
                assert any(reason in notice for reason in EXPECTED_REFUSALS), (control, notice)

        @precondition(is_on_attack_tab)
        @rule(step_count=st.sampled_from([0, 1, 4, 30]))
        def start_job(self, step_count):
            self.client.do("start")
            self.step_worker(0, step_count)

        @rule()
        def stop_job(self):
            self.client.do("stop")

        @precondition(is_on_attack_tab)
        @rule(name=st.sampled_from(["eps", "eps", "access", "seed", "name"]), data=st.data())
        def type_text(self, name, data):
            texts = [*LABELS[:2], ""] if name == "name" else ["0", "4", "25", "32", "50", "-1", "4.5", ""]
            self.client.do("set", name, data.draw(st.sampled_from(texts)))

        @precondition(is_on_attack_tab)
        @rule(sample=st.sampled_from(["bee", "dog"]))
        def pick_source(self, sample):
            self.client.do("pick", "source", sample)

        @rule(worker_index=st.integers(0, 3), step_count=st.sampled_from([1, 3, 30]))
        def step_worker(self, worker_index, step_count):
            for _ in range(step_count):
                self.client.manager.workers[worker_index].run_step()
            self.client.poll()

        @rule()
        def reload_page(self):
            before = self.client.text()
            self.client.reload()
            assert self.client.text() == before

        @precondition(lambda self: self.client.session.has_work and not self.client.session.task)
        @rule()
        def restart_server(self):
            self.client.manager = SessionManager(backend)
            assert self.client.do("start")["refused"]
            assert "are gone" in self.client.text()
            assert "<img" not in "".join(self.client.panels.values())
            self.client.do("seen")

        @precondition(lambda self: {"do": "export", "name": "photo", "value": ""} in self.client.controls.found)
        @rule()
        def download_image(self):
            request = self.state.request
            downloaded = from_pil(Image.open(io.BytesIO(self.client.export("photo"))))
            assert (downloaded.int() - request.source.int()).abs().max() <= request.attack.eps
            assert torch.equal(downloaded, self.state.view.run.perturbation.apply(request.source))

        @precondition(is_on_attack_tab)
        @invariant()
        def check_panels_match_controls(self):
            client = self.client
            request = self.state.request
            shown_panels = [name for name in MAIN_PANELS if name != "sections" and client.panels[name]]
            assert len(shown_panels) == 1
            if html := client.panels["equation"]:
                shown_eps = {*client.controls.values.get("eps", ()), *re.findall(r"ε [=≤] (\d+)/255", html)}
                assert shown_eps <= {str(request.attack.eps)}
                assert f'src="{display.get_image_url(request.source)}" alt="The clean photo"' in html
            if client.state["running"]:
                assert shown_panels == ["equation"]
                assert not [each for each in client.controls.found if each["do"] in ("set", "export", "open", "pick")]
            elif view := self.state.view:
                record = view.run.record
                assert (record.eps, record.classifiers) == (request.attack.eps, list(request.models))
                assert torch.equal(view.run.source, request.source)
                assert view.run.perturbation.largest <= record.eps
                assert record.rescaled_from != 0
                if view.origin is not Origin.STORED:
                    self.check_results_match_pixels(view.run)

        def check_results_match_pixels(self, run):
            record = run.record
            images = run.pictures
            for verdict in record.verdicts:
                assert verdict.top[0].probability == model.predict(images[verdict.picture])[0][0].probability
            for tile in record.gallery[:3]:
                assert tile.attacked == model.predict(run.perturbation.apply(load_samples()[tile.sample]))[0][0].label
            for result in record.vqa_results:
                assert result.descriptions[1] == f"A {record.top('adversarial')[0].label}."

    return PageMachine


def test_any_sequence_of_actions_keeps_the_page_consistent(model, monkeypatch):
    monkeypatch.setattr(display, "get_figure_url", lambda *_: "figure")
    limits = settings(max_examples=20, stateful_step_count=40, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(create_state_machine(model), settings=limits)
