"""Running as a Hugging Face Space. On ZeroGPU each long job is one GPU call, and everything else uses the CPU."""

import html
import multiprocessing
import operator
import os
import pickle
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

import gradio as gr
import torch

from foolscope.attacks.base import Attack
from foolscope.data.images import UInt8Image
from foolscope.errors import FoolscopeError, GPUQuotaExceededError
from foolscope.evaluation.config import EvaluationConfig
from foolscope.models.registry import DEFAULT_MODELS
from foolscope.runs import scoring
from foolscope.runs.recorder import Progress
from foolscope.runs.request import AttackRequest
from foolscope.runs.schema import Run
from foolscope.runs.vqa import add_vqa_results
from foolscope.ui.app import launch_app
from foolscope.ui.backend import InferenceBackend, JobRunner, Steps
from foolscope.ui.workers import format_error_message
from foolscope.utils.devices import release_openmp_threads
from foolscope.utils.progress import ProgressEvent

# ZeroGPU checks 1.5 times the requested duration against a daily quota of 120 s for a signed-out visitor.
MIN_GPU_SECONDS = 20
MAX_GPU_SECONDS = 60
RESERVED_SECONDS = 3  # for returning the partial result before the call is aborted
_SECONDS_PER_STEP = 0.03
_QUOTA_ERROR_TITLES = ("ZeroGPU quota exceeded", "ZeroGPU pending credits exceeded")

type JobKind = Literal["attack", "evaluate", "audit"]


def estimate_gpu_seconds(attack: Attack) -> int:
    """Return the duration to request for `attack`, between `MIN_GPU_SECONDS` and `MAX_GPU_SECONDS`."""
    if attack.steps is None:
        return MAX_GPU_SECONDS if attack.effort == "best" else MIN_GPU_SECONDS
    return min(MAX_GPU_SECONDS, MIN_GPU_SECONDS + round(_SECONDS_PER_STEP * attack.steps))


def convert_gpu_error(title: str, html_message: str) -> FoolscopeError:
    """Return the error to show for a failure that `spaces` raised. Only a quota error offers the CPU instead."""
    message = html.unescape(re.sub(r"<[^>]*>", "", html_message)).strip()
    if title in _QUOTA_ERROR_TITLES:
        return GPUQuotaExceededError(f"The shared GPU refused this job. {message}")
    return FoolscopeError(f"The shared GPU failed ({title}): {message}")


def iterate_in_fork[T](items: Iterable[T]) -> Generator[T]:
    """Evaluate the lazy `items` in a forked process, and yield them here. Closing the generator kills the process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send_items() -> None:
        try:
            for item in items:
                sender.send_bytes(pickle.dumps(item))
        except Exception as error:
            sender.send_bytes(pickle.dumps(FoolscopeError(format_error_message(error))))
        sender.send_bytes(b"")

    release_openmp_threads()  # the child would wait for the team's threads, which a fork does not copy
    process = context.Process(target=send_items, daemon=True)
    process.start()
    sender.close()
    try:
        while message := receiver.recv_bytes():
            item = pickle.loads(message)
            if isinstance(item, FoolscopeError):
                raise item
            yield item
    except EOFError as error:
        raise FoolscopeError("The worker process ended unexpectedly. The server may be out of memory.") from error
    finally:
        process.kill()
        process.join()
        receiver.close()


def _drop_source(progress: Progress) -> Progress:
    """The receiving process has the source image already, and it may be large."""
    return replace(progress, run=progress.run and replace(progress.run, source=None))


class ForkedCPUExecutor:
    """Runs each job of the CPU `backend` in a fork, for the reason that `ZeroGPUBackend` gives."""

    def __init__(self, backend: InferenceBackend) -> None:
        self._backend = backend
        self.device_name = backend.device_name

    def attack(self, request: AttackRequest, other_models: Sequence[str]) -> Steps:
        return iterate_in_fork(map(_drop_source, self._backend.attack(request, other_models)))

    def evaluate(self, config: EvaluationConfig, accesses: Sequence[float], images: UInt8Image) -> Steps:
        return iterate_in_fork(self._backend.evaluate(config, accesses, images))

    def audit(
        self, model_name: str, eps: Sequence[int], images: dict[str, UInt8Image], labels: Sequence[int] | None
    ) -> Steps:
        return iterate_in_fork(self._backend.audit(model_name, eps, images, labels))


class ZeroGPUExecutor:
    """Runs the jobs of `gpu_backend` in the process that ZeroGPU forks for each call.

    Arguments and results cross as pickled bytes. Tensors would cross as shared memory, and hold a file descriptor each.
    """

    def __init__(self, gpu_backend: InferenceBackend) -> None:
        import spaces  # installed only on a Space

        self._backend = gpu_backend
        self._call_gpu = spaces.GPU(duration=lambda seconds, *_: seconds)(self._run_in_fork)
        self.device_name = f"ZeroGPU, {gpu_backend.device_name}"

    def attack(self, request: AttackRequest, other_models: Sequence[str]) -> Steps:
        """Run the attack, then score it on those of `other_models` that are on the GPU, in one call."""
        loaded_models = [name for name in other_models if name in DEFAULT_MODELS]
        return self._run_job(estimate_gpu_seconds(request.attack), "attack", request, loaded_models)

    def evaluate(self, config: EvaluationConfig, accesses: Sequence[float], images: UInt8Image) -> Steps:
        """Run `InferenceBackend.evaluate` in one call."""
        return self._run_job(MAX_GPU_SECONDS, "evaluate", config, accesses, images)

    def audit(
        self, model_name: str, eps: Sequence[int], images: dict[str, UInt8Image], labels: Sequence[int] | None
    ) -> Steps:
        """Run `InferenceBackend.audit` in one call."""
        return self._run_job(MAX_GPU_SECONDS, "audit", model_name, eps, images, labels)

    def _run_job(self, seconds: int, kind: JobKind, *arguments: Any) -> Steps:
        from spaces.zero.errors import ZeroGPUException  # installed only on a Space

        try:
            with closing(self._call_gpu(seconds, kind, pickle.dumps(arguments))) as messages:
                for message in messages:
                    if isinstance(message, str):
                        raise FoolscopeError(message)
                    yield pickle.loads(message)
        except ZeroGPUException as error:
            raise convert_gpu_error(error.detail["title"], error.detail["message"]) from error

    def _run_in_fork(self, seconds: int, kind: JobKind, pickled_arguments: bytes) -> Iterator[bytes | str]:
        """Yield pickled progress. A failure is yielded as text, since `spaces` would report it as the GPU's."""
        deadline = time.monotonic() + seconds - RESERVED_SECONDS
        run_steps = self._attack_and_score if kind == "attack" else getattr(self._backend, kind)
        try:
            for progress in run_steps(*pickle.loads(pickled_arguments)):
                yield pickle.dumps(_drop_source(progress))
                if time.monotonic() > deadline:
                    return
        except Exception as error:
            yield format_error_message(error)

    def _attack_and_score(self, request: AttackRequest, other_models: Sequence[str]) -> Iterator[Progress]:
        run = None
        for progress in self._backend.attack(request):
            run = progress.run
            yield progress
        if run:
            for scored_run in self._score_run(run, other_models):
                yield Progress(ProgressEvent("Asking the models", 0, 1), scored_run)

    def _score_run(self, run: Run, other_models: Sequence[str]) -> Iterator[Run]:
        backend = self._backend
        models = [backend.get_classifier(name) for name in dict.fromkeys([*run.record.classifiers, *other_models])]
        run = scoring.add_predictions(run, models)
        yield run
        if run.record.attack.universal:
            run = backend.add_gallery(run)
        run = scoring.add_distortion_metrics(run, models[0])
        yield run
        yield add_vqa_results(run, backend.get_vlm(backend.judge))


class ZeroGPUBackend(InferenceBackend):
    """A CPU backend that sends long jobs to `gpu`. Models download here first, so that no quota is spent on that.

    The first backward pass of a process initializes CUDA, even on the CPU, and no later fork can then use the GPU.
    So this process runs none: CPU work that needs gradients gets a fork of its own.
    """

    def __init__(self, gpu: InferenceBackend, **options: Any) -> None:
        super().__init__("cpu", **options)
        self._gpu_executor = ZeroGPUExecutor(gpu)

    def get_job_runner(self, on_cpu: bool) -> JobRunner:
        return JobRunner(self, ForkedCPUExecutor(self) if on_cpu else self._gpu_executor)

    def call_with_autograd[T](self, function: Callable[[], T]) -> T:
        (result,) = iterate_in_fork(map(operator.call, [function]))
        return result


def launch_space(*, zero_gpu: bool) -> gr.Blocks:
    """Launch the app with a Space's settings. `FOOLSCOPE_PASSWORD` sets a password, and `GRADIO_MCP_SERVER` MCP."""
    backend = InferenceBackend("cuda" if zero_gpu else "auto")
    if zero_gpu:
        # transformers asks this at each forward pass, and the real query would initialize CUDA in this process.
        torch.cuda.is_current_stream_capturing = lambda: False
        # Each job runs in a fork whose globals are discarded, so the default models must load before it.
        for name in DEFAULT_MODELS:
            backend.cache.get_generator(name)
        backend.get_vlm(backend.judge)
        backend = ZeroGPUBackend(backend)
    mcp = os.environ.get("GRADIO_MCP_SERVER", "").lower() == "true"
    return launch_app(backend, host=None, password=os.environ.get("FOOLSCOPE_PASSWORD"), mcp=mcp)
