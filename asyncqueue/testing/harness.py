"""What a test holds."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import ExitStack
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self

from asyncqueue import App, Call, ConfigurationError, JobInfo, Task
from asyncqueue.api import handlers
from asyncqueue.api.app import state_of
from asyncqueue.api.call import spec_of
from asyncqueue.api.spec import JobSpec
from asyncqueue.durable.control.current import STEP_OVERRIDES
from asyncqueue.testing.clock import Enqueued, VirtualBackend
from asyncqueue.testing.run import Run
from asyncqueue.testing.transactions import Transactions
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.values.data import decode_data
from asyncqueue.worker.settings import weigh

_MOST_LISTED = 10


class Harness:
    """Inside its `with` block, an app keeps its jobs in a fresh memory store with a virtual clock.

    queues        the queues whose jobs are run; by default, all
    start         the time at which the clock starts; by default, now
    overrides     for each dependency, the function to call in its place
    replay        replay each workflow after every entry of its history
    transactions  apply what is written with `tx=` only when that transaction commits
    """

    def __init__(
        self,
        app: App,
        *,
        queues: Iterable[str] | None = None,
        start: datetime | None = None,
        overrides: Mapping[Callable[..., Any], Callable[..., Any]] | None = None,
        replay: bool = False,
        transactions: bool = False,
    ) -> None:
        if not isinstance(app, App):
            raise ConfigurationError(f"a harness needs an App, got {checks.brief(app)}")
        self._app = app
        self._queues = None if queues is None else list(weigh(queues))
        self._start = None if start is None else checks.instant("start", start)
        self._overrides = _checked_overrides({} if overrides is None else overrides)
        self._replay = checks.boolean("replay", replay)
        self._transactions = checks.boolean("transactions", transactions)
        self._entered: VirtualBackend | None = None
        self._restore: Callable[[], None] | None = None
        self._loop: asyncio.Runner | None = None
        self._running = False

    def __enter__(self) -> Self:
        if self._restore is not None:
            raise ConfigurationError("this harness is already in use")
        state, undo = state_of(self._app), ExitStack()
        self._entered = VirtualBackend(state.client.options, self._start)
        if self._transactions:
            self._entered.transactions = Transactions()
        undo.callback(state.client.retarget(self._entered))
        for overrides in (state.overrides, STEP_OVERRIDES):
            undo.callback(overrides.update, overrides.copy())
            undo.callback(overrides.clear)
            overrides.update(self._overrides)
        settings = state.workflows
        undo.callback(setattr, settings, "clock", settings.clock)
        undo.callback(setattr, settings, "replay", settings.replay)
        settings.clock, settings.replay = self._entered, self._replay
        self._restore = undo.close
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            if self._loop is not None:
                self._loop.close()
        finally:
            if self._restore is not None:
                self._restore()
            self._restore = self._loop = None

    @property
    def now(self) -> datetime:
        """The virtual time."""
        return checks.to_datetime(self._clock.now)

    def enqueued(
        self, task: Task[..., Any] | str | None = None, *, queue: str | None = None
    ) -> list[Enqueued]:
        """Every job made so far, in order, whether or not it has run."""
        if not isinstance(task, Task | str | None):
            raise ConfigurationError(f"expected a task or its name, got {checks.brief(task)}")
        name = task.name if isinstance(task, Task) else task
        return [
            job
            for job in self._clock.log
            if name in (None, job.task) and queue in (None, job.queue)
        ]

    def assert_enqueued(self, call: Call[Any], *, times: int | None = None) -> None:
        """Check that `task.call(...)` was enqueued: at least once, or exactly so many `times`.

        Its arguments, queue and priority must match, and any id, key, sequence, group, delay or
        time that it has.
        """
        __tracebackhide__ = True
        spec = state_of(self._app).producer.check(spec_of(call))
        count = sum(_matches(spec, job) for job in self._clock.log)
        if count > 0 if times is None else count == times:
            return
        others = self.enqueued(spec.task) or self.enqueued()
        lines = [
            f"expected {spec.task} {decode_data(spec.payload)} to be enqueued "
            f"{'at least once' if times is None else f'{times} time(s)'}, and it was {count} "
            f"time(s), among {len(self._clock.log)} job(s)",
            *(f"  {_summary(job)}" for job in others[:_MOST_LISTED]),
        ]
        raise AssertionError("\n".join(lines))

    async def drain(self, *, max_attempts: int | None = None) -> list[JobInfo]:
        """Run jobs until none is left, skipping every wait. Schedules don't tick meanwhile.

        Returns the jobs that ran, as they are now; a failed one raises nothing. Work that never
        ends is an `AssertionError` after `max_attempts`: by default 1,000, and ten for each job.
        """
        return await self._run(None, max_attempts)

    async def advance(
        self, duration: Duration, *, max_attempts: int | None = None
    ) -> list[JobInfo]:
        """Let time pass, running each job and each schedule's tick at the moment it falls due.

        Returns what `drain` does. Here `max_attempts` bounds the attempts at any one moment.
        """
        span = checks.millis(checks.seconds("the duration", duration))
        return await self._run(self._clock.now + span, max_attempts)

    def drain_sync(self, *, max_attempts: int | None = None) -> list[JobInfo]:
        """`drain`, for a synchronous test."""
        return self._block(partial(self.drain, max_attempts=max_attempts))

    def advance_sync(self, duration: Duration, *, max_attempts: int | None = None) -> list[JobInfo]:
        """`advance`, for a synchronous test."""
        return self._block(partial(self.advance, duration, max_attempts=max_attempts))

    def commit(self, tx: object) -> None:
        """With `transactions=True`, say that a driver's own connection has committed.

        SQLAlchemy and Django say so themselves.
        """
        self._open_transactions.commit(tx)

    def rollback(self, tx: object) -> None:
        """Like `commit`, but what was written with this `tx` is dropped."""
        self._open_transactions.rollback(tx)

    @property
    def _open_transactions(self) -> Transactions:
        if self._clock.transactions is None:
            raise ConfigurationError("commit() and rollback() need Harness(app, transactions=True)")
        return self._clock.transactions

    @property
    def _clock(self) -> VirtualBackend:
        if self._entered is None:
            raise ConfigurationError("enter the harness first: `with Harness(app) as harness:`")
        return self._entered

    async def _run(self, until: int | None, max_attempts: int | None) -> list[JobInfo]:
        if max_attempts is not None:
            checks.integer("max_attempts", max_attempts, 1)
        clock = self._clock
        # Otherwise this would run the jobs in the app's real store.
        if state_of(self._app).client.target is not clock:
            raise ConfigurationError("the app has left this harness; run jobs inside its `with`")
        if self._running:
            raise ConfigurationError("this harness is already running jobs")
        self._running = True
        try:
            run = Run(self._app, clock, self._queues, until=until, max_attempts=max_attempts)
            return await run.perform()
        finally:
            self._running = False

    def _block(self, work: Callable[[], Coroutine[Any, Any, list[JobInfo]]]) -> list[JobInfo]:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            raise ConfigurationError("in an async test, await drain() or advance() instead")
        if handlers.in_django_transaction():  # only this thread's connection sees its rows
            from asgiref.sync import async_to_sync

            return async_to_sync(work)()
        # One loop for the whole test, since handlers may keep connections that belong to it.
        self._loop = self._loop or asyncio.Runner(loop_factory=asyncio.new_event_loop)
        return self._loop.run(work())


def _checked_overrides(overrides: object) -> dict[Callable[..., Any], Callable[..., Any]]:
    if isinstance(overrides, Mapping) and all(map(callable, [*overrides, *overrides.values()])):
        return dict(overrides)
    raise ConfigurationError(
        "overrides= maps each dependency to a function, as in {get_session: lambda: session}, "
        f"got {checks.brief(overrides)}"
    )


def _matches(spec: JobSpec, job: Enqueued) -> bool:
    options = spec.options
    due = job.run_at
    if options.at is not None:
        due = max(checks.to_datetime(options.at), job.enqueued_at)
    elif options.delay:
        due = job.enqueued_at + timedelta(milliseconds=options.delay)
    return (
        (job.task, job.queue, job.priority) == (spec.task, options.queue, options.priority)
        and job.arguments == decode_data(spec.payload)
        and options.id in (None, job.id)
        and options.key in (None, job.key)
        and options.sequence in ("", job.sequence)
        and options.group in ("", job.group)
        and job.run_at == due
    )


def _summary(job: Enqueued) -> str:
    facts = {
        "queue": job.queue,
        "id": job.id,
        "key": job.key,
        "sequence": job.sequence,
        "priority": job.priority,
        "group": job.group,
        "delay": (job.run_at - job.enqueued_at).total_seconds(),
    }
    options = ", ".join(f"{name}={value!r}" for name, value in facts.items() if value)
    return f"{job.task} {checks.brief(job.arguments, 300)} with {options}"
