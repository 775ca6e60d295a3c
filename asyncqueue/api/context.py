"""What a handler knows of the job that it is running."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from pydantic_core import to_json

from asyncqueue.errors import ConfigurationError, NoCurrentJob
from asyncqueue.stores.contract.records import ClaimedJob
from asyncqueue.values import checks
from asyncqueue.values.meta import Meta

_MAX_MESSAGE = 1000

CURRENT: ContextVar[JobContext] = ContextVar("asyncqueue_job")


class JobContext:
    """The running job. Get it from `current_job()`; the worker supplies the implementation."""

    __slots__ = ("_claimed", "_loop", "_meta", "queue", "state")

    queue: str
    state: Any
    """Whatever the app's lifespan yielded."""
    _claimed: ClaimedJob
    _meta: Meta
    _loop: asyncio.AbstractEventLoop

    @property
    def id(self) -> str:
        return self._claimed.id

    @property
    def task(self) -> str:
        return self._claimed.task

    @property
    def attempt(self) -> int:
        """This attempt's number, from 1."""
        return self._claimed.attempt

    @property
    def priority(self) -> int:
        return self._claimed.priority

    @property
    def group(self) -> str | None:
        return self._claimed.group or None

    @property
    def enqueued_at(self) -> datetime:
        return checks.to_datetime(self._claimed.enqueued_at)

    @property
    def tick(self) -> datetime | None:
        """The nominal time of the schedule's tick that made this job, if one did."""
        tick = self._meta.get("tick")
        return None if tick is None else checks.to_datetime(tick)

    @property
    def _headers(self) -> Mapping[str, str]:
        return self._meta.get("headers", {})

    async def progress(self, fraction: float, message: str = "") -> bool:
        """Report how far the job has come, from 0 to 1.

        Returns whether it was recorded: not if the store is away, or the job's lock is lost.
        """
        report = _encode_progress(fraction, message)
        if asyncio.get_running_loop() is self._loop:
            return await self._report(report)
        # A plain handler may run a loop of its own, which can't use the worker's connections.
        return await asyncio.to_thread(self._report_from_thread, report)

    def progress_sync(self, fraction: float, message: str = "") -> bool:
        """`progress`, for a plain `def` handler or another thread."""
        try:
            on_loop = asyncio.get_running_loop() is self._loop
        except RuntimeError:
            on_loop = False
        if on_loop:
            raise ConfigurationError("in an async handler, use `await job.progress(...)`")
        return self._report_from_thread(_encode_progress(fraction, message))

    def _report_from_thread(self, progress: bytes) -> bool:
        """A thread may outlive its attempt, its worker and the worker's loop."""
        report = self._report(progress)
        try:
            answer = asyncio.run_coroutine_threadsafe(report, self._loop)
        except RuntimeError:
            report.close()
            return False
        while not self._loop.is_closed() and not answer.done():
            with suppress(TimeoutError, concurrent.futures.CancelledError):
                answer.exception(timeout=1)
        return answer.done() and not answer.cancelled() and answer.result()

    async def _report(self, progress: bytes) -> bool:
        raise NotImplementedError


def _encode_progress(fraction: float, message: str) -> bytes:
    if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
        raise ConfigurationError(f"progress runs from 0 to 1, got {checks.brief(fraction)}")
    text = checks.clean(str(message), _MAX_MESSAGE)
    return to_json({"fraction": float(fraction), "message": text})


Middleware = Callable[[JobContext, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""`async def middleware(job, call_next)`: runs around each handler and returns its result."""


def current_job() -> JobContext:
    """The job that this code is running for."""
    try:
        return CURRENT.get()
    except LookupError:
        raise NoCurrentJob(
            "current_job() works only inside a job that a worker runs; "
            "enqueue the task rather than calling it"
        ) from None
