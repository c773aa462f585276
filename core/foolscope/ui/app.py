"""Building and launching the Gradio app."""

import gc
import hashlib
import html
import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import get_args

import gradio as gr
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from foolscope.errors import FoolscopeError
from foolscope.reporting.palette import PALETTES
from foolscope.ui.backend import InferenceBackend
from foolscope.ui.endpoints import register_page_endpoints
from foolscope.ui.mcp_tools import adapt_mcp_server
from foolscope.ui.middleware import RequestLimitMiddleware
from foolscope.ui.public_api import register_public_endpoints
from foolscope.ui.render import MAIN_PANELS, SIDE_PANELS, render_page
from foolscope.ui.session import Session, Tab
from foolscope.ui.session_manager import MAX_SESSIONS, SessionManager
from foolscope.ui.uploads import MAX_UPLOAD_MEGABYTES
from foolscope.utils.devices import release_free_memory, release_openmp_threads

STATIC_DIRECTORY = Path(__file__).parent / "static"
MAX_WAITING_CALLS = 64
_FILE_SWEEP_INTERVAL_SECONDS = 60
_FILE_LIFETIME_SECONDS = 600
_QUEUE_POLL_SECONDS = 0.01


def build_app(manager: SessionManager) -> gr.Blocks:
    """Return the app: one HTML component, which the page's script fills with panels, and the endpoints."""
    skeleton = (
        f'<div id="app">{_format_panels("top")}<div id="local" role="status"></div>{_format_panels("notice")}'
        f'<div id="tab" role="tabpanel"><aside>{_format_panels(*SIDE_PANELS)}</aside>'
        f"<main>{_format_panels(*MAIN_PANELS)}</main></div>{_format_panels('bar')}</div>"
    )
    script_url = f"new URL(gradio_config.root).pathname.replace(/\\/$/, '') + '{_get_static_route()}/page.js'"
    file_expiry = (_FILE_SWEEP_INTERVAL_SECONDS, _FILE_LIFETIME_SECONDS)
    with gr.Blocks(title="foolscope", analytics_enabled=False, fill_width=True, delete_cache=file_expiry) as app:
        gr.HTML(
            skeleton,
            js_on_load=f"import({script_url}).then((page) => page.startPage(element.querySelector('#app')))",
            apply_default_css=False,
        )
        register_public_endpoints(manager)
        register_page_endpoints(manager)
    return app


def launch_app(
    backend: InferenceBackend,
    *,
    host: str | None = "127.0.0.1",
    port: int | None = None,
    password: str | None = None,
    root_path: str | None = None,
    mcp: bool = False,
    open_browser: bool = False,
) -> gr.Blocks:
    """Serve the app on a background thread, and return it once it accepts connections.

    Args:
        backend: The models to offer.
        host: The address to listen on. None leaves the choice to Gradio, as a Space requires.
        port: Default: the first free port from 7860.
        password: Required of every visitor and script, under any user name.
        root_path: The public path prefix or URL, behind a reverse proxy.
        mcp: Whether to offer the documented endpoints as MCP tools too.
        open_browser: Whether to open the page in the default browser.
    """

    def check_password(_user_name: str, given_password: str) -> bool:
        return secrets.compare_digest(given_password.encode(), (password or "").encode())

    manager = SessionManager(backend)
    app = build_app(manager)
    app.max_threads = MAX_SESSIONS + MAX_WAITING_CALLS  # each connected page holds a queue slot, but no thread
    app.queue(api_open=False, max_size=MAX_WAITING_CALLS)
    # By default Gradio polls its queue every millisecond and rebuilds a DataFrame of all calls after each one.
    app._queue.sleep_when_free = _QUEUE_POLL_SECONDS
    app._queue.ANAYLTICS_CACHE_FREQUENCY = sys.maxsize
    warm_caches(backend)
    release_openmp_threads()
    try:
        app.launch(
            server_name=f"[{host}]" if host and ":" in host and not host.startswith("[") else host,
            server_port=port,
            root_path=root_path,
            auth=check_password if password else None,
            auth_message=_format_sign_in_message(),
            mcp_server=mcp,
            inbrowser=open_browser,
            prevent_thread_lock=True,
            max_threads=app.max_threads,
            state_session_capacity=MAX_WAITING_CALLS,  # Gradio keeps each client's last reply, which nothing reads
            # Gradio's semibold file of this font lacks most letters.
            theme=gr.themes.Base(
                neutral_hue="gray", font=[gr.themes.LocalFont("IBM Plex Sans", (400, 700)), "sans-serif"]
            ),
            head=_format_styles(),  # Gradio's `css` argument would rescope the selectors
            favicon_path=STATIC_DIRECTORY / "favicon.svg",
            max_file_size=MAX_UPLOAD_MEGABYTES * 1_000_000,
            app_kwargs={
                "routes": [Route(_get_static_route() + "/{path:path}", _serve_static_file)],
                "middleware": [Middleware(RequestLimitMiddleware)],
            },
            footer_links=["api"],
            ssr_mode=False,
            run_history=False,
            enable_monitoring=False,
        )
    except OSError as error:
        raise FoolscopeError(f"Cannot listen on {host} at port {port or 7860}. Choose another with --port.") from error
    if mcp:
        adapt_mcp_server(app)
    manager.start_workers()
    return app


def warm_caches(backend: InferenceBackend) -> None:
    """Render each tab's opening view and load the default judge. After launch, their imports would stall requests.

    Nothing is downloaded: a judge that is not on disk is fetched by the first question.
    """
    for theme in PALETTES:
        for tab in get_args(Tab):
            render_page(Session(tab), backend, theme, 0)
    with suppress(FoolscopeError):  # the first question reports it
        backend.get_vlm(backend.judge, download=False)
    gc.freeze()  # a full collection of the libraries' objects holds the GIL for longer than a request should take
    release_free_memory()


def _format_panels(*names: str) -> str:
    return "".join(f'<div class="panel" data-panel="{name}"></div>' for name in names)


def _get_static_route() -> str:
    """Return a path that changes with the scripts, so that no browser runs a cached script of another release."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(STATIC_DIRECTORY.rglob("*.js"))))
    return f"/foolscope-{digest.hexdigest()[:12]}"


async def _serve_static_file(request: Request) -> Response:
    # Not a Mount, which finds no file when a proxy has stripped `root_path` from the request's path.
    return await StaticFiles(directory=STATIC_DIRECTORY).get_response(request.path_params["path"], request.scope)


def _format_styles() -> str:
    variables = {
        theme: "".join(f"--{name}:{colour};" for name, colour in palette._asdict().items())
        for theme, palette in PALETTES.items()
    }
    styles = "\n".join(path.read_text("utf-8") for path in sorted(STATIC_DIRECTORY.glob("*.css")))
    return f"<style>:root{{{variables['light']}}} body.dark{{{variables['dark']}}} {styles}</style>"


def _format_sign_in_message() -> str:
    message = "<b>foolscope</b>. Type any name, and the password that you were given."
    # In huggingface.co's frame the session cookie is third-party, and Safari drops it.
    if space_host := html.escape(os.environ.get("SPACE_HOST", "").partition(",")[0]):
        message += f' If signing in fails, open <a href="https://{space_host}" target="_blank">{space_host}</a>.'
    return message
