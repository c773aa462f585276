"""Limits on HTTP requests, applied before Gradio's routes read them."""

import re

from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from foolscope.data.images import MAX_MEGABYTES
from foolscope.ui.uploads import MAX_UPLOAD_MEGABYTES

MAX_JSON_MEGABYTES = 3
_BODY_LIMITS_MEGABYTES = {
    "/gradio_api/upload": MAX_UPLOAD_MEGABYTES + 1,
    "/gradio_api/mcp": MAX_MEGABYTES * 4 // 3 + 1,  # a photo in base64
}
# Gradio's own routes that fetch a URL, run ffmpeg on an upload, or write a session's last values to disk.
_DISABLED_ROUTES = re.compile(r"/gradio_api/(file[=/]\s*https?:|proxy=|process_recording|deep_link)", re.IGNORECASE)


class RequestLimitMiddleware:
    """Answers 403 on the routes that the app disables, and 413 as soon as a body exceeds its route's limit."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        handler: ASGIApp
        if _DISABLED_ROUTES.search(path):
            handler = PlainTextResponse("This route is disabled. Upload the file instead of naming a URL.", 403)
        else:
            limits = (limit for route, limit in _BODY_LIMITS_MEGABYTES.items() if path.startswith(route))
            handler = RequestBodyLimitMiddleware(self._app, next(limits, MAX_JSON_MEGABYTES) * 1_000_000)
        await handler(scope, receive, send)
