"""The memory store, with a clock that stands still and a record of what it was given."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from asyncqueue import Finding
from asyncqueue.client import blocking
from asyncqueue.stores.contract.records import (
    Exchange,
    ExchangeResult,
    NewJob,
    ScheduleWrite,
    StoredSchedule,
)
from asyncqueue.stores.contract.store import Listener, Store, StoreOptions
from asyncqueue.stores.sql.dialects.sqlite import Sqlite
from asyncqueue.stores.sql.engines.memory import MemoryBackend
from asyncqueue.stores.sql.store import SqlStore
from asyncqueue.values import checks
from asyncqueue.values.codec import decode_data


@dataclass(frozen=True, kw_only=True, slots=True)
class Enqueued:
    """A job as it was enqueued. `arguments` is plain JSON data."""

    id: str
    queue: str
    task: str
    arguments: dict[str, Any]
    priority: int
    group: str | None
    enqueued_at: datetime
    run_at: datetime


class _StillDialect(Sqlite):
    now = "clock_offset()"


class VirtualBackend(MemoryBackend):
    """Its time is `start`, or the present, plus whatever it has been advanced by."""

    def __init__(self, options: StoreOptions, start: int | None) -> None:
        super().__init__(options)
        self.dialect = _StillDialect(options.prefix)
        self.log: list[Enqueued] = []
        self.hold_schedules = False
        self.watchers: set[object] = set()
        """The subscriptions of those who are waiting for a job."""
        self._follows_wall = start is None
        self.advance(_wall() if start is None else start)

    @property
    def now(self) -> int:
        return self._offset[0]

    def open(self) -> Store:
        return _Store(self)

    def expect(self, jobs: Sequence[NewJob]) -> None:
        """Code works out `at=` from the wall clock, and a test then advances by the same span.
        So that this is enough, the clock is not behind the wall's when such a job comes."""
        if self._follows_wall and any(job.at is not None for job in jobs):
            self.advance(max(0, _wall() - self.now))

    def record(self, queue: str, job: NewJob) -> None:
        due = self.now + job.delay if job.at is None else max(job.at, self.now)
        self.log.append(
            Enqueued(
                id=job.id,
                queue=queue,
                task=job.task,
                arguments=decode_data(job.payload),
                priority=job.priority,
                group=job.group or None,
                enqueued_at=checks.to_datetime(self.now),
                run_at=checks.to_datetime(due),
            )
        )


class _Store(SqlStore):
    def __init__(self, backend: VirtualBackend) -> None:
        super().__init__(backend)
        self._virtual = backend

    async def add(self, queue: str, jobs: Sequence[NewJob]) -> list[bool]:
        self._virtual.expect(jobs)
        created = await super().add(queue, jobs)
        for job, is_new in zip(jobs, created, strict=True):
            if is_new:
                self._virtual.record(queue, job)
        return created

    # Code that enqueues in a transaction must be testable too, though this store can't join one.
    async def add_in(self, tx: object, queue: str, jobs: Sequence[NewJob]) -> list[bool]:
        return await self.add(queue, jobs)

    async def prepare_sync(self, tx: object) -> Callable[[str, Sequence[NewJob]], list[bool]]:
        return lambda queue, jobs: blocking.run(self.add(queue, jobs))

    def listen(self, queue: str, listener: Listener, *, worker: str = "") -> Callable[[], None]:
        unsubscribe = super().listen(queue, listener, worker=worker)
        if not worker:
            self._virtual.watchers.add(unsubscribe)

        def stop() -> None:
            self._virtual.watchers.discard(unsubscribe)
            unsubscribe()

        return stop

    async def diagnose(self) -> list[Finding]:
        return []  # that jobs end with the process is no news in a test

    async def exchange(self, queue: str, request: Exchange) -> ExchangeResult:
        claim = await super().exchange(queue, request)
        claim.prunable = False  # a result must still be there when the test comes to read it
        claim.schedules_due &= not self._virtual.hold_schedules
        return claim

    async def schedules(
        self, queue: str, *, ids: Sequence[str] | None = None, due: bool = False, after: str = ""
    ) -> tuple[int, list[StoredSchedule]]:
        now, found = await super().schedules(queue, ids=ids, due=due, after=after)
        return now, [] if due and self._virtual.hold_schedules else found

    async def write_schedules(self, queue: str, writes: Sequence[ScheduleWrite]) -> list[bool]:
        applied = await super().write_schedules(queue, writes)
        for write, done in zip(writes, applied, strict=True):
            for job in write.jobs if done else ():
                self._virtual.record(queue, job)
        return applied


def _wall() -> int:
    return time.time_ns() // 1_000_000 + 1
