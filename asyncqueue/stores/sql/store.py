"""The store contract, met once for every SQL database."""

from __future__ import annotations

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import monotonic
from typing import Literal

from asyncqueue.errors import StoreUnavailable
from asyncqueue.stores.contract.records import (
    Added,
    Exchange,
    ExchangeResult,
    NewJob,
    QueueState,
    ScheduleWrite,
    StoredJob,
    StoredSchedule,
    StoreFormat,
)
from asyncqueue.stores.contract.store import (
    BATCH,
    FORMAT,
    Action,
    Backend,
    Listener,
    Store,
    StoreOptions,
)
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, RowLocked, T, Work, drive
from asyncqueue.stores.sql.engines.caller import CallerConnection, wrap_connection
from asyncqueue.stores.sql.schema import migrations
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.signals.polling import Read
from asyncqueue.stores.sql.signals.subscribers import Subscribers
from asyncqueue.stores.sql.verbs import exchange, reading, writing
from asyncqueue.stores.sql.verbs.locked_queue import ADMIT
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import Finding, Sample, State

Mode = Literal["read", "write", "urgent", "nowait", "autocommit", "schema"]
"""An `urgent` write waits behind no other verb. A `nowait` one raises `RowLocked` rather than wait
for a locked row. With `autocommit`, each statement on a server is a transaction of its own, so no lock
is held between round trips. A change of `schema` may take long."""

SHORT_WAIT, LONG_WAIT = 1, 6
"""Seconds for which a verb that meets `RowLocked` is tried again."""
FAIL_FAST_TIME = 3
"""Longer than callers pause between their tries."""

EXTEND_PAUSES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.1, 0.2)


class MissingSchema(StoreUnavailable):
    """The tables have gone since the store last looked. Its next verb looks again."""


class Engine(ABC):
    """Runs one store's transactions."""

    @abstractmethod
    async def run(self, work: Work[T], mode: Mode) -> T:
        """Run work in a transaction, again if it loses a race, and publish its notices."""

    @abstractmethod
    async def signal(self, listeners: Subscribers, read: Read) -> None:
        """Keep an listeners informed until cancelled."""

    @abstractmethod
    async def close(self) -> None: ...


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


class SqlStore(Store):
    def __init__(self, backend: SqlBackend) -> None:
        self._backend = backend
        self._engine = backend.engine()
        self.validate: Work[None] | None = None
        """What the backend has prepared for callers' connections."""
        self._ready = False
        self._closed = False
        self._fail_fast_until = 0.0
        self._subscribers: Subscribers | None = None
        self._signalling: asyncio.Task[None] | None = None

    async def run(self, work: Work[T], mode: Mode = "write") -> T:
        if not self._ready:
            # Looking first spares the usual start both the lock and the right to change a schema.
            check = partial(migrations.is_current, required=not self._backend.options.migrate)
            if not await self._send(check, "read"):
                await self.migrate()
            self._ready = True
        try:
            return await self._send(work, mode)
        except MissingSchema:
            self._ready = False
            raise

    async def _send(self, work: Work[T], mode: Mode) -> T:
        if self._closed:
            raise StoreUnavailable(f"the connection to {self._backend.description} was closed")
        return await self._engine.run(work, mode)

    async def _read(self, work: Work[T]) -> T:
        return await self.run(work, "read")

    async def add(self, queue: str, jobs: Sequence[NewJob]) -> list[Added]:
        if not jobs:
            return []
        # A caller's open transaction may hold one of the ids for long, and a process's enqueues
        # to a queue go out one batch at a time. So once waiting has been in vain, adds fail at
        # once for a while: their callers try again, each in its own time, and the rest get by.
        fail_fast = monotonic() < self._fail_fast_until
        # A large batch may also meet its like, which keeps its ids until it has had the queue.
        patience = 0 if fail_fast else LONG_WAIT if len(jobs) > writing.CROWD else SHORT_WAIT

        def attempt(again: bool) -> Awaitable[list[bool]]:
            return self.run(
                lambda db: writing.add(db, queue, jobs, fail_fast=fail_fast or again), "nowait"
            )

        try:
            return list(await self._outwait(attempt, patience))
        except RowLocked:
            self._fail_fast_until = monotonic() + FAIL_FAST_TIME
            raise

    async def _outwait(self, attempt: Callable[[bool], Awaitable[T]], patience: float) -> T:
        """Wait for a held row between transactions, where that ties up no lock or connection.

        It also ends a deadlock between producers at once; PostgreSQL takes a second over each.
        """
        deadline, pause = None, 0.005
        while True:
            try:
                return await attempt(deadline is not None)
            except RowLocked:
                deadline = deadline or monotonic() + patience
                if monotonic() >= deadline:
                    raise RowLocked.at(self._backend.description) from None
            pause = min(2 * pause, 0.25)
            await asyncio.sleep(random.uniform(0, pause))

    async def add_in(self, tx: object, queue: str, jobs: Sequence[NewJob]) -> list[bool]:
        db = wrap_connection(tx, self._backend.dialect, blocking=False)
        return await _add_as_caller(db, await self._backend.prepare_caller(self), queue, jobs)

    async def prepare_sync(self, tx: object) -> Callable[[str, Sequence[NewJob]], list[bool]]:
        db = wrap_connection(tx, self._backend.dialect, blocking=True)
        validate = await self._backend.prepare_caller(self)
        return lambda queue, jobs: drive(_add_as_caller(db, validate, queue, jobs))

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
        for pause in (0, *EXTEND_PAUSES):
            if not busy:
                break
            if pause:
                await asyncio.sleep(pause)
            work = partial(exchange.extend, queue=queue, locks=busy, lease=lease)
            gone, busy = await self.run(work, "urgent")
            lost.update(gone)
        # Nobody can take over a job whose row is locked, so those that are left are still held.
        return [lock for lock in locks if lock in lost]

    async def progress(self, queue: str, job: str, token: str, data: bytes) -> bool:
        return await self.run(lambda db: exchange.progress(db, queue, job, token, data))

    def listen(self, queue: str, listener: Listener, *, worker: str = "") -> Callable[[], None]:
        if self._subscribers is None:
            self._subscribers = Subscribers()
        if self._signalling is None and not self._closed:
            self._signalling = asyncio.create_task(
                self._engine.signal(self._subscribers, self._read), name="asyncqueue-sql-signals"
            )
        return self._subscribers.add(key_of(queue), listener, worker)

    async def find(
        self,
        queue: str,
        ids: Sequence[str],
        *,
        bodies: bool,
        results: bool = False,
        watch: bool = False,
    ) -> list[StoredJob | None]:
        return (
            await self._read(lambda db: reading.find(db, queue, ids, bodies or results))
            if ids
            else []
        )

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
            # Jobs in the inbox have no place in the order yet.
            pending = await self._read(lambda db: reading.has_inbox(db, queue))
            while pending:
                pending = await self.run(lambda db: writing.admit(db, queue))
        return await self._read(
            lambda db: reading.scan(db, queue, state, task, cursor, limit, reverse)
        )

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
        work = partial(writing.change, queue=queue, action=action, ids=ids, only=only, keep=keep)
        while True:
            count = await self._outwait(lambda _: self.run(work), LONG_WAIT)
            if count is not None:
                return count

    async def prune(self, queue: str, limit: int = BATCH) -> int:
        return await self.run(lambda db: writing.prune(db, queue, limit))

    async def inspect(self, queue: str) -> QueueState:
        state, arrived = await self._read(lambda db: reading.inspect(db, queue))
        if arrived > ADMIT:
            # Callers' transactions are filling a queue that no worker serves.
            await self.run(lambda db: writing.admit(db, queue))
        return state

    async def history(self, queue: str, minutes: int) -> list[Sample]:
        return await self._read(lambda db: reading.history(db, queue, minutes))

    async def set_paused(self, queue: str, paused: bool, duration: int | None = None) -> None:
        await self.run(lambda db: writing.set_paused(db, queue, paused))

    async def set_limits(
        self, queue: str, layer: Literal["declared", "override"], limits: Limits | None
    ) -> None:
        await self.run(lambda db: writing.set_limits(db, queue, layer, limits))

    async def schedules(
        self,
        queue: str,
        *,
        ids: Sequence[str] | None = None,
        due: bool = False,
        after: str = "",
    ) -> tuple[int, list[StoredSchedule]]:
        return await self._read(lambda db: reading.schedules(db, queue, ids, due, after))

    async def write_schedules(self, queue: str, writes: Sequence[ScheduleWrite]) -> list[bool]:
        if not writes:
            return []
        work = partial(writing.write_schedules, queue=queue, writes=writes)
        return await self._outwait(lambda _: self.run(work), LONG_WAIT)

    async def queues(self) -> list[str]:
        return await self._read(reading.queues)

    async def diagnose(self) -> list[Finding]:
        return await self._read(_diagnose)

    async def migrate(self, *, finish: bool = False) -> int:
        while not await self._outwait(
            lambda _: self._send(migrations.advance, "schema"), LONG_WAIT
        ):
            pass
        if finish:
            await self._send(migrations.finish, "schema")
        return (await self.format()).current

    async def format(self) -> StoreFormat:
        return await self._send(migrations.read_format, "read") or StoreFormat(FORMAT, FORMAT)

    async def close(self) -> None:
        self._closed = True
        signalling, self._signalling = self._signalling, None
        try:
            if signalling is not None:
                signalling.cancel()
                await asyncio.wait([signalling])
        finally:
            await self._engine.close()


async def _diagnose(db: Connection) -> list[Finding]:
    [(layout,)] = await db.fetch("SELECT MAX(version) FROM {layout}")
    schema = f"format {layout}, in tables named {db.dialect.name('*')}"
    return [*await db.dialect.diagnose(db), Finding(check="schema", level="ok", message=schema)]


async def _add_as_caller(
    db: CallerConnection, validate: Work[None], queue: str, jobs: Sequence[NewJob]
) -> list[bool]:
    db.notices.clear()
    await db.open()
    await validate(db)
    return await writing.add_in(db, queue, jobs)
