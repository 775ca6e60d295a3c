"""The records of a worker's work: a job that it has locked, and an attempt that it is running.

`pipeline.py` has the steps that an attempt goes through.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

from asyncqueue.api.context import Completion, Interruption, JobContext, Writer
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.state import AppState
from asyncqueue.errors import StoreError
from asyncqueue.logs import log
from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import ClaimedJob, Outcome
from asyncqueue.stores.contract.store import Store
from asyncqueue.values.meta import Meta
from asyncqueue.worker.completion import JobCompletion, StepCompletion
from asyncqueue.worker.crashes import CrashRecord
from asyncqueue.worker.settings import Settings
from asyncqueue.worker.slots import QueueSlots

_CLEANUP_TIME = 5.0
"""Seconds that a cancelled handler gets to unwind before its slot goes to another job."""
_CLEANUP_TIME_AT_SHUTDOWN = 2.0


@dataclass(frozen=True, kw_only=True, slots=True)
class QueueContext:
    """What all the attempts on one queue share."""

    app: AppState
    store: Store
    settings: Settings
    queue: str
    state: Any
    loop: asyncio.AbstractEventLoop
    slots: QueueSlots
    lending: Callable[[Attempt, str, str], AbstractContextManager[None]]
    abandon: Callable[[Attempt], None]
    """Ends an attempt whose handler has ignored its cancellation."""


@dataclass(slots=True, eq=False)
class LockedJob:
    """A job whose lock this worker holds, from the claim until the store has the outcome."""

    context: QueueContext
    claimed: ClaimedJob
    token: str
    claimed_at: int
    """On the store's clock."""
    task: TaskDefinition | None
    meta: Meta
    attempt: Attempt | None = None
    """The attempt that is running it now."""
    crashes: CrashRecord | None = None
    """Set once `Suspects` has looked into its crashes."""
    refused: bool = False
    """It got its outcome without being given to the handler."""
    lost: bool = False
    """The lock was revoked or taken over. The outcome then only ends what is left of the lock."""
    has_old_streams: bool = False
    """An earlier attempt may have written to its streams, and that hasn't been withdrawn yet."""
    outcome: Outcome | None = None
    cause: BaseException | None = None
    """The error behind the outcome, until that has been logged."""
    took: float | None = None
    """The seconds that its attempt ran. None if it had none."""

    @property
    def last_attempt(self) -> bool:
        return self.task is not None and self.claimed.attempt >= self.task.retry.attempts

    def log_fields(self) -> dict[str, Any]:
        job, context = self.claimed, self.context
        fields = {
            "job_id": job.id,
            "task": job.task,
            "queue": context.queue,
            "attempt": job.attempt,
        }
        if context.settings.log_headers:
            fields.update(context.settings.logged_headers(self.meta))
        return fields

    def lose_lock(self) -> None:
        """Stop the handler, unless it has other items of a batch to finish."""
        if self.lost or self.took is not None:  # an ended attempt may have just been settled
            return
        self.lost = True
        self.log_lost_lock()
        if self.attempt and all(job.lost for job in self.attempt.items):
            self.attempt.interrupt("lost")

    def log_lost_lock(self) -> None:
        reason = "the job was cancelled, deleted or taken over; this attempt's outcome won't count"
        log.warning("lock lost", reason=reason, **self.log_fields())


@dataclass(slots=True)
class StepCall:
    """What an attempt at a workflow's step has, and a job's attempt doesn't."""

    workflow: Attempt
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    key: str | None
    entry: Callable[[bytes], Append] | None
    """Makes the journal entry by which `complete(tx=)` records the step's result."""
    on_end: Callable[[], None]


class Attempt:
    """One call of a handler: for a job, for the jobs of a batch, or for a step of a workflow.

    It is the `RunningJob` behind `current_job()`, which shows the first of its jobs.
    """

    __slots__ = (
        "__weakref__",
        "began",
        "cleanups",
        "completing",
        "context",
        "interruption",
        "jobs",
        "leftovers",
        "meta",
        "queued",
        "runner",
        "step",
        "task",
        "timer",
        "writers",
    )

    def __init__(self, jobs: list[LockedJob], step: StepCall | None = None) -> None:
        first = jobs[0]
        self.jobs = jobs
        self.step = step
        self.context = first.context
        self.task = first.task
        self.meta = first.meta
        """For a batch, only what holds for all its items."""
        self.runner: asyncio.Task[None] | None = None
        """The asyncio task that takes it through the pipeline. None once it has ended."""
        self.timer: asyncio.TimerHandle | None = None
        """For its timeout or, once it is interrupted, for the end of its time to unwind."""
        self.began = 0.0
        self.queued = False
        """It waits for its turn, and its handler has not been called."""
        self.interruption: Interruption | None = None
        self.completing = False
        """The handler has called `complete(tx=)`."""
        self.leftovers: tuple[asyncio.Future[Any], ...] = ()
        """The ends of the threads and tasks that were still running when they were cancelled."""
        self.writers: dict[object, Writer] = {}
        self.cleanups: dict[object, Callable[[], None]] = {}

    @property
    def items(self) -> list[LockedJob]:
        """The jobs that the handler is given."""
        return [job for job in self.jobs if not job.refused]

    @property
    def locks(self) -> list[tuple[ClaimedJob, str]]:
        return [(job.claimed, job.token) for job in self.items]

    @property
    def timeout(self) -> float | None:
        return self.meta.get("timeout") or (self.task.timeout if self.task else None)

    @property
    def running_leftovers(self) -> list[asyncio.Future[Any]]:
        return [code for code in self.leftovers if not code.done()]

    def interrupt(self, reason: Interruption) -> None:
        """Cancel the handler, and give it a few seconds to unwind."""
        if self.runner is None:
            return
        first = self.interruption is None
        if first or reason == "lost":
            self.interruption = reason
        if first and self.began:  # one that hasn't begun sees the reason when it does
            self.runner.cancel()
        if reason == "shutdown":
            self.set_timer(_CLEANUP_TIME_AT_SHUTDOWN, self.context.abandon, self)
        elif first:
            self.set_timer(_CLEANUP_TIME, self.context.abandon, self)

    def set_timer(self, delay: float, action: Callable[[Any], None], argument: object) -> None:
        self.cancel_timer()
        self.timer = self.context.loop.call_later(delay, action, argument)

    def cancel_timer(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None

    @contextmanager
    def waiting_for_turn(self) -> Iterator[None]:
        """Wraps a wait that counts against neither the timeout nor the task's run time."""
        timer, since = None if self.interruption else self.timer, monotonic()
        left = timer.when() - self.loop.time() if timer else 0
        if timer:
            self.cancel_timer()
        self.queued = True
        try:
            yield
        finally:
            self.queued = False
            self.began += monotonic() - since
            if timer and not self.interruption:
                self.set_timer(left, self.interrupt, "timeout")

    def outlived_by(self, code: asyncio.Future[Any]) -> None:
        self.leftovers = (*self.running_leftovers, code)

    # The rest is what `RunningJob` asks for.

    @property
    def claimed(self) -> ClaimedJob:
        return self.jobs[0].claimed

    @property
    def token(self) -> str:
        return self.jobs[0].token

    @property
    def app(self) -> AppState:
        return self.context.app

    @property
    def last_attempt(self) -> bool:
        return self.jobs[0].last_attempt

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
    def max_stall(self) -> float:
        return self.context.settings.max_stall

    @property
    def handle(self) -> JobContext:
        return JobContext(self)

    @property
    def completion(self) -> Completion:
        assert self.task is not None
        app, step = self.context.app, self.step
        if step is not None:
            return StepCompletion(app, self.queue, self.task, step.key, step.entry)
        return JobCompletion(app, self.queue, self.task, self.locks, self.note_completion)

    def note_completion(self) -> None:
        self.completing = True

    async def report(self, progress: bytes) -> bool:
        try:
            store = self.context.store
            return await store.progress(self.queue, self.claimed.id, self.token, progress)
        except StoreError:
            return False

    def lending(self, queue: str, id: str) -> AbstractContextManager[None]:
        return self.context.lending(self.step.workflow if self.step else self, queue, id)
