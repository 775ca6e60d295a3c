"""The schedules of a queue, and the safe ways to change them.

A schedule lives with its queue, so that its cursor can move atomically with its enqueue. Every
write is a compare-and-set on the schedule's revision, which is why no leader is needed.

A schedule may change queues, and no write reaches two queues. So the new queue first gets a standby
record, which fires nothing. Then the other queues' records are put on standby. Last, the new record
is activated with the old one's cursor. Of two such takeovers at once, one finds its own record
changed and starts again, so at most one record is ever active. While the old queue has workers, its
record stays on standby, and takes over if the new queue loses its workers, as in a rollback.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import methodcaller
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from asyncqueue.api.plan import Plan
from asyncqueue.client import Client
from asyncqueue.client.batching import batches
from asyncqueue.errors import ConfigurationError, IdConflict
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import ScheduleWrite, StoredJob, StoredSchedule
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values import checks
from asyncqueue.values.cron import Cron
from asyncqueue.values.data import decode_data
from asyncqueue.values.model import FINISHED, AttemptError, State

_SOONEST_REVIEW, _LATEST_REVIEW = 1_000, 10_000
"""Milliseconds until a worker checks whether a standby record should take over."""

_RecordedCron = Annotated[
    Cron,
    PlainSerializer(lambda cron: {name: getattr(cron, name) for name in cron.__dataclass_fields__}),
    PlainValidator(lambda fields: Cron(**fields)),
]
"""A `Cron` in the form in which a workflow's history keeps it."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ScheduleInfo:
    """One schedule at one moment."""

    id: str
    queue: str
    task: str
    arguments: dict[str, Any]
    cron: _RecordedCron
    declared: bool
    """Whether it comes from `@app.cron` rather than from `app.schedule()`."""
    next_at: datetime
    last_job: str | None
    """The id of the job that the last tick made."""
    last_at: datetime | None = None
    """The time of the last tick that made a job."""
    last_state: State | None = None
    """That job's state; None if there was none, or it has been deleted or pruned."""
    error: AttemptError | None = None
    """Why its latest run failed. A job that has neither failed nor completed yet doesn't count."""
    error_job: str | None = None
    """The id of the job with that error."""


@dataclass(frozen=True, slots=True)
class _Record:
    """A schedule's record in some queue."""

    queue: str
    id: str
    revision: str
    plan: Plan


class Schedules:
    """One queue's schedules."""

    def __init__(self, client: Client, queue: str) -> None:
        self._client = client
        self._queue = queue

    async def all(self) -> AsyncIterator[StoredSchedule]:
        after = ""
        while True:
            _, page = await self.read(after=after)
            for stored in page:
                yield stored
            if len(page) < BATCH:
                return
            after = page[-1].id

    async def describe(self) -> list[ScheduleInfo]:
        plans = {
            stored.id: plan
            async for stored in self.all()
            if (plan := Plan.read(stored)) and not plan.standby
        }
        jobs = await self._find([(p, id) for p in plans.values() for id in p.recent_jobs])
        return [_describe(self._queue, id, plan, jobs) for id, plan in plans.items()]

    async def unfinished(self, plans: Sequence[Plan]) -> set[str]:
        """The ids of the plans' last jobs that a new tick would overlap. A job that waits in a
        queue which the schedule has left doesn't count, since no worker may ever take it."""
        jobs = await self._find([(plan, plan.last_job) for plan in plans if plan.last_job])
        left_behind = {plan.last_job for plan in plans if plan.last_queue}
        return {
            id
            for id, job in jobs.items()
            if job.state == "active" or (job.state not in FINISHED and id not in left_behind)
        }

    async def put(self, plans: Mapping[str, Plan]) -> None:
        """Add or replace schedules, taking them over from any other queue that has them."""
        pending = list(plans)
        while pending:
            ids, pending = pending[:BATCH], pending[BATCH:]
            now, found = await self.read(ids=ids)
            pending += await self._take_over({id: plans[id] for id in ids}, found, now)

    async def remove(self, id: str) -> bool:
        while found := (await self.read(ids=[id]))[1]:
            if not await self.write([ScheduleWrite(id, found[0].revision, None)]):
                return True
        return False

    async def without_standby(self, due: list[StoredSchedule], now: int) -> list[StoredSchedule]:
        """Review the standby records among those that are due, and return the others."""
        plans = {each.id: plan for each in due if (plan := Plan.read(each)) and plan.standby}
        active = {
            other.id: other.plan
            for other in await self._elsewhere(plans)
            if not other.plan.standby and await _has_workers(self._client, other.queue)
        }
        for stored in due:
            if (plan := plans.get(stored.id)) is None:
                continue
            if stored.id in active:
                # Keeping up with the active cursor lets this record go on from there, if that goes.
                cursor = active[stored.id].cursor
                later = min(max(cursor, now) + _SOONEST_REVIEW, now + _LATEST_REVIEW)
                plan = plan.model_copy(update={"cursor": cursor})
                await self.write([plan.write_standby(stored.id, stored.revision, later)])
            else:
                await self._take_over({stored.id: plan}, [stored], now)
        return [stored for stored in due if stored.id not in plans]

    async def read(
        self, *, ids: Sequence[str] | None = None, due: bool = False, after: str = ""
    ) -> tuple[int, list[StoredSchedule]]:
        return await self._client.ask(
            lambda store: store.schedules(self._queue, ids=ids, due=due, after=after)
        )

    async def write(self, writes: Sequence[ScheduleWrite]) -> list[str]:
        """Apply writes, and return the ids of those that lost a race."""
        if not writes:
            return []
        done = await self._client.ask(lambda store: store.write_schedules(self._queue, writes))
        return [write.id for write, applied in zip(writes, done, strict=True) if not applied]

    async def _take_over(
        self, plans: Mapping[str, Plan], found: Sequence[StoredSchedule], now: int
    ) -> list[str]:
        """One try at making the plans active here. Returns the ids of those that lost a race."""
        review_at = now + _SOONEST_REVIEW
        revisions = {stored.id: stored.revision for stored in found}
        before = {stored.id: plan for stored in found if (plan := Plan.read(stored))}
        claims = [
            before.get(id, plan).write_standby(id, revisions.get(id), review_at)
            for id, plan in plans.items()
            if id not in before or before[id].standby
        ]
        lost = set(await self.write(claims))
        revisions |= {claim.id: claim.schedule.revision for claim in claims if claim.schedule}

        others = await self._elsewhere({id: plans[id] for id in plans.keys() - lost})
        latest, stopped = dict(before), []
        for other in others:
            stop = other.plan.write_standby(other.id, other.revision, review_at)
            lost.update(await Schedules(self._client, other.queue).write([stop]))
            stopped.append((other, stop))
            if other.id not in latest or _rank(other.plan) > _rank(latest[other.id]):
                queue = other.plan.last_queue or other.queue
                latest[other.id] = other.plan.model_copy(update={"last_queue": queue})

        activations = [
            new.write(id, revisions[id])
            for id in plans.keys() - lost
            if (new := plans[id].replacing(latest.get(id), now)) != before.get(id)
        ]
        lost.update(await self.write(activations))
        for other, stop in stopped:
            if other.id not in lost and stop.schedule:
                await self._retire(other, stop.schedule.revision)
        return list(lost)

    async def _retire(self, old: _Record, revision: str) -> None:
        """Remove the record that a schedule has left behind, unless a rollback may need it."""
        if not old.plan.standby and old.plan.owner:
            log.info("schedule moved", schedule=old.id, queue=self._queue, previous=old.queue)
        if not (old.plan.owner and await _has_workers(self._client, old.queue)):
            await Schedules(self._client, old.queue).write([ScheduleWrite(old.id, revision, None)])

    async def _elsewhere(self, plans: Mapping[str, Plan]) -> list[_Record]:
        """Other queues' records of these schedules. Another task's is another schedule."""
        records = await _records(self._client, list(plans), but=self._queue)
        return [record for record in records if record.plan.task == plans[record.id].task]

    async def _find(self, wanted: Sequence[tuple[Plan, str]]) -> dict[str, StoredJob]:
        """Jobs that the plans made, by id."""
        by_queue: dict[str, list[str]] = {}
        for plan, id in wanted:
            by_queue.setdefault(plan.last_queue or self._queue, []).append(id)
        found: dict[str, StoredJob] = {}
        for queue, ids in by_queue.items():
            for batch in batches(ids, lambda _: 0):
                jobs = await self._client.ask(methodcaller("find", queue, batch, bodies=False))
                # A tick's job may have been merged into one with another id.
                found |= {id: job for id, job in zip(batch, jobs, strict=True) if job}
        return found


async def schedule(client: Client, queue: str, id: str, plan: Plan) -> None:
    """Add or replace a schedule at run time."""
    for record in await _run_time_records(client, id):
        if record.plan.task != plan.task:
            raise IdConflict(
                f"{plan.task}(): the schedule {id!r} belongs to {record.plan.task}(); "
                "choose another id, or call unschedule() first"
            )
    await Schedules(client, queue).put({id: plan})


async def unschedule(client: Client, id: str) -> bool:
    await _run_time_records(client, id)
    queues = await client.ask(lambda store: store.queues())
    return any([await Schedules(client, queue).remove(id) for queue in queues])


async def _run_time_records(client: Client, id: str) -> list[_Record]:
    """Refuses a schedule that the code of live workers declares, which this process may lack."""
    records = await _records(client, [id])
    for record in records:
        if record.plan.owner and await _has_workers(client, record.queue):
            raise declared_in_code(id)
    return records


def declared_in_code(id: str) -> ConfigurationError:
    return ConfigurationError(f"schedule {id!r} is declared in the code; change it there")


async def _records(client: Client, ids: Sequence[str], *, but: str = "") -> list[_Record]:
    if not ids:
        return []
    queues = [name for name in await client.ask(lambda store: store.queues()) if name != but]
    pages = await asyncio.gather(*(Schedules(client, name).read(ids=ids) for name in queues))
    return [
        _Record(queue, stored.id, stored.revision, plan)
        for queue, (_, page) in zip(queues, pages, strict=True)
        for stored in page
        if (plan := Plan.read(stored))
    ]


def _rank(plan: Plan) -> tuple[bool, int]:
    """Of a schedule's records, the one that ranks highest knows which tick is next."""
    return not plan.standby, plan.cursor


async def _has_workers(client: Client, queue: str) -> bool:
    return bool((await client.ask(lambda store: store.inspect(queue))).workers)


def _describe(queue: str, id: str, plan: Plan, jobs: Mapping[str, StoredJob]) -> ScheduleInfo:
    last = jobs.get(plan.last_job or "")
    failing = _failing([jobs.get(job) for job in plan.recent_jobs])
    return ScheduleInfo(
        id=id,
        queue=queue,
        task=plan.task,
        arguments=decode_data(plan.payload.encode()),
        cron=plan.cron(),
        declared=bool(plan.owner),
        next_at=checks.to_datetime(plan.cursor),
        last_job=plan.last_job,
        last_at=checks.optional_datetime(plan.last_tick),
        last_state=last.state if last else None,
        error=failing.errors[-1] if failing else None,
        error_job=failing.id if failing else None,
    )


def _failing(recent: Sequence[StoredJob | None]) -> StoredJob | None:
    """The latest job that has an outcome, if that is an error."""
    for job in recent:
        if job is None or job.state == "completed":
            return None
        if job.errors and job.state != "cancelled":
            return job
    return None
