"""Fires one queue's schedules, and keeps the declared ones in step with the code that is running.

A declared schedule carries the digest of the code that wrote it. Any worker fires it while a live
worker has that digest. After that, a worker whose code has the schedule adopts it, and any other
removes it, unless a live worker's code has it. So several versions of the code can run side by
side without doubling or dropping a tick.
"""

from __future__ import annotations

import hashlib

from asyncqueue.api.app import state_of
from asyncqueue.api.plan import Plan
from asyncqueue.api.schedules import Schedules
from asyncqueue.client.batching import batches
from asyncqueue.client.presence import WorkerMetadata
from asyncqueue.errors import ConfigurationError
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import ExchangeResult, ScheduleWrite, StoredSchedule
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values.cron import last_tick_before, tick_after
from asyncqueue.values.meta import new_id
from asyncqueue.worker.context import WorkerContext

_MISSED_AFTER = 60_000
"""A tick this late was missed, even if the worker was up."""
_ON_TIME = 1_000
_UNREADABLE_PAUSE = 60_000


def due_ticks(plan: Plan, now: int, up_since: int, most: int) -> tuple[list[int], int]:
    """The ticks to run now, at most `most`, and the cursor after them."""
    cron, cursor = plan.cron(), plan.cursor
    if cursor < max(up_since, now - _MISSED_AFTER):
        if plan.catch_up == "once":
            cursor = last_tick_before(cron, now + 1, cursor)
        elif plan.catch_up == "none":
            cursor = tick_after(cron, max(up_since, now - _ON_TIME) - 1)
    ticks: list[int] = []
    while cursor <= now and len(ticks) < most:
        ticks.append(cursor)
        cursor = tick_after(cron, cursor)
    return ticks, cursor


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class CronScheduler:
    def __init__(self, context: WorkerContext, queue: str) -> None:
        self._context = context
        self._queue = queue
        self._schedules = Schedules(context.client, queue)
        plans = {
            id: Plan.of(cron, task.spec((), {}, task.options))
            for id, (cron, task) in sorted(state_of(context.app).crons.items())
            if task.queue == queue
        }
        text = repr([(id, plan.model_dump_json()) for id, plan in plans.items()])
        self._owner = _digest(text) if plans else ""
        self.digest = " ".join([self._owner, *map(_digest, plans)])
        """What this worker's metadata says of its schedules."""
        self._plans = {id: p.model_copy(update={"owner": self._owner}) for id, p in plans.items()}
        self._up_since: int | None = None
        self._declare = False
        self._review = False
        self._saw_others = False

    def joined(self, result: ExchangeResult) -> None:
        if self._up_since is None:
            # A tick just before this worker came wasn't missed if another was there to fire it.
            self._up_since = result.now - (_ON_TIME if result.peers > 1 else 0)
        self._declare = self._review = True

    def peer_left(self) -> None:
        self._review = self._review or self._saw_others or bool(self._plans)

    async def run(self) -> None:
        if self._declare:
            await self._schedules.put(self._plans)
            self._declare = False
        if self._review:
            await self._review_all()
            self._review = False
        now, due = await self._schedules.read(due=True)
        if due:
            due = await self._schedules.without_standby(await self._drop_orphans(due), now)
            await self._fire(due, now)

    async def _review_all(self) -> None:
        stored = [schedule async for schedule in self._schedules.all()]
        await self._drop_orphans(stored)
        missing = self._plans.keys() - {schedule.id for schedule in stored}
        await self._schedules.put({id: self._plans[id] for id in missing})

    async def _drop_orphans(self, schedules: list[StoredSchedule]) -> list[StoredSchedule]:
        """Adopt or remove those that no live worker's code declared, and return the others."""
        owners = {s.id: plan.owner for s in schedules if (plan := Plan.read(s))}
        foreign = set(owners.values()) - {"", self._owner}
        if not foreign:
            return schedules
        self._saw_others = True
        state = await self._context.client.ask(lambda store: store.inspect(self._queue))
        live = {
            digest for worker in state.workers for digest in WorkerMetadata.of(worker).crons.split()
        }
        foreign -= live
        orphans = {
            s.id: s
            for s in schedules
            if owners.get(s.id) in foreign and (s.id in self._plans or _digest(s.id) not in live)
        }
        await self._schedules.put({id: self._plans[id] for id in orphans.keys() & self._plans})
        for id in orphans.keys() - self._plans.keys():
            if not await self._schedules.write([ScheduleWrite(id, orphans[id].revision, None)]):
                log.info("schedule removed: no running code declares it", schedule=id)
        return [schedule for schedule in schedules if schedule.id not in orphans]

    async def _fire(self, due: list[StoredSchedule], now: int) -> None:
        plans = [(schedule, Plan.read(schedule)) for schedule in due]
        unfinished = await self._schedules.unfinished([p for _, p in plans if p and not p.overlap])
        writes = []
        for schedule, plan in plans:
            try:
                if plan is None:
                    raise ConfigurationError("its stored form is unreadable")
                ticks, cursor = due_ticks(plan, now, self._up_since or 0, BATCH // len(due))
            except ConfigurationError as error:
                log.error("cannot fire a schedule", schedule=schedule.id, error=str(error))
                later = StoredSchedule(
                    schedule.id, new_id(), now + _UNREADABLE_PAUSE, schedule.data
                )
                writes.append(ScheduleWrite(schedule.id, schedule.revision, later))
                continue
            if not plan.overlap:
                ticks = [] if plan.last_job in unfinished else ticks[:1]
            made = [plan.job(tick) for tick in ticks]
            fired = plan.fired(ticks, made, cursor)
            writes.append(fired.write(schedule.id, schedule.revision, made))
        for batch in batches(writes, lambda write: sum(len(job.payload) for job in write.jobs)):
            await self._schedules.write(batch)
