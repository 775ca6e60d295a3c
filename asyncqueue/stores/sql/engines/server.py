"""What the database servers share: how errors are explained, and how verbs reach the pool."""

from __future__ import annotations

import asyncio
import time
import weakref
from abc import abstractmethod
from collections.abc import Collection

from asyncqueue.errors import AsyncQueueError, ConfigurationError, StoreError, StoreUnavailable
from asyncqueue.stores.contract.store import Store, StoreOptions
from asyncqueue.stores.sql.backend import SqlBackend
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, T, Work
from asyncqueue.stores.sql.engines.base import Engine, Mode
from asyncqueue.stores.sql.engines.connection import Conflict, ServerConnection
from asyncqueue.stores.sql.engines.pool import Pool, PoolThread
from asyncqueue.stores.sql.engines.urls import Url
from asyncqueue.stores.sql.notifications.polling import Read, poll
from asyncqueue.stores.sql.notifications.subscribers import Subscribers
from asyncqueue.stores.sql.runner import Runner
from asyncqueue.stores.sql.store import SqlStore

POLL = (0.02, 0.25)
"""Seconds between looks for news, just after there was some and after long silence."""


class ServerBackend(SqlBackend):
    def __init__(self, dialect: Dialect, url: Url, options: StoreOptions) -> None:
        super().__init__(dialect, options, url.description)
        self.url = url
        self.place: object = (url.hosts, url.database, url.options.get("schema"), options.prefix)

    @abstractmethod
    async def connect(self) -> ServerConnection: ...

    @abstractmethod
    def classify(self, error: Exception) -> AsyncQueueError | Conflict | None:
        """What a driver's error means; None if it isn't the driver's."""

    def explain(self, error: Exception) -> AsyncQueueError | Conflict:
        if isinstance(error, AsyncQueueError):
            return error
        if isinstance(error, TimeoutError):
            return StoreUnavailable(f"{self.description} did not answer in time")
        known = self.classify(error)
        if known is None and isinstance(error, OSError | EOFError):
            return self.unreachable(error)
        return known or StoreError(
            f"{self.description}: {type(error).__name__}: {self.url.one_line(error)}"
        )

    def unreachable(self, error: Exception) -> StoreUnavailable:
        return StoreUnavailable(
            f"cannot reach {self.description} ({self.url.one_line(error)}); "
            "check the URL, and that the server is running"
        )

    def open(self) -> Store:
        return SqlStore(self)

    def engine(self) -> Engine:
        return ServerEngine(self)

    async def prepare_caller(self, store: Runner) -> Work[None]:
        if store.validate is None:
            check = await store.run(self.prepare_validation, "read")

            async def validate(db: Connection) -> None:
                try:
                    await check(db)
                except ConfigurationError:
                    store.validate = None  # the store's database may have moved to another server
                    raise

            store.validate = validate
        return store.validate

    async def identity_query(self, own: Connection) -> str:
        """A query whose answer tells the connection's database from others."""
        return self.dialect.whereabouts

    async def prepare_validation(self, own: Connection) -> Work[None]:
        sql = await self.identity_query(own)
        [home] = await own.fetch(sql)

        async def validate(db: Connection) -> None:
            [found] = await db.fetch(sql)
            if tuple(found) != tuple(home):
                elsewhere = " on another server" if found[0] == home[0] else ""
                raise ConfigurationError(
                    f"tx= is a connection to the database {found[0]!r}{elsewhere}, but the app's "
                    f"store is {self.description}; a job can join only a transaction on that "
                    "database"
                )

        return validate


class ServerEngine(Engine):
    def __init__(self, backend: ServerBackend, on_own_loop: Collection[Mode] = ()) -> None:
        """Work in the modes `on_own_loop` holds no lock between round trips, and runs on the
        store's event loop. That spares each verb two switches of thread."""
        self._backend = backend
        self._on_own_loop = on_own_loop
        self._pool: Pool | None = None
        self._thread: PoolThread | None = None

    async def run(self, work: Work[T], mode: Mode) -> T:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[T] = loop.create_future()
        if mode in self._on_own_loop:
            self._pool = self._pool or Pool(self._backend, loop)
            self._pool.start(work, mode, answer)
            return await answer
        if self._thread is None:
            self._thread = PoolThread(self._backend)
            # A store that is dropped without being closed must not leave its thread behind.
            weakref.finalize(self, self._thread.stop).atexit = False
        self._thread.start(work, mode, answer)
        return await answer

    async def notify(self, listeners: Subscribers, read: Read) -> None:
        await poll(listeners, read, self._backend.place, *POLL)

    def distrust_idle_connections(self) -> None:
        for pool in filter(None, [self._pool, self._thread]):
            pool.drop_idle()

    async def close(self) -> None:
        pool, thread, self._pool, self._thread = self._pool, self._thread, None, None
        if thread is not None:
            thread.stop()
        if pool is not None:
            await pool.close()
        deadline = time.monotonic() + 2  # a name look-up can't be interrupted
        while thread and thread.thread.is_alive() and time.monotonic() < deadline:
            await asyncio.sleep(0.001)
