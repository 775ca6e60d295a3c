"""What the database servers share: a pool, deadlines, retries, and a thread to run them on.

A transaction holds its queue's lock over several round trips. On the application's event loop, a
handler that blocked in the middle of one would stall every other worker of the queue.
"""

from __future__ import annotations

import asyncio
import random
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from typing import Any

from asyncqueue.errors import AsyncQueueError, ConfigurationError, StoreError, StoreUnavailable
from asyncqueue.stores.contract.store import StoreOptions
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, RowLocked, T, Work
from asyncqueue.stores.sql.engines.urls import Url
from asyncqueue.stores.sql.signals import subscribers
from asyncqueue.stores.sql.signals.polling import Read, poll
from asyncqueue.stores.sql.signals.subscribers import Subscribers
from asyncqueue.stores.sql.store import Engine, Mode, SqlBackend, SqlStore

ABANDONED = 5
"""Seconds after which the server ends a transaction whose client has frozen or been cut off."""
LOCK_WAIT = ABANDONED + 1
NOWAIT_MS = 10
PATIENCE = LOCK_WAIT + 2
"""Seconds that one round trip may take."""
MIGRATION_PATIENCE = 3600
POOL_SIZE = 4
"""Besides these there is one connection for renewing locks, and perhaps one that listens."""
IDLE_TIME = 30
POLL = (0.02, 0.25)


class Conflict(Exception):
    """The server chose this transaction to end a deadlock. It can simply run again."""


class ServerConnection(Connection):
    """One of the store's own connections to a server."""

    patience: float = PATIENCE
    idle_since = 0.0

    @abstractmethod
    async def begin(self, mode: Mode) -> None: ...

    @abstractmethod
    async def commit(self) -> None: ...

    @abstractmethod
    async def rollback(self) -> None: ...

    @abstractmethod
    async def close(self) -> None:
        """Hang up without waiting for the server, which rolls back whatever is open."""

    async def in_time(self, round_trip: Awaitable[T]) -> T:
        async with asyncio.timeout(self.patience):
            return await round_trip


class ServerBackend(SqlBackend):
    def __init__(self, dialect: Dialect, url: Url, options: StoreOptions) -> None:
        super().__init__(dialect, options, url.description)
        self.url = url
        self.place = (url.hosts, url.database, options.prefix)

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

    def engine(self) -> Engine:
        return ServerEngine(self)

    async def prepare_caller(self, store: SqlStore) -> Work[None]:
        if store.validate is None:
            store.validate = await store.run(self.prepare_validation, "read")
        return store.validate

    async def prepare_validation(self, own: Connection) -> Work[None]:
        [(home,)] = await own.fetch(self.dialect.whereabouts)

        async def validate(db: Connection) -> None:
            [(database,)] = await db.fetch(self.dialect.whereabouts)
            if database != home:
                raise ConfigurationError(
                    f"tx= is a connection to the database {database!r}, but the app's store is "
                    f"{self.description}; a job can join only a transaction on that database"
                )

        return validate


class ServerEngine(Engine):
    def __init__(self, backend: ServerBackend) -> None:
        self._backend = backend
        self._pool: _Pool | None = None

    async def run(self, work: Work[T], mode: Mode) -> T:
        if self._pool is None:
            self._pool = _Pool(self._backend)
            # A store that is dropped without being closed must not leave its thread behind.
            weakref.finalize(self, self._pool.stop).atexit = False
        return await asyncio.wrap_future(self._pool.submit(work, mode))

    async def signal(self, listeners: Subscribers, read: Read) -> None:
        await poll(listeners, read, self._backend.place, *POLL)

    def distrust_idle_connections(self) -> None:
        if self._pool is not None:
            self._pool.soon(self._pool.drop_idle)

    async def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.stop()
            deadline = time.monotonic() + 2  # a name look-up can't be interrupted
            while pool.thread.is_alive() and time.monotonic() < deadline:
                await asyncio.sleep(0.001)


class _Pool:
    """Apart from `submit`, `soon` and `stop`, everything here runs on the pool's own thread."""

    def __init__(self, backend: ServerBackend) -> None:
        self._backend = backend
        self._idle: list[ServerConnection] = []
        self._slots = asyncio.Semaphore(POOL_SIZE)
        self._urgent_slot = asyncio.Semaphore(1)
        self._stopped = asyncio.Event()
        self._verbs: set[asyncio.Task[Any]] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._loop = asyncio.SelectorEventLoop()
        self.thread = threading.Thread(target=self._main, name="asyncqueue-sql", daemon=True)
        self.thread.start()

    def submit(self, work: Work[T], mode: Mode) -> Future[T]:
        answer: Future[T] = Future()
        self.soon(lambda: self._start(work, mode, answer))
        return answer

    def soon(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(callback, context=Context())

    def stop(self) -> None:
        self.soon(self._stopped.set)

    def _main(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        while not self._stopped.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_TIME / 2):
                    await self._stopped.wait()
            self.drop_idle(IDLE_TIME)
        for verb in self._verbs:
            verb.cancel()
        await asyncio.gather(*self._verbs, return_exceptions=True)
        self.drop_idle()
        await asyncio.gather(*self._closing, return_exceptions=True)

    def _start(self, work: Work[T], mode: Mode, answer: Future[T]) -> None:
        # A verb whose caller gives up half-way runs on, which is cheaper than a new connection.
        def finish(verb: asyncio.Task[T]) -> None:
            self._verbs.discard(verb)
            closed = f"the connection to {self._backend.description} was closed"
            error = StoreUnavailable(closed) if verb.cancelled() else verb.exception()
            if answer.set_running_or_notify_cancel():
                answer.set_exception(error) if error else answer.set_result(verb.result())

        verb = self._loop.create_task(self._run(work, mode, answer))
        self._verbs.add(verb)
        verb.add_done_callback(finish)

    async def _run(self, work: Work[T], mode: Mode, answer: Future[T]) -> T:
        slots = self._urgent_slot if mode == "urgent" else self._slots
        description, deadline = self._backend.description, self._loop.time() + PATIENCE
        try:
            async with asyncio.timeout_at(deadline):
                await slots.acquire()
        except TimeoutError:
            raise StoreUnavailable(f"{description} did not answer in time") from None
        try:
            pause = 0.002
            while not answer.cancelled():
                try:
                    return await self._attempt(work, mode)
                except Conflict:
                    if self._loop.time() > deadline:
                        break
                pause = min(pause * 2, 0.1)
                await asyncio.sleep(random.uniform(0, pause))
            raise StoreUnavailable(f"{description} kept ending the transaction in a deadlock")
        finally:
            slots.release()

    async def _attempt(self, work: Work[T], mode: Mode) -> T:
        connection: ServerConnection | None = None
        try:
            connection = await self._begin(mode)
            result = await work(connection)
            await connection.commit()
        except BaseException as error:
            explained = self._backend.explain(error) if isinstance(error, Exception) else error
            if connection is not None and isinstance(explained, RowLocked) and mode != "schema":
                await self._salvage(connection)
            else:
                self._discard([] if connection is None else [connection])
                if isinstance(explained, StoreUnavailable):
                    self.drop_idle()  # or each of them would cost a timeout of its own
            if explained is error:
                raise
            raise explained from None
        subscribers.publish(self._backend.place, connection.notices)
        self._keep(connection)
        return result

    def _keep(self, connection: ServerConnection) -> None:
        connection.idle_since = self._loop.time()
        self._idle.append(connection)

    async def _salvage(self, connection: ServerConnection) -> None:
        try:
            await connection.rollback()
        except BaseException as error:
            self._discard([connection])
            if not isinstance(error, Exception):
                raise
        else:
            self._keep(connection)

    async def _begin(self, mode: Mode) -> ServerConnection:
        while True:
            if reused := bool(self._idle):
                connection = self._idle.pop()
            else:
                async with asyncio.timeout(PATIENCE):
                    connection = await self._backend.connect()
            connection.notices, connection.patience = [], PATIENCE
            try:
                await connection.begin(mode)
            except BaseException as error:
                self._discard([connection])
                # A connection that the server closed while it was idle is no outage.
                if not reused or isinstance(error, TimeoutError | asyncio.CancelledError):
                    raise
            else:
                connection.patience = MIGRATION_PATIENCE if mode == "schema" else PATIENCE
                return connection

    def drop_idle(self, for_longer_than: float = -1) -> None:
        limit = self._loop.time() - for_longer_than
        self._discard([connection for connection in self._idle if connection.idle_since < limit])
        self._idle = [connection for connection in self._idle if connection.idle_since >= limit]

    def _discard(self, connections: Sequence[ServerConnection]) -> None:
        for connection in connections:
            task = self._loop.create_task(connection.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
