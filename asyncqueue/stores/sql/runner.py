"""The part of the SQL store that runs work, once the schema is there for it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from asyncqueue.errors import StoreUnavailable
from asyncqueue.stores.contract.store import FORMAT, Listener, Store
from asyncqueue.stores.sql.dialects.base import RowLocked, T, Work
from asyncqueue.stores.sql.engines.base import Engine, MissingSchema, Mode
from asyncqueue.stores.sql.notifications.subscribers import Subscribers
from asyncqueue.stores.sql.schema import migrations
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.values.backoff import backoff

SHORT_WAIT, LONG_WAIT = 1, 6
"""Seconds for which a verb that meets `RowLocked` is tried again."""


class Runner(Store):
    def __init__(self, engine: Engine, description: str, *, may_migrate: bool) -> None:
        self.validate: Work[None] | None = None
        """What the backend has prepared for callers' connections."""
        self._engine = engine
        self._description = description
        self._may_migrate = may_migrate
        self._ready = False
        self._migrating = asyncio.Lock()
        self._closed = False
        self._subscribers: Subscribers | None = None
        self._notifying: asyncio.Task[None] | None = None

    async def run(self, work: Work[T], mode: Mode = "write") -> T:
        if not self._ready:
            await self._get_ready()
        try:
            return await self._send(work, mode)
        except MissingSchema:
            self._ready = False
            raise

    async def _get_ready(self) -> None:
        # Looking first spares the usual start both the lock and the right to change a schema.
        if not await self._send(migrations.is_current, "read"):
            async with self._migrating:
                if not self._ready:
                    await self._migrate(forced=False, may_change_tables=self._may_migrate)
                self._ready = True
        self._ready = True

    async def _send(self, work: Work[T], mode: Mode) -> T:
        if self._closed:
            raise StoreUnavailable(f"the connection to {self._description} was closed")
        return await self._engine.run(work, mode)

    async def _read(self, work: Work[T]) -> T:
        return await self.run(work, "read")

    async def _outwait(self, attempt: Callable[[bool], Awaitable[T]], patience: float) -> T:
        """Wait for a locked row between transactions, where that ties up no lock or connection.

        It also ends a deadlock between producers at once; PostgreSQL takes a second over each.
        `attempt` is told whether it has been made before.
        """
        deadline, pauses = None, backoff(0.01, 0.25)
        while True:
            try:
                return await attempt(deadline is not None)
            except RowLocked:
                if deadline is not None and monotonic() >= deadline:
                    raise RowLocked.at(self._description) from None
                deadline = deadline or monotonic() + patience
            await asyncio.sleep(next(pauses))

    async def _persist(self, work: Work[T | None]) -> T:
        """Run work that may meet a locked row, or return None to be run again."""
        while (answer := await self._outwait(lambda _: self.run(work), LONG_WAIT)) is None:
            pass
        return answer

    def listen(self, queue: str, listener: Listener, *, worker: str = "") -> Callable[[], None]:
        if self._subscribers is None:
            self._subscribers = Subscribers()
        if self._notifying is None and not self._closed:
            self._notifying = asyncio.create_task(
                self._engine.notify(self._subscribers, self._read),
                name="asyncqueue-sql-notifications",
            )
        return self._subscribers.add(key_of(queue), listener, worker)

    async def migrate(self) -> int:
        await self._migrate(forced=True, may_change_tables=True)
        return FORMAT

    async def _migrate(self, *, forced: bool, may_change_tables: bool) -> None:
        migration = migrations.Migration(forced=forced, may_change_tables=may_change_tables)

        def advance(again: bool) -> Awaitable[bool]:
            return self._send(migration.advance, "schema")

        try:
            while not await self._outwait(advance, LONG_WAIT):
                pass
        except RowLocked:
            raise StoreUnavailable(
                f"{self._description}: the upgrade of the asyncqueue schema has to wait for a "
                "transaction that is using its tables, such as a backup; it goes on once that ends"
            ) from None

    async def close(self) -> None:
        self._closed = True
        notifying, self._notifying = self._notifying, None
        try:
            if notifying is not None:
                notifying.cancel()
                await asyncio.wait([notifying])
        finally:
            await self._engine.close()
