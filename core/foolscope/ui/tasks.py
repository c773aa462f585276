"""A visitor's long jobs: creating each from the controls, and storing its outcome."""

from dataclasses import replace

import torch

from foolscope.data.images import UInt8Image
from foolscope.data.samples import load_samples
from foolscope.errors import FoolscopeError, require
from foolscope.evaluation.audit.findings import Findings
from foolscope.evaluation.config import EvaluationConfig, PerturbationUnderTest
from foolscope.reporting.formatting import format_count
from foolscope.runs.naming import format_caption
from foolscope.ui.attack_tab import AttackTabState
from foolscope.ui.backend import EvaluationProgress, InferenceBackend, Job
from foolscope.ui.evaluation_tab import SWEEP_ACCESS, SWEEP_EPS, EvaluationReport
from foolscope.ui.run_view import Origin
from foolscope.ui.session import Session, Task


def create_attack_task(session: Session, state: AttackTabState, backend: InferenceBackend) -> Task:
    """Return the task that runs `state.request` and stores its run in `state`."""
    request = state.request

    def finish_task(task: Task) -> None:
        session.notice = task.error  # also clears a refusal that was due to this job
        run = task.progress.run if task.progress else None
        state.finish_run(run, request, error=task.error, stop_reason=task.stop_reason)

    job = backend.get_job_runner(session.on_cpu).create_attack_job(request, state.other_models)
    return Task(state.tab, job, finish_task)


def create_evaluation_task(session: Session, backend: InferenceBackend) -> Task:
    """Return the task that runs the Stress test tab's selection and stores its report."""
    state = session.evaluation_tab
    images = dict(state.photos or load_samples())
    job, subject = _create_evaluation_job(session, backend, images)

    def finish_task(task: Task) -> None:
        session.notice = task.error
        result = task.progress.result if isinstance(task.progress, EvaluationProgress) else None
        if not result:
            state.status = "That did not work." if task.error else f"{task.stop_reason} before any photo was scored."
            return
        if isinstance(result, Findings):
            scored_count = result.worst.n
            result = replace(result, skipped=list(state.skipped))
        else:
            scored_count = result[0].n + result[0].already
            result = [replace(row, skipped=len(state.skipped)) for row in result]
        photos = "your photos" if state.photos else "the sample photos"
        state.status = "Done."
        if scored_count < len(images):
            photos = f"{scored_count} of {photos}"
            state.status = f"{task.stop_reason or 'Cut short'} after {format_count(scored_count, 'photo')}."
        caption = f"{subject} · {photos}"
        if state.skipped:
            caption += f" · {format_count(len(state.skipped), 'file')} skipped"
        state.report = EvaluationReport(result, Origin.CRAFTED, caption, state.selection, tuple(state.photos))

    return Task("stress", job, finish_task)


def _create_evaluation_job(
    session: Session, backend: InferenceBackend, images: dict[str, UInt8Image]
) -> tuple[Job, str]:
    """Return the job, and the name of what it measures."""
    selection = session.evaluation_tab.selection
    runner = backend.get_job_runner(session.on_cpu)
    if selection.subject == "audit":
        require(selection.strength, "Choose at least one ε.")
        eps_values = sorted(map(int, selection.strength))
        return runner.create_audit_job(selection.audited, eps_values, images), backend.menu[selection.audited]
    view = session.get_attack_tab(selection.subject).view
    if view is None:
        raise FoolscopeError("That tab shows no run yet. Make one there first.")
    record = view.run.record
    config = EvaluationConfig(
        entries=[PerturbationUnderTest.from_run("This run", view.run)],
        models=[*record.classifiers, *(name for name in backend.menu if name in selection.model)],
        defences=sorted(selection.defence),
        eps=SWEEP_EPS if "eps" in selection.extra else (),
        judges=[backend.judge] if "judge" in selection.extra else (),
    )
    is_universal = record.attack.universal
    accesses = SWEEP_ACCESS if is_universal and "access" in selection.extra else ()
    subject = format_caption(record) + ("" if is_universal else ", repeated on each photo")
    return runner.create_evaluation_job(config, accesses, torch.stack(list(images.values()))), subject
