"""The store contract, met once for every SQL database."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Sequence
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, Literal

from asyncqueue.stores.contract.journal import (
    Append,
    Appended,
    Ending,
    Handover,
    JournalPage,
    JournalRead,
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
    StoredJob,
    StoredSchedule,
    TaskStats,
)
from asyncqueue.stores.contract.registers import Register, RegisterWrite
from asyncqueue.stores.contract.store import (
    BATCH,
    Action,
    Backend,
    BlockingWrites,
    Store,
    StoreOptions,
)
from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, RowLocked, Work, drive
from asyncqueue.stores.sql.engines.base import Engine
from asyncqueue.stores.sql.engines.caller import CallerConnection, wrap_connection
from asyncqueue.stores.sql.runner import LONG_WAIT, SHORT_WAIT, Runner
from asyncqueue.stores.sql.schema import migrations
from asyncqueue.stores.sql.schema.rows import Watch
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.verbs import (
    adding,
    changes,
    changing,
    exchange,
    finding,
    holding,
    inspecting,
    journal,
    journal_reading,
    listing,
    outbox,
    pruning,
    registers,
    schedules,
    task_history,
    transaction,
    transfer,
)
from asyncqueue.stores.sql.verbs.transaction import locking, locking_existing
from asyncqueue.values.backoff import backoff
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import Finding, Sample, State

FAIL_FAST_TIME = 3
"""Longer than callers pause between their tries."""
EXTEND_TRIES = 9
WATCH_TRIES = 3
TRIM_INTERVAL = 30


class SqlBackend(Backend):
    def __init__(self, dialect: Dialect, options: StoreOptions, description: str) -> None:
        self.dialect = dialect
        self.options = options
        self.description = description

    def open(self) -> Store:
        return SqlStore(self)

    def migration_sql(self, since: int = 0) -> str:
        return "".join(f"{text};\n\n" for text in migrations.statements(self.dialect, since))[:-1]

    @abstractmethod
    def engine(self) -> Engine: ...

    @abstractmethod
    async def prepare_caller(self, store: SqlStore) -> Work[None]:
        """What checks a caller's connection, and makes it fit to add jobs with."""

    async def run_aside(self, caller: Connection, work: Work[Any], own: adding.Aside) -> None:
        """Run work that locks a queue, while the `caller`'s transaction stays open."""
        await own(work)


class SqlStore(Runner):
    def __init__(self, backend: SqlBackend) -> None:
        super().__init__(backend.engine(), backend.description, may_migrate=backend.options.migrate)
        self._backend = backend
        self.validate: Work[None] | None = None
        """What the backend has prepared for callers' connections."""
        self._fail_fast_until = 0.0
        self._trim_at = monotonic() + TRIM_INTERVAL

    async def _admit_inbox(self, queue: str) -> None:
        """Give every job its place in the order, and its key."""
        pending = await self._read(lambda db: transaction.has_inbox(db, key_of(queue)))
        while pending:
            pending = await self.run(locking(queue, transaction.inbox_pending))

    async def _trim_changes(self) -> None:
        """Every verb that makes the log of changes grow calls this."""
        if monotonic() >= self._trim_at:
            self._trim_at = monotonic() + TRIM_INTERVAL
            await self.run(changes.trim, "autocommit")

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
            work = partial(adding.add, queue=queue, jobs=jobs, again=again or fail_fast)
            return self.run(work, "nowait")

        try:
            return await self._outwait(attempt, patience)
        except RowLocked:
            self._fail_fast_until = monotonic() + FAIL_FAST_TIME
            raise

    async def add_in(self, tx: object, queue: str, jobs: Sequence[NewJob]) -> list[bool]:
        db = wrap_connection(tx, self._backend.dialect, blocking=False)
        validate = await self._backend.prepare_caller(self)
        return await self._add_as_caller(db, validate, self.run, queue, jobs)

    async def prepare_sync(self, tx: object) -> BlockingWrites:
        db = wrap_connection(tx, self._backend.dialect, blocking=True)
        validate = await self._backend.prepare_caller(self)
        loop = asyncio.get_running_loop()

        async def run(work: Work[Any]) -> None:
            asyncio.run_coroutine_threadsafe(self.run(work), loop).result()

        def unwritten(queue: str, writes: object) -> Any:
            raise NotImplementedError

        return BlockingWrites(
            lambda queue, jobs: drive(self._add_as_caller(db, validate, run, queue, jobs)),
            unwritten,
            unwritten,
        )

    async def _add_as_caller(
        self,
        db: CallerConnection,
        validate: Work[None],
        run: adding.Aside,
        queue: str,
        jobs: Sequence[NewJob],
    ) -> list[bool]:
        db.notices.clear()
        await db.open()
        await validate(db)
        return await adding.add_in(db, queue, jobs, partial(self._backend.run_aside, db, own=run))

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
            work = partial(holding.extend, queue=queue, locks=busy, lease=lease)
            gone, busy = await self.run(work, "urgent")
            lost.update(gone)
        # Nobody can take over a job whose row is locked, so those that are left are still held.
        return [lock for lock in locks if lock in lost]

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
        found = await self._read(work)
        # More than one round is needed only if a job is absorbed or replaced meanwhile.
        for _ in range(WATCH_TRIES):
            if found.unresolved:
                await self._admit_inbox(queue)
            elif found.unwatched:
                await self._trim_changes()
                await self._watch(queue, found.unwatched, level)
            else:
                break
            found = await self._read(work)
        return found.jobs

    async def _watch(self, queue: str, ids: Sequence[str], level: int) -> None:
        await self.run(locking_existing(queue, partial(changing.watch, ids=ids, level=level), None))

    async def scan(
        self,
        queue: str,
        state: State,
        *,
        task: str | None = None,
        group: str | None = None,
        cursor: str | None = None,
        limit: int = BATCH,
        reverse: bool = False,
    ) -> tuple[list[StoredJob], str | None]:
        if state in ("waiting", "scheduled"):
            await self._admit_inbox(queue)
        scan = listing.Scan(key_of(queue), state, task, group, cursor, limit, reverse)
        return await self._read(scan.run)

    async def change(
        self,
        queue: str,
        action: Action,
        ids: Sequence[str],
        *,
        only: State | None = None,
        keep: int | None = None,
        request: str = "",
    ) -> int:
        verb = partial(
            changing.change, action=action, ids=ids, only=only, keep=keep, request=request
        )
        return await self._persist(locking_existing(queue, verb, 0))

    async def prune(self, queue: str, limit: int = BATCH) -> int:
        await self._trim_changes()
        return await self.run(locking_existing(queue, partial(pruning.prune, limit=limit), 0))

    async def export(self, queue: str, ids: Sequence[str]) -> list[JobCopy | None]:
        await self._admit_inbox(queue)
        return await self._read(lambda db: transfer.export(db, key_of(queue), ids))

    async def restore(self, queue: str, copies: Sequence[JobCopy]) -> list[bool]:
        if not copies:
            return []
        await self._admit_inbox(queue)
        return await self._persist(locking(queue, partial(transfer.restore, copies=copies)))

    async def hand_over(self, queue: str, handovers: Sequence[Handover]) -> list[bool]:
        verb = partial(transfer.hand_over, handovers=handovers)
        return await self._persist(locking_existing(queue, verb, [False] * len(handovers)))

    # Journals and the outbox

    async def append(self, queue: str, appends: Sequence[Append]) -> list[Appended]:
        missing: list[Appended] = ["missing"] * len(appends)
        verb = partial(journal.append, appends=appends)
        return await self.run(locking_existing(queue, verb, missing))

    async def read_journal(
        self, queue: str, reads: Sequence[JournalRead]
    ) -> tuple[int, list[JournalPage]]:
        return await self._read(lambda db: journal_reading.read_journal(db, key_of(queue), reads))

    async def add_callbacks(self, queue: str, follows: Sequence[tuple[str, bytes]]) -> None:
        if follows:
            await self.run(locking(queue, partial(outbox.follow, follows=follows)))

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
            await self.run(locking(queue, transaction.inbox_pending))
            state, _ = await self._read(work)
        return state

    async def groups(self, queue: str, limit: int) -> list[GroupState]:
        await self._admit_inbox(queue)
        return await self._read(lambda db: inspecting.groups(db, key_of(queue), limit))

    async def queue_stats(self, queue: str, minutes: int) -> list[Sample]:
        return await self._read(lambda db: inspecting.history(db, key_of(queue), minutes))

    async def add_task_stats(self, queue: str, tallies: Sequence[TaskStats]) -> None:
        await self.run(lambda db: task_history.add(db, key_of(queue), tallies), "autocommit")

    async def task_stats(self, queue: str, task: str, minutes: int) -> list[TaskStats]:
        return await self._read(lambda db: task_history.read(db, key_of(queue), task, minutes))

    async def tasks_with_stats(self, queue: str) -> list[str]:
        return await self._read(lambda db: task_history.tasks(db, key_of(queue)))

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
    [(layout,)] = await db.fetch("SELECT MAX(version) FROM {layout}")
    schema = f"format {layout}, in tables named {db.dialect.name('*')}"
    return [*await db.dialect.diagnose(db), Finding(check="schema", level="ok", message=schema)]
