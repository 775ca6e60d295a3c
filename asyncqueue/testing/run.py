"""One drain or advance: let a real worker finish what is due, jump to what is next, repeat."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Sequence

from asyncqueue import App, JobContext, JobInfo, Worker, checks
from asyncqueue.job import describe
from asyncqueue.schedules import Plan, Schedules
from asyncqueue.stores.base import Store
from asyncqueue.stores.records import Exchange
from asyncqueue.testing.clock import VirtualBackend
from asyncqueue.worker.shift import Shift

_LEASE = 3600
"""Long, so that a pause in a debugger isn't reported as a blocked event loop."""
_STALL = 1
_POLL = 0.005
_SPARE_ATTEMPTS = 1000
_ATTEMPTS_PER_JOB = 10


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
        self._app._observers.append(self._observe)
        try:
            async with self._app._client.session() as session:
                try:
                    await self._set_budget()
                    while not await self._work(session.store, await self._queues()):
                        pass
                finally:
                    if self._until is None:
                        await self._skip_ticks()
                return await self._report(session.store)
        finally:
            self._app._observers.remove(self._observe)
            self._clock.hold_schedules = False

    async def _work(self, store: Store, queues: list[str]) -> bool:
        """False if a job turned up in a queue that this worker doesn't serve."""
        worker = Worker(self._app, queues=queues, lease=_LEASE, grace=0, log_jobs=False)
        self._worker = worker
        async with worker:
            assert worker._shift is not None
            while True:
                before = self._attempts
                await self._rest(worker._shift)
                if await self._queues() != queues:
                    return False
                wait = await self._next_event(store, queues)
                if wait == 0 or self._attempts != before:
                    continue
                if self._until is not None:
                    left = self._until - self._clock.now
                    wait = min(wait or left, left) if left > 0 else None
                    self._tasks.clear()  # time bounds an advance, so only a loop in place counts
                if wait is None:
                    return True
                self._clock.advance(wait)

    async def _rest(self, shift: Shift) -> None:
        """Wait until the worker has nothing to do at this time."""
        idle = asyncio.create_task(_idle(shift))
        try:
            while not idle.done():
                before = self._attempts
                await asyncio.wait(
                    [idle, shift.task], timeout=_STALL, return_when=asyncio.FIRST_COMPLETED
                )
                if self._tasks.total() > self._budget:
                    self._give_up()
                if shift.task.done():
                    shift.task.result()  # raises what killed the worker
                    raise asyncio.CancelledError
                if not idle.done() and self._attempts == before:
                    # A handler may be waiting for a job that isn't due: let real time count.
                    self._clock.advance(checks.millis(_STALL))
        finally:
            idle.cancel()

    async def _next_event(self, store: Store, queues: list[str]) -> int | None:
        """How far the clock can jump; None if there is nothing to jump to."""
        waits, unfinished = [], False
        for queue in queues:
            self._probes += 1
            claim = await store.exchange(queue, Exchange("harness", self._probes))
            state = await store.inspect(queue)
            if state.counts["active"]:  # in a worker of the test's own, whose lock must not expire
                await asyncio.sleep(_POLL)
                return 0
            if claim.more or claim.schedules_due:
                return 0
            if claim.wait is not None:
                waits.append(claim.wait)
            unfinished |= claim.backlog or (bool(state.counts["scheduled"]) and not state.paused)
        return min(waits) if waits and (unfinished or self._until is not None) else None

    def _observe(self, job: JobContext, outcome: str, waited: float, ran: float) -> None:
        self._attempts += 1
        self._tasks[job.task] += 1
        self._ran[job.queue, job.id] = None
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
        self._budget = self._max_attempts or _SPARE_ATTEMPTS + _ATTEMPTS_PER_JOB * pending

    async def _queues(self) -> list[str]:
        if self._only is not None:
            return list(self._only)
        return [queue.name for queue in await self._app.queues()] or [self._app.queue().name]

    async def _skip_ticks(self) -> None:
        """Otherwise the next advance would find them missed, and catch up."""
        now = self._clock.now
        for queue in await self._queues():
            schedules = Schedules(self._app._client, queue)
            async for stored in schedules.all():
                if stored.due_at <= now and (plan := Plan.read(stored)):
                    moved = plan.model_copy(update={"cursor": plan.cron()._after(now)})
                    await schedules.write([moved.write(stored.id, stored.revision)])

    async def _report(self, store: Store) -> list[JobInfo]:
        return [
            describe(queue, job)
            for queue, id in self._ran
            for job in await store.find(queue, [id], bodies=True)
            if job is not None
        ]


async def _idle(shift: Shift) -> None:
    shift._look_everywhere()
    await shift._until(
        lambda: (
            not shift._dealer.running
            and not any(
                f._ready or f._ended or f._request or f.upkeep.busy for f in shift._fetchers
            )
        )
    )
