"""One drain or advance: let a real worker finish what is due, jump to what is next, repeat."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from asyncqueue import App, JobContext, JobInfo, Worker
from asyncqueue.api.app import state_of
from asyncqueue.api.context import running_job
from asyncqueue.api.plan import Plan
from asyncqueue.api.reading import describe
from asyncqueue.api.schedules import Schedules
from asyncqueue.client.limiting import count_waiters
from asyncqueue.durable.control import outbox
from asyncqueue.stores.contract.records import Exchange, StoredJob
from asyncqueue.stores.contract.store import FAR_FUTURE, Store
from asyncqueue.testing.clock import VirtualBackend
from asyncqueue.values import checks
from asyncqueue.values.cron import tick_after
from asyncqueue.worker.run import WorkerRun
from asyncqueue.worker.worker import run_of

_LEASE = checks.MAX_SECONDS
"""Neither a jump of the clock nor a pause in a debugger may cost a handler its lock."""
_STALL = 0.25
"""Real seconds after which a handler that waits for another job is taken to be waiting for time."""
_BLOCKED = 0.02
"""The same, for handlers that all wait for a limiter while nobody uses the store."""
_POLL = 0.005
_SPARE_ATTEMPTS = 1000
_ATTEMPTS_PER_JOB = 10
_REPLAYS = 3
"""How many times as many attempts are allowed when each step of a workflow takes one."""


@dataclass(frozen=True, slots=True)
class _Outlook:
    wait: int | None
    """Milliseconds until something can happen."""
    unfinished: bool
    """Some job is waiting for time to pass."""
    active: bool


class Run:
    """With `until` it ends at that time; without, when no job is left and no schedule ticks."""

    def __init__(
        self,
        app: App,
        clock: VirtualBackend,
        queues: Sequence[str] | None,
        *,
        until: int | None,
        max_attempts: int | None,
    ) -> None:
        self._app = app
        self._state = state_of(app)
        self._clock = clock
        self._only = queues
        self._until = until
        self._max_attempts = max_attempts
        self._budget = 0
        self._attempts = 0
        self._tasks: Counter[str] = Counter()
        self._ran: dict[tuple[str, str], None] = {}
        self._probes = 0
        self._worker: Worker | None = None

    async def perform(self) -> list[JobInfo]:
        self._clock.hold_schedules = self._until is None
        self._state.observers.append(self._observe)
        try:
            async with self._state.client.session() as session:
                try:
                    await self._set_budget()
                    while not await self._work(session.store, await self._queues()):
                        pass
                finally:
                    if self._until is None:
                        await self._skip_ticks()
                return await self._report(session.store)
        finally:
            self._state.observers.remove(self._observe)
            self._clock.hold_schedules = False

    async def _work(self, store: Store, queues: list[str]) -> bool:
        """False if a job turned up in a queue that this worker doesn't serve."""
        worker = Worker(self._app, queues=queues, lease=_LEASE, grace=0, log_jobs=False)
        self._worker = worker
        async with worker:
            run = run_of(worker)
            while True:
                before = self._attempts
                if not await self._rest(run, store, queues):
                    return True
                if await self._queues() != queues:
                    return False
                outlook = await self._look_ahead(run, store, queues)
                if outlook.active:  # in a worker of the test's own, whose locks must not expire
                    await asyncio.sleep(_POLL)
                elif outlook.wait != 0 and self._attempts == before and not self._jump(outlook):
                    return True

    def _jump(self, outlook: _Outlook) -> bool:
        """Move the clock to the next event. False if the run is over instead."""
        if self._until is None:
            span = outlook.wait if outlook.wait and outlook.unfinished else 0
        else:
            left = max(0, self._until - self._clock.now)
            span = min(outlook.wait or left, left)
            self._tasks.clear()  # time bounds an advance, so only a loop in place counts
        self._clock.advance(span)
        return span > 0

    async def _rest(self, run: WorkerRun, store: Store, queues: list[str]) -> bool:
        """Wait until the worker has nothing to do at this time. False if the run is over, with
        handlers still waiting for a limiter."""
        idle = asyncio.create_task(run.idle())
        stalled = blocked = 0.0
        try:
            while True:
                attempts, transacted = self._attempts, self._clock.transacted
                await asyncio.wait(
                    [idle, run.task], timeout=_POLL, return_when=asyncio.FIRST_COMPLETED
                )
                if self._tasks.total() > self._budget:
                    self._give_up()
                if run.task.done():
                    run.task.result()  # raises what killed the worker
                    raise asyncio.CancelledError
                if idle.done():
                    return True
                sessions = self._state.client.sessions
                watching = sum(session.watchers.count for session in sessions)
                watching -= self._clock.watching
                limited = sum(map(count_waiters, sessions))
                all_wait = limited and watching + limited >= run.running
                still = self._clock.transacted == transacted
                blocked = blocked + _POLL if all_wait and still else 0
                stalled = stalled + _POLL if watching and self._attempts == attempts else 0
                if blocked >= _BLOCKED and self._clock.next_alarm:
                    if not await self._jump_for_limiters(run, store, queues, limited):
                        return False
                elif stalled >= _STALL:
                    stalled = 0
                    outlook = await self._look_ahead(run, store, queues)
                    if outlook.unfinished and outlook.wait:
                        self._clock.advance(outlook.wait)
        finally:
            idle.cancel()

    async def _jump_for_limiters(
        self, run: WorkerRun, store: Store, queues: list[str], limited: int
    ) -> bool:
        outlook = await self._look_ahead(run, store, queues)
        # With no wait at all, jobs are due for which no slot is free.
        wait = outlook.wait or self._clock.next_alarm
        if not wait or self._jump(_Outlook(wait, unfinished=True, active=True)):
            return True
        if limited == count_waiters(self._state.client.session()):
            return False
        self._clock.advance(wait)  # a thread can't be handed back, so it is let finish
        return True

    async def _look_ahead(self, run: WorkerRun, store: Store, queues: list[str]) -> _Outlook:
        waits, unfinished, active = [], False, 0
        for queue in await store.queues_with_callbacks():
            if await outbox.deliver(self._state.client, queue):
                waits.append(0)
        for queue in queues:
            self._probes += 1
            claim = await store.exchange(queue, Exchange("harness", self._probes))
            state = await store.inspect(queue)
            if claim.more or claim.schedules_due or claim.outbox:
                waits.append(0)
            elif claim.wait is not None:
                waits.append(claim.wait)
            soonest, _ = await store.scan(queue, "scheduled", limit=1)
            pending = state.counts["waiting"] or any(map(_waits_for_time, soonest))
            unfinished |= bool(pending) and (not state.paused or state.paused_until is not None)
            active += state.counts["active"]
        if (alarm := self._clock.next_alarm) is not None:
            waits.append(alarm)
            unfinished |= bool(run.running or run.filling)
        return _Outlook(min(waits, default=None), unfinished, active > run.filling)

    def _observe(self, job: JobContext, outcome: str, waited: float, ran: float) -> None:
        self._attempts += 1
        self._ran[job.queue, job.id] = None
        if _may_be_endless(job, outcome):
            self._tasks[job.task] += 1
        if self._tasks.total() > self._budget and self._worker is not None:
            self._worker.request_stop()

    def _give_up(self) -> None:
        [(task, _)] = self._tasks.most_common(1)
        raise AssertionError(
            f"jobs were still coming after {self._budget:,} attempts, most of them of {task!r}; "
            "if it snoozes or enqueues itself for ever, use advance() to run it for a while, "
            "or else raise max_attempts="
        )

    async def _set_budget(self) -> None:
        counts = [await self._app.queue(name).counts() for name in await self._queues()]
        pending = sum(each["waiting"] + each["scheduled"] for each in counts)
        budget = _SPARE_ATTEMPTS + _ATTEMPTS_PER_JOB * pending
        self._budget = self._max_attempts or budget * (
            _REPLAYS if self._state.workflows.replay else 1
        )

    async def _queues(self) -> list[str]:
        if self._only is not None:
            return list(self._only)
        return [queue.name for queue in await self._app.queues()] or [self._app.queue().name]

    async def _skip_ticks(self) -> None:
        """Otherwise the next advance would find them missed, and catch up."""
        now = self._clock.now
        for queue in await self._queues():
            schedules = Schedules(self._state.client, queue)
            async for stored in schedules.all():
                if stored.due_at <= now and (plan := Plan.read(stored)):
                    moved = plan.model_copy(update={"cursor": tick_after(plan.cron(), now)})
                    await schedules.write([moved.write(stored.id, stored.revision)])

    async def _report(self, store: Store) -> list[JobInfo]:
        return [
            describe(queue, job)
            for queue, id in self._ran
            for job in await store.find(queue, [id], bodies=True)
            if job is not None
        ]


def _waits_for_time(job: StoredJob) -> bool:
    """A workflow that waits for a signal, with no deadline, is due in the far future."""
    return job.ready_at < FAR_FUTURE and not (job.behind_key or job.behind_sequence)


def _may_be_endless(job: JobContext, outcome: str) -> bool:
    """A workflow may gather any number of children, and its own attempts are counted."""
    facts = running_job(job).meta
    return outcome != "completed" or "parent" not in facts or "workflow" in facts
