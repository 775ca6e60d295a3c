"""One attempt, from its claim to its outcome."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from asyncqueue.api.context import CURRENT, Interruption, JobContext
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.handlers import prepare_middleware
from asyncqueue.api.state import AppState
from asyncqueue.client import Client
from asyncqueue.errors import StoreError
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import ClaimedJob, Outcome, Suspension
from asyncqueue.stores.contract.store import Store
from asyncqueue.values import meta
from asyncqueue.worker import crashes, job_logs, outcomes
from asyncqueue.worker.crashes import CrashRecord
from asyncqueue.worker.executors import Executors
from asyncqueue.worker.loans import Loans
from asyncqueue.worker.settings import Settings
from asyncqueue.worker.slots import QueueSlots
from asyncqueue.worker.suspects import Suspects
from asyncqueue.worker.workflows import run_workflow

_CLEANUP_TIME = 5.0
"""Seconds that a cancelled handler gets to unwind before the worker goes on without it."""
_CLEANUP_TIME_AT_SHUTDOWN = 2.0
_NAME = "asyncqueue-job"
"""One name for every attempt's task, which spares asyncio making one up."""
_NO_META: meta.Meta = {}

_abandoned: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly


@dataclass(frozen=True, kw_only=True, slots=True)
class AttemptContext:
    """What all the attempts on one queue share."""

    app: AppState
    client: Client
    store: Store
    settings: Settings
    queue: str
    state: Any
    loop: asyncio.AbstractEventLoop
    executors: Executors
    slots: QueueSlots
    loans: Loans
    log_contexts: job_logs.LogContexts
    supervisor: asyncio.Task[Any]
    on_end: Callable[[Attempt], None]


class Attempt:
    """Runs in a plain asyncio task: a third of the cost of anyio's, and a cancelled handler's
    `finally` can still await."""

    __slots__ = (
        "__weakref__",
        "_handle",
        "_suspension",
        "_timer",
        "began",
        "claimed",
        "context",
        "crash_record",
        "ended",
        "has_slot",
        "interruption",
        "meta",
        "now",
        "on_interrupt",
        "outcome",
        "ruling",
        "runner",
        "task",
        "thread_end",
        "timeout",
        "token",
        "took",
        "waits_for_child",
    )

    def __init__(
        self,
        context: AttemptContext,
        claimed: ClaimedJob,
        token: str,
        now: int,
        task: TaskDefinition | None,
    ) -> None:
        self.context = context
        self.claimed = claimed
        self.token = token
        self.now = now
        """The store's time at the claim."""
        self.task = task
        self.meta = meta.load(claimed.meta) if claimed.meta else _NO_META
        self.runner: asyncio.Task[None] | None = None
        """The asyncio task that runs the handler, until the attempt ends."""
        self.began = self.took = 0.0
        self.timeout: float | None = None
        self.has_slot = True
        self.waits_for_child = self.ended = False
        self.outcome: Outcome | None = None
        """From the end until the store has it. An attempt that lost its lock has none."""
        self.interruption: Interruption | None = None
        self.on_interrupt: Callable[[], None] | None = None
        """Called once `interruption` is set, before the handler is cancelled."""
        self.thread_end: asyncio.Future[Any] | None = None
        """Done when a thread that outlived the attempt has ended."""
        self.crash_record: CrashRecord | None = None
        self.ruling: Outcome | None = None
        """The outcome of a job that must not run because of its crashes."""
        self._suspension: Suspension | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._handle: JobContext | None = None

    def start(self) -> None:
        variables = self.context.log_contexts[self.claimed.task if self.task else ""].copy()
        # Not create_task: an eager task factory would run the handler before its lock is listed.
        self.runner = asyncio.Task(
            self._run(), loop=self.context.loop, name=_NAME, context=variables
        )

    # The steps of an attempt, in order.

    async def _run(self) -> None:
        self.began = monotonic()
        if self.claimed.attempt > 1 or self.claimed.note:
            await self.review([self])
        CURRENT.set(self)
        job_logs.bind(self)
        if refusal := self.refusal():
            self.end(refusal)
            return
        task = self.task
        assert task is not None
        try:
            args, kwargs = task.codec.decode(self.claimed.payload)
        except BaseException as error:
            self.reject(error)
            return
        try:
            value = await self.call(task, args, kwargs)
        except BaseException as error:  # even SystemExit is only this job's failure
            self.fail(task, error)
            return
        self.complete(task, value)

    async def review(self, attempts: Sequence[Attempt]) -> None:
        """Look into the crashes of jobs that may have been in one."""
        suspects = [a for a in attempts if a.task and crashes.needs_review(a.claimed)]
        if suspects and not self.interruption:
            try:
                await Suspects.here().review(suspects)
            except asyncio.CancelledError:
                self.interruption = self.interruption or "shutdown"

    def refusal(self) -> Outcome | None:
        """The outcome of a job whose handler must not be called."""
        job, task = self.claimed, self.task
        if self.ruling:
            return self.ruling
        if self.interruption:
            return outcomes.released(job, self.token)
        if not job.task or not job.payload:
            return outcomes.dead(job, self.token, task, outcomes.CORRUPT)
        if task is None:
            return outcomes.unknown(job, self.token, self.now)
        if job.attempt > task.retry.attempts:
            return outcomes.exhausted(job, self.token, task)
        return None

    def call(
        self, task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        """Start the timeout, and call the handler inside the middleware."""
        if timeout := self.meta.get("timeout") or task.timeout:
            self.timeout = timeout
            self._set_timer(timeout, self._time_out)
        context = self.context
        run = run_workflow if task.workflow else context.executors.of(task).run
        if not context.app.middleware:
            return run(self, task, args, kwargs)
        call: Callable[[], Awaitable[Any]] = partial(run, self, task, args, kwargs)
        for middleware in reversed(context.app.middleware):
            call = partial(prepare_middleware(middleware), self.handle, call)
        return call()

    def complete(self, task: TaskDefinition, value: Any) -> None:
        """The handler returned `value`."""
        if self._suspension:
            self.end(outcomes.suspended(self.claimed, self.token, self._suspension))
            return
        try:
            result = task.codec.encode_result(value)
            if len(result) > (limit := self.context.app.producer.max_payload):
                raise outcomes.too_large(task, result, limit)
        except BaseException as error:
            self.reject(error)
            return
        self.end(outcomes.completed(self.claimed, self.token, task, self.meta, result))

    def reject(self, error: BaseException) -> None:
        """The arguments or the result don't fit the task, which no other attempt would change."""
        failure = outcomes.describe(error, trace=False)
        self.end(outcomes.dead(self.claimed, self.token, self.task, failure), error)

    def fail(self, task: TaskDefinition, error: BaseException, *, shared: bool = False) -> None:
        """The handler raised `error`, perhaps only because it was interrupted.

        A `shared` error came from a call for several jobs, and may be another one's fault.
        """
        job, token = self.claimed, self.token
        if self._suspension:
            self.end(outcomes.suspended(job, token, self._suspension))
            return
        if self.interruption == "timeout":
            late = TimeoutError(f"the attempt exceeded its timeout of {self.timeout:g} s")
            error = late.with_traceback(error.__traceback__)
        elif self.interruption or self._is_program_ending(error):
            self.end(outcomes.released(job, token))
            return
        self.end(outcomes.raised(job, token, task, error, shared=shared), error)

    def end(self, outcome: Outcome, cause: BaseException | None = None) -> None:
        """Log the outcome, and pass it on to be settled."""
        if self.ended:  # abandoned earlier
            return
        self.stop()
        if (waited := self.now - self.claimed.ready_at) > 0:
            outcome.waited = waited
        if self.interruption != "lost":
            self.outcome = outcome
            if outcome.verdict != "complete":
                self._leave_note(outcome)
                job_logs.ended(self, outcome, cause)
            elif self.context.settings.log_jobs:
                job_logs.ended(self, outcome, cause)
        self.context.on_end(self)

    def stop(self) -> None:
        self.ended = True
        self.took = monotonic() - self.began
        # Each of these refers back to the attempt, whose payload must not wait for a collection.
        self.runner = self._handle = self.on_interrupt = None
        if self._timer is not None:
            self._cancel_timer()

    def hand_back(self) -> None:
        """End an attempt that was never started, and that has no slot."""
        self.ended, self.has_slot = True, False
        self.outcome = outcomes.released(self.claimed, self.token)
        self.context.on_end(self)

    def _leave_note(self, outcome: Outcome) -> None:
        """Tell the job's next claimant that this attempt did not end in a crash."""
        unreviewed = self.crash_record is None and crashes.needs_review(self.claimed)
        if outcome.verdict != "fail" and self.task and not unreviewed:
            record = self.crash_record or CrashRecord(0)
            outcome.note = record.at_rest(self.claimed.attempt - outcome.refund).note

    # Stopping an attempt from outside.

    def interrupt(self, reason: Interruption) -> None:
        if self.runner is None:
            return
        first = self.interruption is None
        if first or reason == "lost":
            self.interruption = reason
        if first and self.on_interrupt is not None:
            self.on_interrupt()
        if first and self.began:  # one that hasn't begun sees the reason when it does
            self.runner.cancel()
        if reason == "shutdown":
            self._set_timer(_CLEANUP_TIME_AT_SHUTDOWN, self._abandon)
        elif first:
            self._set_timer(_CLEANUP_TIME, self._abandon)

    def lose_lock(self) -> None:
        # An attempt that has ended may have just been settled; its exchange will tell.
        if not self.ended and self.interruption != "lost":
            job_logs.lost(self)
            self.interrupt("lost")

    def suspend(self, suspension: Suspension) -> None:
        """Cancel the handler, and suspend the job whatever it then raises or returns."""
        if self.interruption is None:
            self._suspension = suspension
            self.interrupt("suspend")

    def _time_out(self) -> None:
        self.interrupt("timeout")

    def _abandon(self) -> None:
        if self.runner is None:
            return
        log.warning("handler ignored cancellation; going on without it", **self.log_fields())
        _abandoned.add(self.runner)
        self.runner.add_done_callback(_abandoned.discard)
        if self.task is None:
            self.end(outcomes.released(self.claimed, self.token))
        else:
            self.fail(self.task, asyncio.CancelledError())

    def _is_program_ending(self, error: BaseException) -> bool:
        """When a program ends without stopping its worker, asyncio cancels every task at once."""
        return (
            isinstance(error, asyncio.CancelledError) and self.context.supervisor.cancelling() > 0
        )

    def _set_timer(self, delay: float, action: Callable[[], None]) -> None:
        self._cancel_timer()
        self._timer = self.context.loop.call_later(delay, action)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    # What handlers, executors and workflows may ask of their attempt.

    @property
    def queue(self) -> str:
        return self.context.queue

    @property
    def state(self) -> Any:
        return self.context.state

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self.context.loop

    @property
    def last_attempt(self) -> bool:
        return self.task is not None and self.claimed.attempt >= self.task.retry.attempts

    @property
    def is_over(self) -> bool:
        """Whether a crash can no longer cost the job this attempt."""
        return self.ended and self.outcome is None

    @property
    def payloads(self) -> list[bytes]:
        return [self.claimed.payload]

    @property
    def handle(self) -> JobContext:
        handle = self._handle or JobContext(self)
        if self.runner is not None:
            self._handle = handle
        return handle

    def log_fields(self) -> dict[str, Any]:
        return job_logs.fields(self)

    async def report(self, progress: bytes) -> bool:
        try:
            store = self.context.store
            return await store.progress(self.queue, self.claimed.id, self.token, progress)
        except StoreError:
            return False

    def lending(self, queue: str, id: str) -> AbstractContextManager[None]:
        return self.context.loans.lending(self, queue, id)

    @contextmanager
    def queued(self) -> Iterator[None]:
        """Wraps a wait for a child process. The timeout stands still meanwhile, and other queues
        may use the slot."""
        timer = None if self.interruption else self._timer
        left = timer.when() - self.loop.time() if timer else 0
        if timer:
            self._cancel_timer()
        self.waits_for_child = True
        self.context.slots.count_queued(1)
        try:
            yield
        finally:
            self.waits_for_child = False
            self.context.slots.count_queued(-1)
            if timer and not self.interruption:
                self._set_timer(left, self._time_out)

    def outlived_by(self, thread_end: asyncio.Future[Any]) -> None:
        """The handler's thread runs on, and the job must not be retried beside it."""
        self.thread_end = thread_end

    def progressed(self) -> None:
        """A workflow has recorded something new, so its earlier crashes no longer count."""
        if (record := self.crash_record) and record.crashes and not self.ended:
            Suspects.here().forgive(self, record)
