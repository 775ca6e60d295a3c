"""`memory://`: SQLite in memory. With nothing to wait for, verbs run on the caller's thread."""

from __future__ import annotations

import asyncio
import os
import sqlite3
import threading
import weakref

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.contract.store import Store, StoreOptions
from asyncqueue.stores.sql.backend import SqlBackend
from asyncqueue.stores.sql.dialects.base import T, Work
from asyncqueue.stores.sql.dialects.sqlite import Sqlite, SqliteConnection, explain
from asyncqueue.stores.sql.engines.base import Engine, Mode
from asyncqueue.stores.sql.notifications import subscribers
from asyncqueue.stores.sql.notifications.polling import Read
from asyncqueue.stores.sql.notifications.subscribers import Notice, Subscribers
from asyncqueue.stores.sql.runner import Runner
from asyncqueue.stores.sql.store import SqlStore
from asyncqueue.values import checks

# One lock for all memory stores, held across a fork so that the child's copies are whole.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


class _MemoryDialect(Sqlite):
    now = f"({Sqlite.now} + clock_offset())"
    shared = False


class MemoryBackend(SqlBackend):
    dialect: Sqlite

    def __init__(self, options: StoreOptions) -> None:
        # Nobody else could ever migrate this database.
        options = StoreOptions(prefix=options.prefix)
        super().__init__(_MemoryDialect(options.prefix), options, "memory://")
        self.place = object()
        self._offset = [0]
        self._connection: SqliteConnection | None = None

    def advance(self, ms: int) -> None:
        """Move the store's clock forward, and have its workers look at it again."""
        with _lock:
            self._offset[0] += checks.integer("ms", ms, 0, 2**53)
        for listeners in subscribers.subscribers_at(self.place):
            keys = {topic.queue_key for topic in listeners.topics.copy()}
            subscribers.publish(self.place, [Notice(key, Notification.ADDED) for key in keys])

    def transact(self, work: Work[T], mode: Mode) -> T:
        with _lock:
            if self._connection is None:
                raw = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
                offset = self._offset
                raw.create_function("clock_offset", 0, lambda: offset[0])
                weakref.finalize(self, raw.close).atexit = False
                self._connection = SqliteConnection(self.dialect, raw, self.place)
            try:
                return self._connection.transact(work, mode)
            except sqlite3.Error as error:
                raise explain(error, self.description) from None

    def open(self) -> Store:
        return SqlStore(self)

    def engine(self) -> Engine:
        return _MemoryEngine(self)

    async def prepare_caller(self, store: Runner) -> Work[None]:
        raise ConfigurationError(
            "tx= can't be used with memory://, which no other connection can reach; "
            "point the app at the database that the transaction is on"
        )


class _MemoryEngine(Engine):
    def __init__(self, backend: MemoryBackend) -> None:
        self._backend = backend

    async def run(self, work: Work[T], mode: Mode) -> T:
        await asyncio.sleep(0)  # so that a loop of verbs starves nobody, and can be cancelled
        return self._backend.transact(work, mode)

    async def notify(self, listeners: Subscribers, read: Read) -> None:
        subscribers.join(self._backend.place, listeners)
        try:
            while True:
                listeners.reset(listeners.survey()[1])
                await listeners.changed.wait()
        finally:
            subscribers.leave(self._backend.place, listeners)

    async def close(self) -> None:
        """The data stays with the backend."""
