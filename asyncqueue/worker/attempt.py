"""One attempt, from its claim to its outcome."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, Literal

from structlog.contextvars import bind_contextvars

from asyncqueue.api.app import App, state_of
from asyncqueue.api.context import CURRENT, JobContext
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.errors import InvalidResult, StoreError
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import ClaimedJob, Failure, Outcome
from asyncqueue.stores.contract.store import Store
from asyncqueue.values import meta
from asyncqueue.worker import outcomes

Interruption = Literal["timeout", "shutdown", "lost"]

_CLEANUP_TIME: dict[Interruption, float] = {"timeout": 5.0, "lost": 5.0, "shutdown": 2.0}
"""Seconds that a cancelled handler gets to unwind before the worker goes on without it."""

# structlog's own context variables. Setting them directly takes a fifth of bind_contextvars' time.
_LOG_ID, _LOG_TASK, _LOG_QUEUE, _LOG_ATTEMPT = (
    token.var
    for token in Context().run(bind_contextvars, job_id=0, task=0, queue=0, attempt=0).values()
)

_abandoned: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly


@dataclass(frozen=True, kw_only=True, slots=True)
class AttemptContext:
    """What all the attempts on one queue share."""

    app: App
    store: Store
    queue: str
    state: Any
    log_jobs: bool
    supervisor: asyncio.Task[Any]
    on_end: Callable[[Attempt], None]


class Attempt(JobContext):
    """Runs in a plain asyncio task: a third of the cost of anyio's, and a cancelled handler's
    `finally` can still await."""

    __slots__ = (
        "_began",
        "_context",
        "_interruption",
        "_now",
        "_outcome",
        "_running",
        "_timer",
        "_token",
        "_took",
    )

    def __init__(self, context: AttemptContext, job: ClaimedJob, token: str, now: int) -> None:
        self.queue = context.queue
        self.state = context.state
        self._context = context
        self._claimed = job
        self._meta = meta.load(job.meta)
        self._token = token
        self._now = now
        self._began = self._took = 0.0
        self._outcome: Outcome | None = None
        self._interruption: Interruption | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._loop = context.supervisor.get_loop()
        # Not create_task: an eager task factory would run the handler before its lock is listed.
        self._running: asyncio.Task[None] | None = asyncio.Task(self._run(), loop=self._loop)

    def _interrupt(self, reason: Interruption) -> None:
        if self._running is None:
            return
        first = self._interruption is None
        if first or reason == "lost":
            self._interruption = reason
        if first and self._began:  # one that hasn't begun sees the reason when it does
            self._running.cancel()
        if first or reason == "shutdown":
            self._set_timer(_CLEANUP_TIME[reason], self._abandon)

    async def _run(self) -> None:
        self._began = monotonic()
        job = self._claimed
        CURRENT.set(self)
        _LOG_ID.set(job.id)
        _LOG_TASK.set(job.task)
        _LOG_QUEUE.set(self.queue)
        _LOG_ATTEMPT.set(job.attempt)
        task = state_of(self._context.app).tasks.get(job.task)
        if self._interruption:
            self._end(outcomes.released(job, self._token))
        elif not job.task or not job.payload:
            problem = Failure("CorruptJob", "the job's stored record is missing or unreadable")
            self._end(outcomes.dead(job, self._token, task, problem))
        elif task is None:
            self._end(outcomes.unknown(job, self._token, self._now))
        elif job.attempt > task.retry.attempts:
            self._end(outcomes.exhausted(job, self._token, task))
        else:
            self._end(await self._perform(task))

    async def _perform(self, task: TaskDefinition) -> Outcome:
        """Decode, call and encode. Only a failure of the call is worth another attempt."""
        job, token = self._claimed, self._token
        try:
            args, kwargs = task.codec.decode(job.payload)
        except BaseException as error:
            return outcomes.dead(job, token, task, outcomes.describe(error, trace=False))
        if timeout := self._meta.get("timeout") or task.timeout:
            self._set_timer(timeout, partial(self._interrupt, "timeout"))
        try:
            value = await self._call(task, args, kwargs)
        except BaseException as error:  # even SystemExit is only this job's failure
            return self._after_error(task, error)
        try:
            result = task.codec.encode_result(value)
            if len(result) > (limit := state_of(self._context.app).producer.max_payload):
                raise InvalidResult(
                    f"{task.name}(): the result takes {len(result):,} bytes, over the limit of "
                    f"{limit:,}; return a reference to the data, or raise App(max_payload=...)"
                )
        except BaseException as error:
            return outcomes.dead(job, token, task, outcomes.describe(error, trace=False))
        return outcomes.completed(job, token, task, self._meta, result)

    def _call(
        self, task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        call: Callable[[], Awaitable[Any]] = partial(task.function, *args, **kwargs)
        if not task.is_async:
            call = partial(_in_thread, call)
        for middleware in reversed(state_of(self._context.app).middleware):
            call = partial(middleware, self, call)
        return call()

    def _after_error(self, task: TaskDefinition, error: BaseException) -> Outcome:
        # When a program ends without stopping its worker, asyncio cancels every task at once.
        closing = (
            isinstance(error, asyncio.CancelledError) and self._context.supervisor.cancelling()
        )
        if self._interruption == "timeout":
            timeout = self._meta.get("timeout") or task.timeout
            late = TimeoutError(f"the attempt exceeded its timeout of {timeout:g} s")
            error = late.with_traceback(error.__traceback__)
        elif self._interruption or closing:
            return outcomes.released(self._claimed, self._token)
        return outcomes.raised(self._claimed, self._token, task, error)

    def _abandon(self) -> None:
        if self._running is None:
            return
        log.warning("handler ignored cancellation; going on without it", **self._fields())
        _abandoned.add(self._running)
        self._running.add_done_callback(_abandoned.discard)
        task = state_of(self._context.app).tasks.get(self.task)
        if task is None:
            self._end(outcomes.released(self._claimed, self._token))
        else:
            self._end(self._after_error(task, asyncio.CancelledError()))

    def _end(self, outcome: Outcome) -> None:
        if self._running is None:  # abandoned earlier
            return
        self._running = None
        if self._timer is not None:
            self._timer.cancel()
        self._took = monotonic() - self._began
        outcome.waited = max(0, self._now - self._claimed.ready_at)
        if self._interruption != "lost":
            self._outcome = outcome
            if self._context.log_jobs or outcome.verdict != "complete":
                self._log(outcome)
        self._context.on_end(self)

    def _set_timer(self, delay: float, action: Callable[[], None]) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, action)

    def _fields(self) -> dict[str, Any]:
        return {"job_id": self.id, "task": self.task, "queue": self.queue, "attempt": self.attempt}

    def _log(self, outcome: Outcome) -> None:
        fields = self._fields()
        fields["duration"] = round(self._took, 4)
        if outcome.verdict == "retry":
            fields["delay"] = outcome.delay / 1000
        if error := outcome.error:
            fields["error"] = f"{error.type}: {error.message}"
            if error.traceback:
                fields["exception"] = error.traceback.rstrip()
        elif outcome.verdict == "fail":
            fields["error"] = "no attempts are left, and the last one never finished"
        level, event = _EVENTS[outcomes.name_of(outcome)]
        if error or level != "info" or self._context.log_jobs:
            getattr(log, "warning" if error and level == "info" else level)(event, **fields)

    async def _report(self, progress: bytes) -> bool:
        try:
            return await self._context.store.progress(self.queue, self.id, self._token, progress)
        except StoreError:
            return False


_EVENTS = {
    "completed": ("info", "job completed"),
    "snoozed": ("info", "job snoozed"),
    "released": ("info", "job handed back"),
    "retried": ("warning", "job will retry"),
    "failed": ("error", "job failed"),
}


async def _in_thread(function: Callable[[], Any]) -> Any:
    """Call in a daemon thread of its own: one that overruns holds up neither a pool nor exit."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def deliver(value: Any, error: BaseException | None) -> None:
        if not done.done():
            done.set_result((value, error))

    def work() -> None:
        value, error = None, None
        try:
            value = function()
        except BaseException as caught:
            error = caught
        with suppress(RuntimeError):  # the loop may be closed by now
            loop.call_soon_threadsafe(deliver, value, error)

    threading.Thread(
        target=copy_context().run, args=(work,), name="asyncqueue-job", daemon=True
    ).start()
    value, error = await done
    if error is not None:
        raise error
    # A plain wrapper around an async function looks synchronous, and returns its coroutine.
    return await value if inspect.iscoroutine(value) else value
