"""The visitors' sessions: lookup, page updates, memory limits and eviction."""

import secrets
import threading
import time
import zlib
from collections import OrderedDict
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from foolscope.constants import Theme
from foolscope.errors import FoolscopeError, require
from foolscope.ui.actions import ACTIONS, NAVIGATION, Action, ActionContext, Upload
from foolscope.ui.backend import InferenceBackend
from foolscope.ui.computations import WorkerKind
from foolscope.ui.exports import prepare_export
from foolscope.ui.render import render_page
from foolscope.ui.session import LossReason, Session, Tab
from foolscope.ui.view_tasks import WORKER_KINDS, find_view_work
from foolscope.ui.workers import JobWorker, ScoringWork, ScoringWorker, Worker, format_error_message
from foolscope.utils.devices import release_openmp_threads

MAX_SESSIONS = 500
MAX_SESSION_BYTES = 300e6
MAX_TOTAL_BYTES = 1.5e9
IDLE_TIMEOUT_SECONDS = 4 * 3600
EVICTION_GRACE_SECONDS = 300  # a visitor seen more recently keeps their work, and newcomers are refused instead
CONNECTED_SECONDS = 15
_MAX_EVICTION_RECORDS = 10_000
_MAX_PENDING_EXPORTS = 8


class PageRequest(BaseModel):
    """What the page sends to apply an action, or just to be brought up to date."""

    token: str = Field("", max_length=64)
    has_work: bool = False
    """Whether the page has had work under `token`."""
    tab: Tab = "universal"
    """The tab on which a new session opens."""
    theme: Theme = "light"
    checksums: dict[str, int] = {}
    """Of the panels that the page shows."""
    action: Action | None = None


class PageUpdate(BaseModel):
    """The reply to a `PageRequest`."""

    token: str
    has_work: bool
    revision: int
    panels: dict[str, str]
    """The HTML of each panel whose checksum differs from the request's."""
    checksums: dict[str, int]
    state: dict[str, Any]
    refused: bool
    """Whether the action failed. The notice panel gives the reason."""
    job_endpoint: str | None
    """The endpoint that the page must call to start the job that it submitted."""


class SessionManager:
    """Holds every session, and the workers that compute for them on `backend`."""

    def __init__(self, backend: InferenceBackend) -> None:
        self.backend = backend
        self.jobs = JobWorker(self.notify_workers)
        scoring_workers = [
            ScoringWorker(self._list_connected_sessions, partial(self._find_work, kind), self.notify_workers)
            for kind in WORKER_KINDS
        ]
        self.workers: list[Worker] = [self.jobs, *scoring_workers]
        self._sessions: dict[str, Session] = {}
        self._eviction_reasons: OrderedDict[str, LossReason] = OrderedDict()
        self._lock = threading.Lock()

    def start_workers(self) -> None:
        """Start a thread for each worker."""
        for worker in self.workers:
            worker.start()

    def close_workers(self) -> None:
        """End the workers' threads."""
        for worker in self.workers:
            worker.close()

    def notify_workers(self) -> None:
        """Signal to every worker that there may be new work."""
        for worker in self.workers:
            worker.notify()

    def run_pending_work(self) -> None:
        """Run one step of each worker on the calling thread, for use without `start_workers`."""
        for worker in self.workers:
            worker.run_step()

    def get_session(self, token: str) -> Session:
        """Return the session of `token`, or raise `FoolscopeError` if there is none."""
        session = self._sessions.get(token)
        if session is None:
            raise FoolscopeError("This session has expired. Reload the page.")
        return session

    def update_page(self, request: PageRequest) -> PageUpdate:
        """Apply the request's action, if any, and return the panels that the page lacks."""
        token, session = self._open_session(request)
        refused = request.action is not None and not self._try_action(session, request.action)
        with session.lock:
            revision = session.revision
            page = render_page(session, self.backend, request.theme, self.jobs.count_jobs_ahead(session))
            task = session.task
            job_endpoint = task.job.endpoint if task and task.status == "created" else None
        self.notify_workers()
        release_openmp_threads()
        checksums = {name: zlib.crc32(html.encode(errors="replace")) for name, html in page.panels.items()}
        return PageUpdate(
            token=token,
            has_work=session.has_work,
            revision=revision,
            panels={name: html for name, html in page.panels.items() if request.checksums.get(name) != checksums[name]},
            checksums=checksums,
            state=page.state,
            refused=refused,
            job_endpoint=job_endpoint,
        )

    def create_export(self, token: str, action_id: str) -> tuple[str, bytes] | None:
        """Return the name and content of the file that the export action `action_id` asked for.

        On failure, set the session's notice and return None.
        """
        session = self.get_session(token)
        try:
            with session.lock:
                require(action_id in session.exports, "That download has expired. Press its button again.")
                file_name, encode_file = session.exports.pop(action_id)
            return file_name, encode_file()
        except Exception as error:
            with session.lock:
                session.notice = format_error_message(error)
            return None
        finally:
            session.notify_listeners()
            release_openmp_threads()

    def _find_work(self, worker_kind: WorkerKind, session: Session) -> ScoringWork | None:
        return find_view_work(session, self.backend, worker_kind)

    def _list_connected_sessions(self) -> list[Session]:
        deadline = time.monotonic() - CONNECTED_SECONDS
        with self._lock:
            return [session for session in self._sessions.values() if session.seen_at > deadline]

    def _open_session(self, request: PageRequest) -> tuple[str, Session]:
        """Return the request's session and its token, creating both if the server does not hold them."""
        with self._lock:
            token = request.token
            if token not in self._sessions:
                self._evict_sessions()
                require(
                    len(self._sessions) < MAX_SESSIONS,
                    f"The server is full: it serves {MAX_SESSIONS} visitors at a time. Try again in a few minutes.",
                )
                token = secrets.token_urlsafe(16)
                self._sessions[token] = Session(
                    request.tab,
                    lost=request.has_work,
                    lost_reason=self._eviction_reasons.get(request.token, "restart"),
                    has_work=request.has_work,
                )
            session = self._sessions[token]
            session.seen_at = time.monotonic()
            return token, session

    def _try_action(self, session: Session, action: Action) -> bool:
        """Return whether `action` was applied. If not, the session's notice holds the reason."""
        if action.id in session.action_ids:
            return True
        if session.lost and action.do != "seen":
            return False
        try:
            if action.file:
                self._require_free_memory()
            context = ActionContext(session, action, Upload.from_action(action), self.backend, self.jobs)
            with session.lock:
                self._apply_action(context, session, action)
                self._trim_history(session)
        except Exception as error:
            with session.lock:
                session.notice = format_error_message(error)
            return False
        return True

    def _apply_action(self, context: ActionContext, session: Session, action: Action) -> None:
        if action.id in session.action_ids:  # resent while the first request was decoding its upload
            return
        session.notice = ""
        if action.do == "export":
            session.exports[action.id] = prepare_export(context)
            session.exports = dict(list(session.exports.items())[-_MAX_PENDING_EXPORTS:])
        else:
            handler = ACTIONS.get(action.do) or NAVIGATION.get(action.do)
            if handler is None:
                raise FoolscopeError(f"Unknown action: do={action.do[:40]!r}.")
            handler(context)
            session.has_work |= action.do in ACTIONS
        if action.id:
            session.action_ids.append(action.id)

    def _trim_history(self, session: Session) -> None:
        """Drop the visitor's oldest runs until the session is within `MAX_SESSION_BYTES`."""
        while session.measure_tensors() > MAX_SESSION_BYTES:
            history = max((tab.history for tab in session.attack_tabs), key=len, default=[])
            if len(history) <= 1:
                return
            history.pop()
            session.notice = (
                f"Your oldest run was removed: the server keeps {MAX_SESSION_BYTES / 1e6:.0f} MB of photos "
                "for each visitor. Export a run as a ZIP to keep it."
            )

    def _require_free_memory(self) -> None:
        with self._lock:
            self._evict_sessions()
            require(
                self._count_total_bytes() < MAX_TOTAL_BYTES,
                f"The server's {MAX_TOTAL_BYTES / 1e9:g} GB for visitors' photos is in use, so it accepts no upload "
                "for now. The samples still work. Try again in a few minutes.",
            )

    def _count_total_bytes(self) -> int:
        sizes: dict[int, int] = {}
        for session in self._sessions.values():
            sizes |= session.tensor_sizes  # stored examples and samples are shared, and count once
        return sum(sizes.values())

    def _evict_sessions(self) -> None:
        """Remove expired sessions, then absent visitors' until the limits hold: those without work first."""
        now = time.monotonic()
        total_bytes = self._count_total_bytes()
        for token, session in sorted(self._sessions.items(), key=lambda item: (item[1].has_work, item[1].seen_at)):
            absence = now - session.seen_at
            if session.task or absence < (EVICTION_GRACE_SECONDS if session.has_work else CONNECTED_SECONDS):
                continue
            expired = absence > IDLE_TIMEOUT_SECONDS
            if expired or len(self._sessions) >= MAX_SESSIONS or (session.has_work and total_bytes >= MAX_TOTAL_BYTES):
                del self._sessions[token]
                self._eviction_reasons[token] = "idle" if expired else "memory"
                total_bytes = self._count_total_bytes()
        while len(self._eviction_reasons) > _MAX_EVICTION_RECORDS:
            self._eviction_reasons.popitem(last=False)
