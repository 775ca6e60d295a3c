"""The store contract, met once for every SQL database."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from time import monotonic
from typing import Literal

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import (
    Appended,
    Ending,
    JournalPage,
    JournalRead,
    JournalWrite,
)
from asyncqueue.stores.contract.records import (
    Added,
    Amendment,
    Exchange,
    ExchangeResult,
    GroupState,
    NewJob,
    QueueState,
    ScheduleWrite,
    SequenceState,
    StoredJob,
    StoredSchedule,
    TaskStats,
)
from asyncqueue.stores.contract.registers import Register, RegisterWrite
from asyncqueue.stores.contract.store import BATCH, FORMAT, Moved
from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.stores.sql.backend import SqlBackend
from asyncqueue.stores.sql.dialects.base import Connection, RowLocked, T, Work
from asyncqueue.stores.sql.joining import JoiningVerbs
from asyncqueue.stores.sql.runner import LONG_WAIT, SHORT_WAIT
from asyncqueue.stores.sql.schema.rows import Watch
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.verbs import (
    adding,
    appending,
    change_log,
    changing,
    exchange,
    finding,
    holding,
    inspecting,
    journal_reading,
    listing,
    moving,
    outbox,
    pruning,
    reclaiming,
    registers,
    schedules,
    stats,
    transaction,
    transfer,
)
from asyncqueue.stores.sql.verbs.reading import Reading
from asyncqueue.stores.sql.verbs.transaction import locking, locking_existing
from asyncqueue.values.backoff import backoff
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import Finding, Sample, State

FAIL_FAST_TIME = 3
"""Longer than callers pause between their tries."""
EXTEND_TRIES = 6
EXTEND_WAIT = 0.5
"""Seconds for which a renewal then waits in line for the rows that it found locked each time."""
READ_TRIES = 3
RECLAIM_ROUNDS = 20
"""The most batches of dead entries that one pruning deletes."""
TRIM_INTERVAL = 30


class SqlStore(JoiningVerbs):
    def __init__(self, backend: SqlBackend) -> None:
        super().__init__(backend)
        self._fail_fast_until = 0.0
        self._trim_at = monotonic() + TRIM_INTERVAL

    async def _admit_inbox(self, queue: str) -> None:
        """Give every job its place, and apply every staged entry."""
        pending = await self._read(lambda db: transaction.has_inbox(db, key_of(queue)))
        while pending:
            pending = await self._admit_once(queue)

    async def _admit_once(self, queue: str) -> bool:
        """Admit a batch, and say whether more is left."""
        return await self.run(locking(queue, transaction.inbox_pending))

    async def _trim_changes(self) -> None:
        """Every verb that makes the log of changes grow calls this."""
        if monotonic() >= self._trim_at:
            self._trim_at = monotonic() + TRIM_INTERVAL
            await self.run(change_log.trim, "autocommit")

    # Producers

    async def add(self, queue: str, jobs: Sequence[NewJob]) -> list[Added]:
        if not jobs:
            return []
        # A caller's open transaction may hold one of the ids for long, and a process's enqueues
        # to a queue go out one batch at a time. So once waiting has been in vain, adds fail at
        # once for a while: their callers try again, each in its own time, and the rest get by.
        fail_fast = monotonic() < self._fail_fast_until
        # Another large batch may hold the same ids, and keeps them while it waits for the queue.
        patience = 0 if fail_fast else LONG_WAIT if len(jobs) > adding.CROWD else SHORT_WAIT

        def attempt(again: bool) -> Awaitable[list[Added]]:
            return self._add_once(queue, jobs, again=again or fail_fast)

        try:
            return await self._outwait(attempt, patience)
        except RowLocked:
            self._fail_fast_until = monotonic() + FAIL_FAST_TIME
            raise

    async def _add_once(self, queue: str, jobs: Sequence[NewJob], *, again: bool) -> list[Added]:
        return await self.run(partial(adding.add, queue=queue, jobs=jobs, again=again), "nowait")

    # Workers

    async def exchange(self, queue: str, request: Exchange) -> ExchangeResult:
        return await self.run(lambda db: self._exchange_in(db, queue, request))

    async def _exchange_in(self, db: Connection, queue: str, request: Exchange) -> ExchangeResult:
        return await exchange.exchange(db, queue, request)

    async def extend(
        self, queue: str, locks: Sequence[tuple[str, str]], lease: int
    ) -> list[tuple[str, str]]:
        lost: set[tuple[str, str]] = set()
        busy = list(locks)
        # Waiting for a row inside the transaction could deadlock with the exchange that has it.
        for pause in islice(backoff(0.004, 0.2), EXTEND_TRIES):
            if not busy:
                break
            await asyncio.sleep(pause)
            gone, busy = await self._extend_once(queue, busy, lease)
            lost.update(gone)
        if busy:
            work = partial(holding.extend_in_turn, key=key_of(queue), locks=busy, lease=lease)
            with suppress(TimeoutError, RowLocked):
                await asyncio.wait_for(self.run(work, "autocommit"), EXTEND_WAIT)
        # Nobody can take over a job whose row is locked, so those that are left are still held.
        return [lock for lock in locks if lock in lost]

    async def _extend_once(
        self, queue: str, locks: Sequence[holding.Lock], lease: int
    ) -> tuple[list[holding.Lock], list[holding.Lock]]:
        work = partial(holding.extend, queue=queue, locks=locks, lease=lease)
        return await self.run(work, "urgent")

    async def amend(self, queue: str, amendments: Sequence[Amendment]) -> list[bool]:
        verb = partial(holding.amend, amendments=amendments)
        return await self.run(locking_existing(queue, verb, [False] * len(amendments)))

    async def progress(self, queue: str, job: str, token: str, data: bytes) -> bool:
        await self._trim_changes()
        work = partial(holding.progress, key=key_of(queue), name=job, token=token, data=data)
        return await self.run(work, "autocommit")

    # Jobs

    async def find(
        self,
        queue: str,
        ids: Sequence[str],
        *,
        bodies: bool,
        results: bool = False,
        watch: bool = False,
    ) -> list[StoredJob | None]:
        if not ids:
            return []
        wanted = finding.WHOLE if bodies else finding.RESULT if results else finding.SUMMARY
        level = (Watch.END if results else Watch.EVERY_CHANGE) if watch else 0
        work = partial(finding.find, key=key_of(queue), ids=ids, bodies=wanted, watch=level)
        return await self._read_settled(queue, work, level)

    async def _read_settled(self, queue: str, work: Work[Reading[T]], level: int) -> T:
        """Read, and read again once the inbox is admitted and the jobs are watched."""
        reading = await self._read(work)
        # A job has to be watched a second time only if it is merged or replaced meanwhile.
        for round in range(READ_TRIES):
            if reading.needs_admission and not round:
                await self._admit_inbox(queue)
            elif reading.unwatched:
                await self._trim_changes()
                await self._watch(queue, reading.unwatched, level)
            else:
                break
            reading = await self._read(work)
        return reading.answer

    async def _watch(self, queue: str, ids: Sequence[str], level: int) -> None:
        await self.run(locking_existing(queue, partial(changing.watch, ids=ids, level=level), None))

    async def scan(
        self,
        queue: str,
        state: State,
        *,
        task: str | None = None,
        group: str | None = None,
        sequence: str | None = None,
        cursor: str | None = None,
        limit: int = BATCH,
        reverse: bool = False,
    ) -> tuple[list[StoredJob], str | None]:
        if state in ("waiting", "scheduled"):
            await self._admit_inbox(queue)
        scan = listing.Scan(key_of(queue), state, task, group, sequence, cursor, limit, reverse)
        return await self._read(scan.run)

    async def change(self, queue: str, change: Change) -> int:
        return await self._persist(locking_existing(queue, partial(changing.apply, change), 0))

    async def move(
        self,
        queue: str,
        to: str,
        ids: Sequence[str],
        *,
        only: State,
        before: int | None = None,
        request: str = "",
    ) -> list[Moved]:
        return await self._persist(moving.Move(queue, to, ids, only, before, request).run)

    async def prune(self, queue: str, limit: int = BATCH) -> int:
        await self._trim_changes()
        pruned = await self.run(locking_existing(queue, partial(pruning.prune, limit=limit), 0))
        for _ in range(RECLAIM_ROUNDS):
            if not await self.run(partial(reclaiming.reclaim, key=key_of(queue)), "autocommit"):
                break
        return pruned

    async def export(self, queue: str, ids: Sequence[str]) -> list[JobCopy | None]:
        await self._admit_inbox(queue)
        return await self._read(lambda db: transfer.export(db, key_of(queue), ids))

    async def restore(self, queue: str, copies: Sequence[JobCopy]) -> list[bool]:
        if not copies:
            return []
        await self._admit_inbox(queue)
        return await self._persist(locking(queue, partial(transfer.restore, copies=copies)))

    # Journals and the outbox

    async def append(self, queue: str, appends: Sequence[JournalWrite]) -> list[Appended]:
        if not appends:
            return []
        await self._trim_changes()
        return await self._persist(partial(appending.append, queue=queue, writes=appends))

    async def read_journal(
        self, queue: str, reads: Sequence[JournalRead], *, watch: bool = False
    ) -> tuple[int, list[JournalPage]]:
        level = Watch.EVERY_CHANGE if watch else 0
        work = partial(journal_reading.read_journal, key=key_of(queue), reads=reads, watch=level)
        return await self._read_settled(queue, work, level)

    async def add_callbacks(self, queue: str, follows: Sequence[tuple[str, bytes]]) -> None:
        if follows:
            await self.run(locking(queue, partial(outbox.add_callbacks, callbacks=follows)))

    async def endings(self, queue: str) -> list[Ending]:
        return await self._read(lambda db: outbox.endings(db, key_of(queue)))

    async def acknowledge(self, queue: str, receipts: Sequence[str]) -> None:
        if receipts:
            await self.run(lambda db: outbox.acknowledge(db, key_of(queue), receipts), "autocommit")

    async def queues_with_callbacks(self) -> list[str]:
        return await self._read(outbox.queues_with_callbacks)

    # Queues

    async def inspect(self, queue: str) -> QueueState:
        work = partial(inspecting.inspect, key=key_of(queue))
        state, should_admit = await self._read(work)
        if should_admit:
            await self._admit_once(queue)
            state, _ = await self._read(work)
        return state

    async def groups(self, queue: str, limit: int) -> list[GroupState]:
        await self._admit_inbox(queue)
        return await self._read(lambda db: inspecting.groups(db, key_of(queue), limit))

    async def sequences(
        self, queue: str, *, names: Sequence[str] | None = None, limit: int = BATCH
    ) -> list[SequenceState]:
        await self._admit_inbox(queue)
        return await self._read(lambda db: inspecting.sequences(db, key_of(queue), names, limit))

    async def queue_stats(self, queue: str, minutes: int) -> list[Sample]:
        return await self._read(lambda db: stats.of_queue(db, key_of(queue), minutes))

    async def add_task_stats(self, queue: str, minutes: Sequence[TaskStats]) -> None:
        await self.run(lambda db: stats.add(db, key_of(queue), minutes), "autocommit")

    async def task_stats(self, queue: str, task: str, minutes: int) -> list[TaskStats]:
        return await self._read(lambda db: stats.of_task(db, key_of(queue), task, minutes))

    async def tasks_with_stats(self, queue: str) -> list[str]:
        return await self._read(lambda db: stats.tasks(db, key_of(queue)))

    async def set_paused(self, queue: str, paused: bool, duration: int | None = None) -> None:
        verb = partial(changing.set_paused, paused=paused, duration=duration)
        await self.run(locking(queue, verb))

    async def set_limits(
        self, queue: str, layer: Literal["declared", "override"], limits: Limits | None
    ) -> None:
        await self.run(locking(queue, partial(changing.set_limits, layer=layer, limits=limits)))

    async def schedules(
        self,
        queue: str,
        *,
        ids: Sequence[str] | None = None,
        due: bool = False,
        after: str = "",
    ) -> tuple[int, list[StoredSchedule]]:
        return await self._read(lambda db: schedules.read(db, key_of(queue), ids, due, after))

    async def write_schedules(self, queue: str, writes: Sequence[ScheduleWrite]) -> list[bool]:
        if not writes:
            return []
        return await self._persist(locking(queue, partial(schedules.write, writes=writes)))

    async def remove(self, queue: str) -> bool:
        return await self.run(locking(queue, pruning.remove))

    async def queues(self) -> list[str]:
        return await self._read(inspecting.queues)

    # The whole store

    async def swap(self, name: str, group: str, write: RegisterWrite | None) -> Register:
        await self._trim_changes()
        work = partial(registers.swap, name=name, group=group, write=write)
        return await self.run(work, "autocommit" if write else "read")

    async def registers(self) -> list[Register]:
        return await self._read(registers.current)

    async def diagnose(self) -> list[Finding]:
        return await self._read(_diagnose)


async def _diagnose(db: Connection) -> list[Finding]:
    schema = f"format {FORMAT}, in tables named {db.dialect.name('*')}"
    return [*await db.dialect.diagnose(db), Finding(check="schema", level="ok", message=schema)]
