"""The memory store, with a clock that stands still and a record of what it was given."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from asyncqueue import Finding
from asyncqueue.client import blocking
from asyncqueue.durable.history.messages import COURIER
from asyncqueue.stores.contract.records import (
    Added,
    Exchange,
    ExchangeResult,
    NewJob,
    ScheduleWrite,
    StoredSchedule,
)
from asyncqueue.stores.contract.store import BlockingWrites, Store, StoreOptions
from asyncqueue.stores.sql.dialects.base import T, Work
from asyncqueue.stores.sql.dialects.sqlite import Sqlite
from asyncqueue.stores.sql.engines.base import Mode
from asyncqueue.stores.sql.engines.memory import MemoryBackend
from asyncqueue.stores.sql.store import SqlStore
from asyncqueue.testing.transactions import Transactions
from asyncqueue.values import checks, meta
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
    key: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class _Alarm:
    at: int
    loop: asyncio.AbstractEventLoop
    callback: Callable[[], object]


class _StillDialect(Sqlite):
    now = "clock_offset()"


class VirtualBackend(MemoryBackend):
    """Its time is `start`, or the present, plus whatever it has been advanced by."""

    def __init__(self, options: StoreOptions, start: int | None) -> None:
        super().__init__(options)
        self.dialect = _StillDialect(options.prefix)
        self.log: list[Enqueued] = []
        self.hold_schedules = False
        self.transactions: Transactions | None = None
        """If set, it holds back the jobs that are enqueued with `tx=`."""
        self.transacted = 0
        """Grows whenever anyone uses the store."""
        self._alarms: dict[_Alarm, None] = {}
        self._follows_wall = start is None
        self.advance(_wall() if start is None else start)

    @property
    def now(self) -> int:
        return self._offset[0]

    @property
    def next_alarm(self) -> int | None:
        """Milliseconds until a limiter or a batch has something to do."""
        return min((max(0, alarm.at - self.now) for alarm in list(self._alarms)), default=None)

    def advance(self, ms: int) -> None:
        super().advance(ms)
        for alarm in list(self._alarms):
            if alarm.at <= self.now:
                self._ring(alarm)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Callable[[], None]:
        alarm = _Alarm(self.now + checks.millis(seconds), asyncio.get_running_loop(), callback)
        self._alarms[alarm] = None
        if alarm.at <= self.now:
            self._ring(alarm)
        return lambda: self._alarms.pop(alarm, None)

    def transact(self, work: Work[T], mode: Mode) -> T:
        self.transacted += 1
        return super().transact(work, mode)

    def open(self) -> Store:
        return _Store(self)

    def add_now(self, queue: str, jobs: Sequence[NewJob]) -> None:
        """For a commit, which may come on any thread and after the enqueue's session has closed."""

        async def add() -> None:
            store = self.open()
            try:
                await store.add(queue, jobs)
            finally:
                await store.close()

        blocking.run(add())

    def expect(self, jobs: Sequence[NewJob]) -> None:
        """Code works out `at=` from the wall clock, and a test then advances by the same span.
        So that this is enough, the clock is not behind the wall's when such a job comes."""
        if self._follows_wall and any(job.at is not None for job in jobs):
            self.advance(max(0, _wall() - self.now))

    def record(self, queue: str, job: NewJob) -> None:
        if job.task == COURIER:
            return
        delay = (job.key and job.key.debounce) or job.delay
        due = self.now + delay if job.at is None else max(job.at, self.now)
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
                key=job.key.name if job.key else None,
                headers=meta.load(job.meta).get("headers", {}),
            )
        )

    def _ring(self, alarm: _Alarm) -> None:
        self._alarms.pop(alarm, None)
        with suppress(RuntimeError):  # its loop may be closed
            alarm.loop.call_soon_threadsafe(alarm.callback)


class _Store(SqlStore):
    def __init__(self, backend: VirtualBackend) -> None:
        super().__init__(backend)
        self._virtual = backend

    async def add(self, queue: str, jobs: Sequence[NewJob]) -> list[Added]:
        self._virtual.expect(jobs)
        answers = await super().add(queue, jobs)
        for job, answer in zip(jobs, answers, strict=True):
            if answer is True:
                self._virtual.record(queue, job)
        return answers

    # Code that enqueues in a transaction must be testable too, though this store can't join one.
    async def add_in(self, tx: object, queue: str, jobs: Sequence[NewJob]) -> list[bool]:
        if (transactions := self._virtual.transactions) is None:
            return [answer is not False for answer in await self.add(queue, jobs)]
        created = await self._are_new(queue, jobs)
        await transactions.defer(tx, partial(self._virtual.add_now, queue, jobs))
        return created

    async def prepare_sync(self, tx: object) -> BlockingWrites:
        def add(queue: str, jobs: Sequence[NewJob]) -> list[bool]:
            if (transactions := self._virtual.transactions) is None:
                return blocking.run(self.add_in(tx, queue, jobs))
            created = blocking.run(self._are_new(queue, jobs))
            transactions.defer_sync(tx, partial(self._virtual.add_now, queue, jobs))
            return created

        def unwritten(queue: str, writes: object) -> list[Any]:
            raise NotImplementedError

        return BlockingWrites(add, unwritten, unwritten)

    async def _are_new(self, queue: str, jobs: Sequence[NewJob]) -> list[bool]:
        found = await self.find(queue, [job.id for job in jobs], bodies=False)
        return [job is None for job in found]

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
