"""Background threads for model work.

Gradio cancels a queued call when its connection closes. Work therefore runs here, detached from any request, so that
it survives a reload or a network failure. Tests call `run_step` instead of starting the threads.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Protocol

from foolscope.errors import GPUQuotaExceededError, format_user_error, require
from foolscope.ui.session import Session, Task
from foolscope.utils.cancellation import ComputationCancelled, cancel_when
from foolscope.utils.devices import release_free_memory, release_openmp_threads

MAX_JOBS = 32
# Applies only while another job is queued. A default attack on two busy cores can take over two minutes.
TIME_LIMIT_SECONDS = 300
ABSENCE_TIMEOUT_SECONDS = 300
_CACHE_HIT_SECONDS = 0.05  # a model that takes longer to load is read from disk or downloaded
_LOCK_TIMEOUT_SECONDS = 0.02
_WORKER_NICENESS = 5
_logger = logging.getLogger(__name__)


def format_error_message(error: Exception) -> str:
    """Return a one-line message for a visitor. Unexpected errors are logged, and their details withheld."""
    message = format_user_error(error)
    if message is None:
        _logger.error("Unexpected error", exc_info=error)
    return message or "Something went wrong. The server's log has the details."


def _lower_thread_priority() -> None:
    """Let requests and the visitor's browser run first. Only Linux keeps a niceness for each thread."""
    if sys.platform == "linux":
        os.nice(_WORKER_NICENESS)


class Worker:
    """A thread that calls `run_step` until no work is left, then sleeps until `notify`."""

    def __init__(self) -> None:
        self._notified = threading.Event()
        self._closed = False
        self._threaded = False

    def run_step(self) -> bool:
        """Do one unit of work. Return False if there was none."""
        raise NotImplementedError

    def notify(self) -> None:
        """Signal that there may be new work."""
        self._notified.set()

    def start(self) -> None:
        """Start the thread."""
        self._threaded = True
        threading.Thread(target=self._run_loop, name=type(self).__name__, daemon=True).start()

    def close(self) -> None:
        """End the thread after its current step."""
        self._closed = True
        self.notify()

    def _run_loop(self) -> None:
        _lower_thread_priority()
        while self._notified.wait() and not self._closed:
            self._notified.clear()
            try:
                while not self._closed and self.run_step():
                    pass
            except Exception:  # the thread serves every visitor, so it must outlive a bug
                _logger.exception("%s failed", type(self).__name__)
            release_openmp_threads()


class JobWorker(Worker):
    """Runs attacks, evaluations and audits one at a time, in the order in which their models became available.

    Args:
        on_finish: Called after each job ends.
    """

    def __init__(self, on_finish: Callable[[], None]) -> None:
        super().__init__()
        self._on_finish = on_finish
        self._tasks: dict[Session, Task] = {}
        self._lock = threading.Lock()  # acquired after a session's lock, never before

    def submit(self, session: Session, task: Task) -> None:
        """Admit `task` as the session's job, or refuse it if `MAX_JOBS` are unfinished. `enqueue` starts it."""
        with self._lock:
            require(
                len(self._tasks) < MAX_JOBS,
                f"The server's queue is full: it holds {MAX_JOBS} jobs. Try again in a few minutes.",
            )
            self._tasks[session] = task
            session.task = task

    def enqueue(self, session: Session) -> None:
        """Load the models of the session's submitted task, then queue it under the caller's context variables.

        Models load on the calling thread, so a download delays no other job. Repeated calls have no effect.
        """
        with session.lock:
            task = session.task
            if not task or task.status != "created":
                return
            task.status = "loading"
            task.context = copy_context()
        try:
            task.job.load_models()
        except Exception as error:
            self._finish_task(session, task, error)
            return
        with session.lock, self._lock:
            if task.status == "loading":
                task.status = "queued"
                self._tasks[session] = self._tasks.pop(session)
        session.notify_listeners()
        self.notify()

    def count_jobs_ahead(self, session: Session) -> int:
        """Return how many jobs will run before the session's own; 0 if it has none in the queue."""
        sessions = list(self._get_queue())
        return sessions.index(session) if session in sessions else 0

    def stop(self, session: Session, reason: str = "Stopped") -> None:
        """End the session's task: a running one at its next layer or step, any other immediately."""
        with session.lock:
            if task := session.task:
                task.stop_reason = reason
                if task.status != "running":
                    self._finish_task(session, task)

    def run_step(self) -> bool:
        self._stop_abandoned_tasks()
        queue = self._get_queue()
        if not queue:
            return False
        session, task = next(iter(queue.items()))
        with session.lock:
            if task.status == "finished":
                return True
            if task.status == "queued":
                task.status = "running"
                task.started_at = time.monotonic()
            if len(queue) > 1 and time.monotonic() - task.started_at > TIME_LIMIT_SECONDS:
                task.stop_reason = f"Stopped at the limit of {TIME_LIMIT_SECONDS} s, since others are waiting"
        self._advance_task(session, task)
        return True

    def _advance_task(self, session: Session, task: Task) -> None:
        try:
            with cancel_when(lambda: task.stop_reason):
                progress = None if task.stop_reason else task.context.run(next, task.job.steps, None)
        except ComputationCancelled:
            progress = None
        except Exception as error:
            self._finish_task(session, task, error)
            return
        if progress is None:
            self._finish_task(session, task)
            return
        task.progress = progress
        session.notify_listeners()

    def _get_queue(self) -> dict[Session, Task]:
        with self._lock:
            return {session: task for session, task in self._tasks.items() if task.status in ("queued", "running")}

    def _stop_abandoned_tasks(self) -> None:
        with self._lock:
            sessions = list(self._tasks)
        for session in sessions:
            if time.monotonic() - session.seen_at > ABSENCE_TIMEOUT_SECONDS:
                self.stop(session, f"Stopped, since the page was unreachable for {ABSENCE_TIMEOUT_SECONDS // 60} min")

    def _finish_task(self, session: Session, task: Task, error: Exception | None = None) -> None:
        task.job.steps.close()
        with session.lock:
            if task.status == "finished":
                return
            with self._lock:
                task.status = "finished"
                del self._tasks[session]
            session.task = None
            task.error = format_error_message(error) if error else ""
            session.quota_exceeded = isinstance(error, GPUQuotaExceededError)
            task.finish(task)
        for affected_session in (session, *self._get_queue()):  # every queued job moves up one position
            affected_session.notify_listeners()
        self._on_finish()
        release_free_memory()


class ScoringWork(Protocol):
    """One model call whose result a page is waiting to show."""

    def load_models(self) -> None:
        """Load what `execute` needs. May download, and may raise."""

    def execute(self, format_error: Callable[[Exception], str]) -> None:
        """Compute the result, and store it or the formatted error in the session."""


class ScoringWorker(Worker):
    """Runs one class of scoring work for the connected visitors, round-robin.

    Args:
        list_sessions: Returns the sessions to serve.
        find_work: Returns a session's next work, if any. Called under the session's lock.
        on_result: Called after each result is stored, since it may unblock another worker.
    """

    def __init__(
        self,
        list_sessions: Callable[[], Iterable[Session]],
        find_work: Callable[[Session], ScoringWork | None],
        on_result: Callable[[], None],
    ) -> None:
        super().__init__()
        self._list_sessions = list_sessions
        self._find_work = find_work
        self._on_result = on_result
        self._loading_sessions: set[Session] = set()

    def run_step(self) -> bool:
        found_work = False
        for session in self._list_sessions():
            if session in self._loading_sessions:
                continue
            if not session.lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
                found_work = True  # it may have some: retry after the other sessions
                continue
            try:
                work = self._find_work(session)
            finally:
                session.lock.release()
            if work:
                found_work = True
                if self._wait_for_models(session, work):
                    self._execute_work(session, work)
        return found_work

    def _wait_for_models(self, session: Session, work: ScoringWork) -> bool:
        """Return whether the models are loaded. A slow load continues on its own thread, and the session is skipped."""
        loaded: Future[None] = Future()

        def load_models() -> None:
            try:
                work.load_models()
                loaded.set_result(None)
            except Exception:
                self._execute_work(session, work)  # fails likewise, and stores the error
            finally:
                self._loading_sessions.discard(session)
                self.notify()

        self._loading_sessions.add(session)
        loader = threading.Thread(target=load_models, daemon=True)
        loader.start()
        loader.join(_CACHE_HIT_SECONDS if self._threaded else None)
        return loaded.done()

    def _execute_work(self, session: Session, work: ScoringWork) -> None:
        work.execute(format_error_message)
        session.notify_listeners()
        self._on_result()
