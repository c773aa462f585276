"""The plumbing that turns a function into a Gradio endpoint, and the endpoints that only the page calls."""

import asyncio
import inspect
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from functools import partial, wraps
from typing import Any, get_args

import gradio as gr
from anyio import to_thread
from gradio.context import Context, LocalContext
from gradio.utils import get_function_description, get_function_params, get_return_types
from pydantic import ValidationError, validate_call

from foolscope.errors import FoolscopeError
from foolscope.ui import camera
from foolscope.ui.session import Session
from foolscope.ui.session_manager import PageRequest, SessionManager
from foolscope.ui.uploads import create_download
from foolscope.ui.workers import format_error_message
from foolscope.utils.devices import release_openmp_threads

SESSION_HEADER = "x-foolscope-session"
KEEPALIVE_SECONDS = 5
_CONCURRENT_EXPORTS = 4
_EXAMPLE_FILE = gr.FileData(path="photo.jpg", url="photo.jpg")


def register_endpoint(function: Callable[..., Any], **options: Any) -> None:
    """Expose `function` under its own name, as `gr.api` does with `options`, but never fetch a URL for a caller."""
    dependency = gr.api(function, api_name=function.__name__, **options)
    components: dict[int, Any] = Context.root_block.blocks if Context.root_block else {}
    _, descriptions, _ = get_function_description(function)
    for component_id, (name, _, _, type_hint) in zip(dependency["inputs"], get_function_params(function), strict=True):
        component = components[component_id]
        # Gradio would download any file argument that names a URL. `open_upload` checks the path instead.
        component.async_move_resource_to_block_cache = _keep_path
        # For the "Use via API" page, which otherwise numbers the parameters and gives no example of a file.
        component.label = descriptions.get(name, name)
        if gr.FileData in (type_hint, *get_args(type_hint)):
            component.example_payload = _EXAMPLE_FILE.model_dump


async def _keep_path(path: str) -> str:
    return path


async def run_in_thread[T](function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Call `function` off the event loop, with the caller's context variables."""

    def call_function() -> T:
        try:
            return function(*arguments, **keywords)
        finally:
            release_openmp_threads()

    app = LocalContext.blocks.get()
    return await to_thread.run_sync(call_function, limiter=app.limiter if app else None)


def validate_endpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as a coroutine that checks arguments against its type hints and raises only `gr.Error`."""
    validated = validate_call(function)
    call = validated if inspect.iscoroutinefunction(function) else partial(run_in_thread, validated)
    parameter_names = list(inspect.signature(function).parameters)

    @wraps(function)
    async def handle_call(*arguments: Any) -> Any:
        try:
            return await call(**dict(zip(parameter_names, arguments, strict=True)))
        except ValidationError as error:
            first = error.errors()[0]
            raise gr.Error(f"{first['loc'][0]}: {first['msg']}.", print_exception=False) from error
        except Exception as error:
            raise gr.Error(format_error_message(error), print_exception=False) from error

    return handle_call


def register_job_endpoint(function: Callable[..., Any], manager: SessionManager, **options: Any) -> None:
    """Expose a long job. A call with `SESSION_HEADER` starts the job that this page session submitted instead.

    That call returns as soon as the job is queued, and the page follows it through `watch_session`. What matters is
    that the job runs under the context of a queued request, since only those carry the visitor's ZeroGPU token.
    """
    handle_call = validate_endpoint(function)
    output_count = len(get_return_types(function))

    @validate_endpoint
    def start_page_job(token: str) -> None:
        manager.jobs.enqueue(manager.get_session(token))

    @wraps(function)
    async def route_call(*arguments: Any) -> Any:
        request = LocalContext.request.get()
        token = request.headers.get(SESSION_HEADER) if request else None
        if not token:
            return await handle_call(*arguments)
        await start_page_job(token)
        return (None,) * output_count if output_count > 1 else None

    register_endpoint(route_call, concurrency_limit=None, **options)


async def stream_revisions(session: Session) -> AsyncGenerator[int]:
    """Yield the session's revision now, after each change, and every `KEEPALIVE_SECONDS`. Keeps the session alive."""
    changed = asyncio.Event()
    listener = partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
    session.listeners.add(listener)
    try:
        while True:
            changed.clear()
            session.seen_at = time.monotonic()
            yield session.revision
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), KEEPALIVE_SECONDS)
    finally:
        session.listeners.discard(listener)


def register_page_endpoints(manager: SessionManager) -> None:
    """Add the undocumented endpoints behind the page to the `gr.Blocks` that is being built."""

    def update_page(request: dict[str, Any]) -> dict[str, Any]:
        return manager.update_page(PageRequest.model_validate(request)).model_dump()

    async def watch_session(token: str) -> AsyncIterator[dict[str, int]]:
        with suppress(FoolscopeError):  # the page's next update reports the expired session
            session = manager.get_session(token)
            async with aclosing(stream_revisions(session)) as revisions:
                async for revision in revisions:
                    yield {"revision": revision, "has_job": session.task is not None}

    def attack_frame(token: str, frame: str) -> dict[str, Any]:
        try:
            return camera.attack_frame(manager.backend, manager.get_session(token), frame)
        except Exception as error:
            return {"error": format_error_message(error)}

    def export_file(token: str, action_id: str) -> gr.FileData | None:
        export = manager.create_export(token, action_id)
        return create_download(*export) if export else None

    def evaluate() -> None:
        raise FoolscopeError("/evaluate is available only to the page.")

    hidden = {"api_visibility": "undocumented"}
    register_endpoint(validate_endpoint(update_page), queue=False, **hidden)
    register_endpoint(validate_endpoint(attack_frame), queue=False, **hidden)
    register_endpoint(watch_session, concurrency_limit=None, **hidden)
    register_endpoint(validate_endpoint(export_file), concurrency_limit=_CONCURRENT_EXPORTS, **hidden)
    register_job_endpoint(evaluate, manager, **hidden)
