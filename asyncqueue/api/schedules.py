"""Schedules as stored, and the safe ways to change them.

A schedule lives with its queue, so that its cursor can move atomically with its enqueue. Every
write is a compare-and-set on the schedule's revision, which is why no leader is needed.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from asyncqueue.api.call import JobSpec, Options
from asyncqueue.client import Client
from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import NewJob, ScheduleWrite, StoredSchedule
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values import checks, meta
from asyncqueue.values.codec import decode_data
from asyncqueue.values.cron import CatchUp, Cron


@dataclass(frozen=True, kw_only=True, slots=True)
class ScheduleInfo:
    """One schedule at one moment."""

    id: str
    queue: str
    task: str
    arguments: dict[str, Any]
    cron: Cron
    declared: bool
    """Whether it comes from `@app.cron` rather than from `app.schedule()`."""
    next_at: datetime
    last_job: str | None
    """The id of the job that the last tick made."""


class Plan(BaseModel, frozen=True, defer_build=True, extra="allow"):
    """A stored schedule's data."""

    expression: str | None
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

    @classmethod
    def of(cls, cron: Cron, spec: JobSpec) -> Plan:
        options = spec.options
        if options.id or options.delay or options.at is not None or options.tx is not None:
            raise ConfigurationError("a scheduled call can't have id=, delay=, at= or tx=")
        return cls(
            expression=cron.expression,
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
        )

    @classmethod
    def read(cls, stored: StoredSchedule) -> Plan | None:
        try:
            return cls.model_validate_json(stored.data)
        except ValueError:
            return None

    def cron(self) -> Cron:
        return Cron(
            self.expression,
            every=self.every,
            tz=self.tz,
            catch_up=self.catch_up,
            overlap=self.overlap,
        )

    def job(self, tick: int) -> NewJob:
        options = Options(
            priority=self.priority, group=self.group, timeout=self.timeout, keep=self.keep
        )
        spec = JobSpec(self.task, self.payload.encode(), options, decode_data)
        return spec.new_job({"tick": tick})

    def write(self, id: str, expect: str | None, jobs: Sequence[NewJob] = ()) -> ScheduleWrite:
        stored = StoredSchedule(id, meta.new_id(), self.cursor, self.model_dump_json().encode())
        return ScheduleWrite(id, expect, stored, jobs)

    def replacing(self, old: Plan | None, now: int) -> Plan:
        """This plan, carrying on where `old` was. A tick already due is owed, whatever changes."""
        owed = old is not None and old.cursor <= now
        cursor = old.cursor if old and owed else self.cron()._after(now)
        return self.model_copy(update={"cursor": cursor, "last_job": old and old.last_job})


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
        return [
            ScheduleInfo(
                id=stored.id,
                queue=self._queue,
                task=plan.task,
                arguments=decode_data(plan.payload.encode()),
                cron=plan.cron(),
                declared=bool(plan.owner),
                next_at=checks.to_datetime(plan.cursor),
                last_job=plan.last_job,
            )
            async for stored in self.all()
            if (plan := Plan.read(stored))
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
