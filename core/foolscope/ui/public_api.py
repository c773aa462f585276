"""The documented endpoints, for `gradio_client` and MCP. Their docstrings are what callers and agents read."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from pathlib import PurePath
from typing import Any, Literal

import gradio as gr
from gradio import FileData

from foolscope.attacks.any_target import TargetAttack
from foolscope.attacks.base import Target
from foolscope.attacks.universal import UniversalAttack
from foolscope.constants import TARGET_EPS, UNIVERSAL_EPS, Aim, Effort, Recipe, convert_eps
from foolscope.criteria import is_affirmative
from foolscope.data.class_names import require_class_index
from foolscope.data.images import STANDARD_SIDE, Shape, UInt8Image, encode_png, load_photo
from foolscope.data.samples import DEFAULT_SAMPLE, load_samples
from foolscope.errors import FoolscopeError, require
from foolscope.evaluation.audit.findings import Findings
from foolscope.reporting.audit_report import render_audit_report
from foolscope.runs import scoring
from foolscope.runs.io import encode_run_zip
from foolscope.runs.request import AttackRequest
from foolscope.runs.schema import Run
from foolscope.ui.backend import EvaluationProgress, Job
from foolscope.ui.endpoints import (
    register_endpoint,
    register_job_endpoint,
    run_in_thread,
    stream_revisions,
    validate_endpoint,
)
from foolscope.ui.evaluation_tab import MAX_PHOTOS
from foolscope.ui.session import Session, Task
from foolscope.ui.session_manager import SessionManager
from foolscope.ui.uploads import create_download, open_upload
from foolscope.vlm.prompts import is_yes_no_question, validate_text

DEFAULT_MODEL = "resnet50"
DEFAULT_AUDIT_EPS = (2, 8)
_CONCURRENT_CLASSIFICATIONS = 4
_CONCURRENT_QUESTIONS = 2

CraftOutputs = tuple[FileData, dict[str, Any], FileData]


def register_public_endpoints(manager: SessionManager) -> None:
    """Add the documented endpoints to the `gr.Blocks` that is being built."""
    api = PublicAPI(manager)
    register_endpoint(validate_endpoint(api.classify), concurrency_limit=_CONCURRENT_CLASSIFICATIONS)
    register_job_endpoint(api.craft_universal, manager)
    register_job_endpoint(api.craft_target, manager)
    register_endpoint(validate_endpoint(api.ask), concurrency_limit=_CONCURRENT_QUESTIONS)
    register_job_endpoint(api.audit, manager)


class PublicAPI:
    """One public method for each endpoint. Long jobs share the page's job queue and its limits."""

    def __init__(self, manager: SessionManager) -> None:
        self._jobs = manager.jobs
        self._backend = manager.backend

    def classify(self, image: FileData, model: str = DEFAULT_MODEL) -> dict[str, Any]:
        """Classify an image.

        Args:
            image: An uploaded photo. Over MCP, a base64 data URL.
            model: A classifier that the server offers, such as resnet50, vgg16, densenet121 or vit_b_16.

        Returns:
            The model's name and its top five predictions, each with class_id, label and probability.
        """
        classifier = self._backend.get_classifier(model)
        (predictions,) = classifier.predict(_load_upload(image, "full"))
        return {"model": model, "predictions": [prediction.model_dump() for prediction in predictions]}

    def ask(self, image: FileData, question: str, judge: str | None = None) -> dict[str, Any]:
        """Ask a vision-language model a question about an image.

        Args:
            image: An uploaded photo. Over MCP, a base64 data URL.
            question: A yes/no or an open question.
            judge: A vision-language model that the server offers. Default: its first.

        Returns:
            The judge's name, the question, the answer, and p_yes for a yes/no question.
        """
        question = validate_text(question)
        require(question, "question must not be empty.")
        judge = judge or self._backend.judge
        pixels = _load_upload(image, "full")
        vlm = self._backend.get_vlm(judge)
        result = {"judge": judge, "question": question}
        if not is_yes_no_question(question):
            return result | {"answer": vlm.generate_answer(pixels, question), "p_yes": None}
        (p_yes,) = vlm.p_yes(pixels, [question])
        answer = "Yes" if is_affirmative(p_yes) else "No"
        return result | {"answer": answer, "p_yes": p_yes if vlm.has_probabilities else None}

    async def craft_universal(
        self,
        model: str = DEFAULT_MODEL,
        eps: int | float = UNIVERSAL_EPS,
        recipe: Recipe = "plus",
        access: float = 1.0,
        source: FileData | None = None,
        steps: int | None = None,
        effort: Effort = "live",
        seed: int = 0,
    ) -> CraftOutputs:
        """Craft one perturbation, from no data, that fools a classifier on most images.

        Args:
            model: The classifier to attack.
            eps: The largest change to a pixel value: an integer out of 255, or a fraction below 1.
            recipe: paper for IntriUAP, or plus for foolscope's own variant.
            access: The fraction of the model's layers that the attacker sees, above 0 and at most 1.
            source: An uploaded photo to apply the perturbation to afterwards. Default: a sample.
            steps: The number of optimisation steps. Default: set by effort.
            effort: live takes seconds; best takes minutes on a CPU.
            seed: The same seed gives the same result.

        Returns:
            The adversarial image as a PNG, the run as JSON, and the run as a ZIP.
        """
        attack = UniversalAttack(
            eps=convert_eps(eps), recipe=recipe, access=access, steps=steps, effort=effort, seed=seed
        )

        def create_request() -> AttackRequest:
            image = _load_upload(source, "full") if source else load_samples()[DEFAULT_SAMPLE]
            return AttackRequest(attack, [model], image)

        return await self._craft_run(create_request)

    async def craft_target(
        self,
        source: FileData,
        target: FileData | str,
        surrogates: list[str] | None = None,
        eps: int | float = TARGET_EPS,
        aim: Aim = "transfer",
        steps: int | None = None,
        effort: Effort = "live",
        seed: int = 0,
    ) -> CraftOutputs:
        """Change an image slightly so that classifiers see the target in it.

        Args:
            source: The uploaded photo to attack. Over MCP, a base64 data URL.
            target: An uploaded photo of the target, or a class name such as koala.
            surrogates: The classifiers whose gradients the attack uses. Default: resnet50.
            eps: The largest change to a pixel value: an integer out of 255, or a fraction below 1.
            aim: transfer also fools other models; invisible changes least; shareable survives JPEG and resizing.
            steps: The number of refinement steps. Default: set by effort.
            effort: live takes seconds; best takes minutes on a CPU.
            seed: The same seed gives the same result.

        Returns:
            The adversarial image as a PNG, the run as JSON, and the run as a ZIP.
        """
        attack = TargetAttack(eps=convert_eps(eps), aim=aim, steps=steps, effort=effort, seed=seed)
        require(target, "target must be a photo or a class name.")

        def create_request() -> AttackRequest:
            if isinstance(target, str):
                attack_target = Target(None, validate_text(target))
            else:
                attack_target = Target(_load_upload(target, STANDARD_SIDE))
            return AttackRequest(attack, surrogates or [DEFAULT_MODEL], _load_upload(source, "full"), attack_target)

        return await self._craft_run(create_request)

    async def audit(
        self,
        images: list[FileData] | None = None,
        labels: list[str] | None = None,
        model: str = DEFAULT_MODEL,
        eps: list[int] | None = None,
    ) -> tuple[dict[str, Any], FileData]:
        """Measure a classifier's worst-case accuracy under attack.

        Args:
            images: Up to 100 uploaded photos. Default: the 20 samples.
            labels: The true class name of each image. Without them, consistency with the clean prediction is measured.
            model: The classifier to audit.
            eps: The largest changes to a pixel value to test, out of 255. Default: 2 and 8.

        Returns:
            The verdict, warnings and result rows as JSON, and the report as an HTML file.
        """
        require(images or not labels, "labels was given without images.")
        uploads = images or []
        require(len(uploads) <= MAX_PHOTOS, f"images holds {len(uploads)} files; the limit is {MAX_PHOTOS}.")
        require(
            not labels or len(labels) == len(uploads),
            f"labels holds {len(labels or ())} names for {len(uploads)} images.",
        )

        def create_job() -> Job:
            classifier = self._backend.get_classifier(model)
            classes = [require_class_index(label, classifier.labels, classifier.title) for label in labels or ()]
            pixels = {
                f"{number}. {_get_upload_name(upload)}": _load_upload(upload, classifier.shape)
                for number, upload in enumerate(uploads, 1)
            }
            runner = self._backend.get_job_runner(on_cpu=False)
            return runner.create_audit_job(model, eps or DEFAULT_AUDIT_EPS, pixels or load_samples(), classes or None)

        task = await self._run_job(await run_in_thread(create_job))
        findings = task.progress.result if isinstance(task.progress, EvaluationProgress) else None
        if not isinstance(findings, Findings) or findings.worst.n < len(uploads or load_samples()):
            raise FoolscopeError(f"{task.stop_reason or 'The GPU time ran out'}. Audit fewer images or eps values.")
        summary = {
            "model": model,
            "verdict": findings.verdict,
            "warnings": findings.warnings,
            "rows": [row.as_dict() for row in findings.rows],
        }
        report = await run_in_thread(render_audit_report, findings, "The /audit endpoint")
        return summary, create_download("report.html", report)

    async def _craft_run(self, create_request: Callable[[], AttackRequest]) -> CraftOutputs:
        request = await run_in_thread(create_request)
        task = await self._run_job(self._backend.get_job_runner(on_cpu=False).create_attack_job(request))
        run = task.progress.run if task.progress else None
        if run is None:
            raise FoolscopeError(f"{task.stop_reason or 'The job ended'} before there was a result.")
        return await run_in_thread(self._export_run, replace(run, source=request.source))

    def _export_run(self, run: Run) -> CraftOutputs:
        models = [self._backend.get_classifier(name) for name in run.record.classifiers]
        run = scoring.add_predictions(run, models)
        if not run.record.visibility:
            run = scoring.add_distortion_metrics(run, models[0])
        return (
            create_download("adversarial.png", encode_png(run.picture("adversarial"))),
            run.record.model_dump(mode="json", by_alias=True),
            create_download("run.zip", encode_run_zip(run)),
        )

    async def _run_job(self, job: Job) -> Task:
        """Queue `job`, report its position and progress, and return its finished task. Cancelling stops the job."""
        session = Session()
        task = Task("target", job, finish=lambda _: None)
        report_progress = gr.Progress()
        self._jobs.submit(session, task)
        try:
            await run_in_thread(self._jobs.enqueue, session)
            async with aclosing(stream_revisions(session)) as revisions:
                async for _ in revisions:
                    if session.task is None:
                        break
                    if task.progress:
                        step = task.progress.step
                        report_progress((step.done, step.total), desc=step.phase)
                    elif jobs_ahead := self._jobs.count_jobs_ahead(session):
                        report_progress(None, desc=f"Waiting at position {jobs_ahead} in the queue")
        finally:
            self._jobs.stop(session)
        if task.error:
            raise FoolscopeError(task.error)
        return task


def _get_upload_name(upload: FileData) -> str:
    return PurePath(upload.orig_name or upload.path).name[:200]


def _load_upload(upload: FileData, size: int | Shape | Literal["full"]) -> UInt8Image:
    # Concurrent calls that upload the same file share its path, so it is left for Gradio to expire.
    with open_upload(upload.path, delete=False) as path:
        return load_photo(path, size=size, name=_get_upload_name(upload))
