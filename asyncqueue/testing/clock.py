"""The memory store, with a clock that stands still and a record of what it was given."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import compress
from typing import Any, TypeVar

from asyncqueue import Finding
from asyncqueue.client import blocking
from asyncqueue.client.journals import PAST_THE_END
from asyncqueue.stores.contract.journal import Append, Appended, JournalRead, JournalWrite
from asyncqueue.stores.contract.records import (
    Added,
    Amendment,
    Exchange,
    ExchangeResult,
    IdTaken,
    NewJob,
    Outcome,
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
from asyncqueue.values.data import decode_data
from asyncqueue.values.model import FINISHED

A = TypeVar("A")
Write = Callable[[Store], Awaitable[object]]
_Plan = tuple[list[A], Write]
"""What a write in a transaction answers now, and what it does at the commit."""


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
    sequence: str | None = None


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
        """If set, it holds back what is written with `tx=`."""
        self.transacted = 0
        """Grows whenever anyone uses the store."""
        self.planned: set[tuple[str, str]] = set()
        """The queues and ids of the jobs that have been enqueued with `tx=`."""
        self.watching = 0
        self.completions: dict[tuple[str, str], Outcome] = {}
        """By token and job, the outcomes that handlers' own transactions have committed."""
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

    def write_now(self, write: Write) -> None:
        """For a commit, which may come on any thread and after the writer's session has closed."""

        async def run() -> None:
            store = _Store(self)
            try:
                await write(store)
            finally:
                await store.close()

        blocking.run(run())

    def expect(self, jobs: Sequence[NewJob]) -> None:
        """Code works out `at=` from the wall clock, and a test then advances by the same span.
        So that this is enough, the clock is not behind the wall's when such a job comes."""
        if self._follows_wall and any(job.at is not None for job in jobs):
            self.advance(max(0, _wall() - self.now))

    def record(self, queue: str, job: NewJob) -> None:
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
                sequence=job.sequence or None,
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

    async def append(self, queue: str, appends: Sequence[JournalWrite]) -> list[Appended]:
        starts = [each.start for each in appends if isinstance(each, Append) and each.start]
        are_new = await self._are_new(queue, starts)
        answers = await super().append(queue, appends)
        for job in compress(starts, are_new):
            self._virtual.record(queue, job)
        return answers

    # Code that writes in a transaction must be testable too, though this store can't join one.

    async def add_in(self, tx: object, queue: str, jobs: Sequence[NewJob]) -> list[Added]:
        return await self._write_in(tx, await self._plan_add(queue, jobs))

    async def append_in(self, tx: object, queue: str, appends: Sequence[Append]) -> list[Appended]:
        return await self._write_in(tx, await self._plan_append(queue, appends))

    async def complete_in(self, tx: object, queue: str, outcomes: Sequence[Outcome]) -> list[bool]:
        return await self._write_in(tx, await self._plan_complete(queue, outcomes))

    async def prepare_sync(self, tx: object) -> BlockingWrites:
        def write(plan: Callable[..., Coroutine[Any, Any, _Plan[A]]], *args: Any) -> list[A]:
            answers, write = blocking.run(plan(*args))
            commit = partial(self._virtual.write_now, write)
            if self._virtual.transactions is None:
                commit()
            else:
                self._virtual.transactions.defer_sync(tx, commit)
            return answers

        return BlockingWrites(
            partial(write, self._plan_add),
            partial(write, self._plan_append),
            partial(write, self._plan_complete),
        )

    async def _write_in(self, tx: object, plan: _Plan[A]) -> list[A]:
        answers, write = plan
        if self._virtual.transactions is None:
            await write(self)
        else:
            await self._virtual.transactions.defer(tx, partial(self._virtual.write_now, write))
        return answers

    async def _plan_add(self, queue: str, jobs: Sequence[NewJob]) -> _Plan[Added]:
        found = await self.find(queue, [job.id for job in jobs], bodies=False)
        answers: list[Added] = [
            IdTaken(old.task) if old and old.task != job.task else old is None
            for job, old in zip(jobs, found, strict=True)
        ]
        self._virtual.planned.update((queue, job.id) for job in jobs)
        return answers, lambda store: store.add(queue, jobs)

    async def _plan_append(self, queue: str, appends: Sequence[Append]) -> _Plan[Appended]:
        answers = [await self._foresee(queue, append) for append in appends]
        accepted = list(compress(appends, (answer == "added" for answer in answers)))
        return answers, lambda store: store.append(queue, accepted)

    async def _plan_complete(self, queue: str, outcomes: Sequence[Outcome]) -> _Plan[bool]:
        held = await self.amend(queue, [Amendment(each.id, each.token) for each in outcomes])

        async def write(store: Store) -> None:
            for outcome in compress(outcomes, held):
                self._virtual.completions[outcome.token, outcome.id] = outcome

        return held, write

    async def _foresee(self, queue: str, append: Append) -> Appended:
        [job] = await self.find(queue, [append.job], bodies=False)
        if job is None:
            is_coming = append.start or (queue, append.job) in self._virtual.planned
            return "added" if is_coming else "missing"
        if append.start and append.start.task != job.task:
            return "conflict"
        if append.token and not all(await self.amend(queue, [Amendment(job.id, append.token)])):
            return "unlocked"
        topics = [append.topic, *filter(None, [append.unless])]
        reads = [JournalRead(job.id, topic, PAST_THE_END) for topic in topics]
        _, [page, *unless] = await self.read_journal(queue, reads)
        if job.state in FINISHED or any(each.total for each in unless):
            return "finished"
        return "full" if append.limit and page.total - page.first >= append.limit else "added"

    async def _are_new(self, queue: str, jobs: Sequence[NewJob]) -> list[bool]:
        found = await self.find(queue, [job.id for job in jobs], bodies=False)
        return [job is None for job in found]

    async def diagnose(self) -> list[Finding]:
        return []  # that jobs end with the process is no news in a test

    async def exchange(self, queue: str, request: Exchange) -> ExchangeResult:
        if completions := self._virtual.completions:
            outcomes = [completions.pop((o.token, o.id), o) for o in request.outcomes]
            request = replace(request, outcomes=outcomes)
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
