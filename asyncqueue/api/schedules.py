"""Schedules as stored, and the safe ways to change them.

A schedule lives with its queue, so that its cursor can move atomically with its enqueue. Every
write is a compare-and-set on the schedule's revision, which is why no leader is needed.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import methodcaller
from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer, PlainValidator

from asyncqueue.api.options import Options
from asyncqueue.api.spec import JobSpec
from asyncqueue.client import Client
from asyncqueue.client.batching import batches
from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import NewJob, ScheduleWrite, StoredSchedule
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values import checks, meta
from asyncqueue.values.cron import CatchUp, Cron, plain_expression, tick_after
from asyncqueue.values.data import decode_data
from asyncqueue.values.model import State

_RecordedCron = Annotated[
    Cron,
    PlainSerializer(lambda cron: {**_timing(cron), "tz": str(cron.tz)}),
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


class Plan(BaseModel, frozen=True, defer_build=True, extra="allow"):
    """A stored schedule's data."""

    expression: str | None
    """In the syntax that the code of format 1 reads."""
    written: str | None = None
    """The expression as it was given, if that differs."""
    every: float | None
    tz: str
    catch_up: CatchUp
    overlap: bool
    task: str
    payload: str
    priority: int
    group: str
    timeout: float | None
    keep: float | None
    owner: str = ""
    """The digest of the code that declared it; empty for one added at run time."""
    cursor: int = 0
    """The first tick that has not been dealt with."""
    last_job: str | None = None
    last_tick: int | None = None
    key: str | None = None
    debounce: int | None = None
    max_wait: int | None = None
    throttle: int | None = None
    expires_in: int | None = None
    """From each tick."""
    headers: dict[str, str] | None = None
    workflow: bool = False
    sequence: str = ""

    @classmethod
    def of(cls, cron: Cron, spec: JobSpec) -> Plan:
        options = spec.options
        if options.id or options.delay or options.at is not None or options.tx is not None:
            raise ConfigurationError("a scheduled call can't have id=, delay=, at= or tx=")
        if options.expires_at is not None:
            raise ConfigurationError("a scheduled call's expires= is a duration, from each tick")
        plain = plain_expression(cron)
        return cls(
            expression=plain,
            written=None if plain == cron.expression else cron.expression,
            every=checks.optional_seconds("every", cron.every),
            tz=str(cron.tz),
            catch_up=cron.catch_up,
            overlap=cron.overlap,
            task=spec.task,
            payload=spec.payload.decode(),
            priority=options.priority,
            group=options.group,
            timeout=options.timeout,
            keep=options.keep,
            key=options.key,
            debounce=options.debounce,
            max_wait=options.max_wait,
            throttle=options.throttle,
            expires_in=options.expires_in,
            headers=dict(options.headers) if options.headers else None,
            workflow=options.workflow,
            sequence=options.sequence,
        )

    @classmethod
    def read(cls, stored: StoredSchedule) -> Plan | None:
        try:
            return cls.model_validate_json(stored.data)
        except ValueError:
            return None

    def cron(self) -> Cron:
        return Cron(
            self.written or self.expression,
            every=self.every,
            tz=self.tz if self.expression else "UTC",
            catch_up=self.catch_up,
            overlap=self.overlap,
        )

    def job(self, tick: int) -> NewJob:
        keep = self.keep
        if keep is None:
            # The last run stays on show until the next one has had time to replace it.
            gap = tick_after(self.cron(), tick) - tick
            keep = min((gap + meta.retention({})) / 1000, checks.MAX_SECONDS)
        options = Options(
            priority=self.priority,
            group=self.group,
            timeout=self.timeout,
            keep=keep,
            key=self.key,
            debounce=self.debounce,
            max_wait=self.max_wait,
            throttle=self.throttle,
            expires_at=self.expires_in and tick + self.expires_in,
            headers=self.headers,
            workflow=self.workflow,
            sequence=self.sequence,
        )
        spec = JobSpec(self.task, self.payload.encode(), options, decode_data)
        return spec.new_job({"tick": tick})

    def write(self, id: str, expect: str | None, jobs: Sequence[NewJob] = ()) -> ScheduleWrite:
        stored = StoredSchedule(id, meta.new_id(), self.cursor, self.model_dump_json().encode())
        return ScheduleWrite(id, expect, stored, jobs)

    def replacing(self, old: Plan | None, now: int) -> Plan:
        """This plan, carrying on where `old` was. A tick already due is owed, whatever changes."""
        owed = old is not None and old.cursor <= now
        cursor = old.cursor if old and owed else tick_after(self.cron(), now)
        last = {"last_job": old.last_job, "last_tick": old.last_tick} if old else {}
        return self.model_copy(update={"cursor": cursor, **last})


def _timing(cron: Cron) -> dict[str, Any]:
    return {
        "expression": cron.expression,
        "every": checks.optional_seconds("every", cron.every),
        "catch_up": cron.catch_up,
        "overlap": cron.overlap,
    }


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
        plans = {stored.id: plan async for stored in self.all() if (plan := Plan.read(stored))}
        states: dict[str | None, State] = {}
        for ids in batches(filter(None, (plan.last_job for plan in plans.values())), lambda _: 0):
            jobs = await self._client.ask(methodcaller("find", self._queue, ids, bodies=False))
            states |= {job.id: job.state for job in jobs if job}
        return [
            ScheduleInfo(
                id=id,
                queue=self._queue,
                task=plan.task,
                arguments=decode_data(plan.payload.encode()),
                cron=plan.cron(),
                declared=bool(plan.owner),
                next_at=checks.to_datetime(plan.cursor),
                last_job=plan.last_job,
                last_at=checks.optional_datetime(plan.last_tick),
                last_state=states.get(plan.last_job),
            )
            for id, plan in plans.items()
        ]

    async def put(self, plans: dict[str, Plan]) -> None:
        """Add or replace schedules, trying again wherever a tick got in between."""
        pending = list(plans)
        while pending:
            ids, pending = pending[:BATCH], pending[BATCH:]
            now, found = await self.read(ids=ids)
            current = {stored.id: stored for stored in found}
            writes = []
            for id in ids:
                stored = current.get(id)
                old = Plan.read(stored) if stored else None
                if (new := plans[id].replacing(old, now)) != old:
                    writes.append(new.write(id, stored.revision if stored else None))
            pending += await self.write(writes)

    async def remove(self, id: str) -> bool:
        while found := (await self.read(ids=[id]))[1]:
            if not await self.write([ScheduleWrite(id, found[0].revision, None)]):
                return True
        return False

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
