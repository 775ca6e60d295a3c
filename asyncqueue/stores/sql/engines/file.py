"""A SQLite file, shared by any number of processes. Each store works it from one thread."""

from __future__ import annotations

import asyncio
import os
import queue
import sqlite3
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from asyncqueue.errors import ConfigurationError, StoreUnavailable
from asyncqueue.stores.contract.store import Store, StoreOptions
from asyncqueue.stores.sql.backend import SqlBackend
from asyncqueue.stores.sql.dialects.base import Connection, T, Work
from asyncqueue.stores.sql.dialects.sqlite import Busy, Sqlite, SqliteConnection, explain
from asyncqueue.stores.sql.engines import sqlite_options
from asyncqueue.stores.sql.engines.base import Engine, Mode
from asyncqueue.stores.sql.notifications.polling import Read, poll
from asyncqueue.stores.sql.notifications.subscribers import Subscribers
from asyncqueue.stores.sql.runner import Runner
from asyncqueue.stores.sql.schema import migrations
from asyncqueue.stores.sql.store import SqlStore
from asyncqueue.stores.sql.verbs.adding import Aside

POLL = 0.05
LOCK_PATIENCE = 60.0
"""A write lock that is held for longer than this counts as an outage."""


class FileBackend(SqlBackend):
    dialect: Sqlite

    def __init__(self, path: str, query: str, options: StoreOptions) -> None:
        self.pragmas = sqlite_options.pragmas(query)
        self.path = os.path.abspath(path)
        super().__init__(Sqlite(options.prefix), options, f"sqlite:///{self.path}")
        self.place = (os.path.realpath(self.path), options.prefix)

    def open(self) -> Store:
        return SqlStore(self)

    def engine(self) -> Engine:
        return _FileEngine(self)

    async def prepare_caller(self, store: Runner) -> Work[None]:
        return self._validate

    async def _validate(self, db: Connection) -> None:
        path = (await db.fetch(self.dialect.whereabouts))[0][2]
        if not path or os.path.realpath(path) != self.place[0]:
            raise ConfigurationError(
                f"tx= is a connection to {path or 'a database in memory'}, but the app's store is "
                f"{self.description}; a job can join only a transaction on the same file"
            )
        # SQLite waits for the write lock only in a transaction that hasn't read yet. After our
        # reads, any worker's write would fail the insert with "database is locked".
        try:
            await db.execute("DELETE FROM {format} WHERE 0")
        except Exception as error:
            if "no such table" not in str(error):
                raise
        # The caller may hold the write lock, so only its own connection can create the tables.
        if not await migrations.is_current(db):
            migrate = partial(migrations.on_first_use, may_change_tables=self.options.migrate)
            await _atomically(db, migrate)

    async def run_aside(self, caller: Connection, work: Work[Any], own: Aside) -> Any:
        # The caller holds the write lock, and with it every queue.
        return await _atomically(caller, work)


async def _atomically(db: Connection, work: Work[T]) -> T:
    """A savepoint works even where the caller's driver has begun no transaction yet."""
    await db.execute("SAVEPOINT asyncqueue")
    try:
        return await work(db)
    except Exception:
        await db.execute("ROLLBACK TO asyncqueue")
        raise
    finally:
        await db.execute("RELEASE asyncqueue")


@dataclass(slots=True)
class _Request:
    work: Work[Any]
    mode: Mode
    future: asyncio.Future[Any]
    deadline: float


class _FileEngine(Engine):
    def __init__(self, backend: FileBackend) -> None:
        self._backend = backend
        self._thread: _Thread | None = None

    async def run(self, work: Work[T], mode: Mode) -> T:
        if self._thread is None:
            self._thread = _Thread(self._backend)
            # A store that is dropped without being closed must not leave its thread behind.
            weakref.finalize(self, self._thread.stop).atexit = False
            self._thread.start()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._thread.inbox.put(_Request(work, mode, future, time.monotonic() + LOCK_PATIENCE))
        return await future

    async def notify(self, listeners: Subscribers, read: Read) -> None:
        await poll(listeners, read, self._backend.place, POLL, POLL)

    async def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.stop()
            while thread.is_alive():
                await asyncio.sleep(0.001)


class _Thread(threading.Thread):
    """Runs each transaction in one go. One that meets a lock steps aside, so reads go on."""

    def __init__(self, backend: FileBackend) -> None:
        super().__init__(name="asyncqueue-sqlite", daemon=True)
        self.inbox: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._backend = backend
        self._connection: SqliteConnection | None = None
        self._pending: deque[_Request] = deque()
        self._blocked: list[_Request] = []
        self._stopping = False
        self.busy = threading.Lock()

    def stop(self) -> None:
        self.inbox.put(None)

    def run(self) -> None:
        with _threads_lock:
            _threads.add(self)
        try:
            self._serve()
        finally:
            with self.busy:
                self.disconnect()
            with _threads_lock:
                _threads.discard(self)
            closed = f"the connection to {self._backend.description} was closed"
            for request in (*self._blocked, *self._pending):
                _answer(request, None, StoreUnavailable(closed))

    def _serve(self) -> None:
        retry_at = blocked_at = 0.0
        while not self._stopping:
            now = time.monotonic()
            if self._blocked and now >= retry_at:
                # Behind the others, or a long line of blocked writes would starve the reads.
                self._pending.extend(self._blocked)
                self._blocked.clear()
            if self._pending:
                self._receive(0)
            else:
                self._receive(retry_at - now if self._blocked else None)
            if not self._pending or self._stopping:
                continue
            request = self._pending.popleft()
            if request.future.cancelled():
                continue
            if self._blocked and request.mode != "read":
                self._blocked.append(request)
            elif not self._attempt(request):
                self._blocked.append(request)
                blocked_at = blocked_at or now
                # Quick at first, to get in between the transactions of a busy neighbour.
                retry_at = now + min(0.02, 0.0005 + (now - blocked_at) / 100)
            elif request.mode != "read":
                blocked_at = 0.0

    def _receive(self, timeout: float | None) -> None:
        with suppress(queue.Empty):
            while (request := self.inbox.get(timeout != 0, timeout)) is not None:
                if request.mode == "urgent":
                    self._pending.appendleft(request)
                else:
                    self._pending.append(request)
                timeout = 0
            self._stopping = True

    def _attempt(self, request: _Request) -> bool:
        description = self._backend.description
        try:
            with self.busy:
                try:
                    result = self._connect().transact(request.work, request.mode)
                except sqlite3.Error as error:
                    raise explain(error, description) from None
        except Busy:
            if time.monotonic() < request.deadline:
                return False
            stuck = f"another connection has kept {description} locked for {LOCK_PATIENCE:.0f} s"
            _answer(request, None, StoreUnavailable(stuck))
        except Exception as error:
            _answer(request, None, error)
        else:
            _answer(request, result, None)
        return True

    def _connect(self) -> SqliteConnection:
        if self._connection is None:
            backend = self._backend
            path = os.path.realpath(backend.path)
            sqlite_options.create_private(path)
            raw = sqlite3.connect(
                backend.path,
                timeout=0,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=256,
            )
            try:
                raw.executescript(backend.pragmas)
                sqlite_options.make_private(raw, path, backend.dialect.prefix)
            except sqlite3.Error:
                raw.close()
                raise
            self._connection = SqliteConnection(backend.dialect, raw, backend.place)
        return self._connection

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.raw.close()


def _answer(request: _Request, result: object, error: Exception | None) -> None:
    with suppress(RuntimeError):  # the caller's loop has been closed
        request.future.get_loop().call_soon_threadsafe(_resolve, request.future, result, error)


def _resolve(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if not future.done():
        future.set_result(result) if error is None else future.set_exception(error)


# SQLite remembers which file locks its process holds, and a forked child inherits that memory but
# not the locks. The parent could then delete a log that the child is writing to. So connections
# are closed before a fork, and reopen on their next use.
_threads: set[_Thread] = set()
_threads_lock = threading.Lock()


def _before_fork() -> None:
    _threads_lock.acquire()
    for thread in _threads:
        thread.busy.acquire()
        thread.disconnect()


def _after_fork(*, in_child: bool) -> None:
    for thread in _threads:
        thread.busy.release()
    if in_child:
        _threads.clear()
    _threads_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
