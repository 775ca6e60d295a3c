"""A server's connections on one event loop, and the tries that a verb gets on them.

Unlike a driver's own pool, it reserves a connection for renewing locks, and drops all its idle
connections when one finds the server gone. Without either, a worker could lose its leases.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, Protocol

from asyncqueue.errors import AsyncQueueError, StoreUnavailable
from asyncqueue.stores.loop_thread import LoopThread
from asyncqueue.stores.sql.dialects.base import RowLocked, T, Work
from asyncqueue.stores.sql.engines.base import Mode
from asyncqueue.stores.sql.engines.connection import (
    ABANDONED,
    MIGRATION_PATIENCE,
    PATIENCE,
    Conflict,
    ServerConnection,
)
from asyncqueue.stores.sql.notifications import subscribers
from asyncqueue.values.backoff import backoff

POOL_SIZE = 4
"""Besides these there is one connection for renewing locks, and perhaps one that listens."""
IDLE_TIME = 30
"""Seconds after which an unused connection is closed."""


class Server(Protocol):
    """What a pool needs of its backend."""

    description: str
    place: object

    async def connect(self) -> ServerConnection: ...

    def explain(self, error: Exception) -> AsyncQueueError | Conflict: ...


class _Stale(Exception):
    """The server had closed a connection while it was idle, which is no outage."""


class Pool:
    def __init__(self, backend: Server, loop: asyncio.AbstractEventLoop) -> None:
        self._backend = backend
        self._loop = loop
        self._idle: list[ServerConnection] = []
        self._slots = asyncio.Semaphore(POOL_SIZE)
        self._urgent_slot = asyncio.Semaphore(1)
        self._verbs: set[asyncio.Task[None]] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._idle_timer: asyncio.TimerHandle | None = None

    def start(self, work: Work[T], mode: Mode, answer: asyncio.Future[T]) -> None:
        """Run a verb, and then resolve `answer`, which may belong to another loop."""

        def finish(verb: asyncio.Task[None]) -> None:
            self._verbs.remove(verb)
            if verb.cancelled():
                closed = f"the connection to {self._backend.description} was closed"
                self._reply(answer, answer.set_exception, StoreUnavailable(closed))
            elif error := verb.exception():
                self._reply(answer, answer.set_exception, error)

        # A verb whose caller gives up half-way runs on, which is cheaper than a new connection.
        # Without the caller's context, no error tracker ties its statements to a job.
        verb = self._loop.create_task(self._run(work, mode, answer), context=Context())
        self._verbs.add(verb)
        verb.add_done_callback(finish)

    async def close(self) -> None:
        for verb in self._verbs:
            verb.cancel()
        await asyncio.gather(*self._verbs, return_exceptions=True)
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self.drop_idle()
        await asyncio.gather(*self._closing, return_exceptions=True)

    def _reply(
        self, answer: asyncio.Future[Any], setter: Callable[[Any], None], value: object
    ) -> None:
        def resolve() -> None:
            if not answer.cancelled():
                setter(value)

        if answer.get_loop() is self._loop:
            resolve()
        else:
            _call_soon(answer.get_loop(), resolve)

    async def _run(self, work: Work[T], mode: Mode, answer: asyncio.Future[T]) -> None:
        slots = self._urgent_slot if mode in ("urgent", "urgent call") else self._slots
        description, deadline = self._backend.description, self._loop.time() + PATIENCE
        try:
            async with asyncio.timeout_at(deadline if slots.locked() else None):
                await slots.acquire()
        except TimeoutError:
            raise StoreUnavailable(f"{description} did not answer in time") from None
        try:
            pauses, began = backoff(0.002, 0.1), self._loop.time()
            while not answer.cancelled():
                # One stall would be over by now, and short waits may never get a busy lock.
                waits_long = mode != "schema" and self._loop.time() > began + ABANDONED
                try:
                    result = await self._attempt(work, mode, waits_long=waits_long)
                except _Stale:
                    pass
                except Conflict as conflict:
                    if self._loop.time() > deadline:
                        raise conflict.__cause__ or StoreUnavailable(
                            f"{description} kept ending the transaction in a deadlock"
                        ) from None
                    await asyncio.sleep(next(pauses))
                else:
                    self._reply(answer, answer.set_result, result)
                    return
        finally:
            slots.release()

    async def _attempt(self, work: Work[T], mode: Mode, *, waits_long: bool = False) -> T:
        connection = self._take_idle()
        reused = connection is not None
        try:
            if connection is None:
                async with asyncio.timeout(PATIENCE):
                    connection = await self._backend.connect()
            connection.prepare(waits_long=waits_long)
            await connection.begin(mode)
            if mode == "schema":
                connection.patience = MIGRATION_PATIENCE
            result = await work(connection)
            await connection.commit()
        except BaseException as error:
            explained = self._backend.explain(error) if isinstance(error, Exception) else error
            if connection is not None and isinstance(explained, RowLocked) and mode != "schema":
                try_again = connection.may_wait and not waits_long and explained is not error
                await self._salvage(connection)
                if try_again:
                    raise Conflict from explained
            else:
                self._discard([] if connection is None else [connection])
                if isinstance(explained, StoreUnavailable):
                    self.drop_idle()  # or each of them would cost a timeout of its own
                    if reused and connection and _was_stale(connection, mode, error):
                        raise _Stale from None
            if explained is error:
                raise
            raise explained from None
        subscribers.publish(self._backend.place, connection.notices)
        self._keep(connection)
        return result

    def _take_idle(self) -> ServerConnection | None:
        while self._idle:
            connection = self._idle.pop()
            if not connection.is_closed():
                return connection
            self._discard([connection])
        return None

    def _keep(self, connection: ServerConnection) -> None:
        connection.idle_since = self._loop.time()
        self._idle.append(connection)
        self._idle_timer = self._idle_timer or self._close_unused_later()

    def _close_unused_later(self) -> asyncio.TimerHandle:
        def close_unused() -> None:
            self.drop_idle(IDLE_TIME)
            self._idle_timer = self._close_unused_later() if self._idle else None

        return self._loop.call_later(IDLE_TIME / 2, close_unused)

    async def _salvage(self, connection: ServerConnection) -> None:
        try:
            await connection.rollback()
        except BaseException as error:
            self._discard([connection])
            if not isinstance(error, Exception):
                raise
        else:
            self._keep(connection)

    def drop_idle(self, for_longer_than: float = -1) -> None:
        limit = self._loop.time() - for_longer_than
        self._discard([connection for connection in self._idle if connection.idle_since < limit])
        self._idle = [connection for connection in self._idle if connection.idle_since >= limit]

    def _discard(self, connections: Sequence[ServerConnection]) -> None:
        for connection in connections:
            task = self._loop.create_task(connection.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


class PoolThread:
    """A pool on a thread of its own.

    A transaction holds its queue's lock over several round trips. On the application's event loop,
    a handler that blocked in the middle of one would stall every other worker of the queue.
    """

    def __init__(self, backend: Server) -> None:
        self.thread = LoopThread("asyncqueue-sql", asyncio.SelectorEventLoop)
        self._pool = Pool(backend, self.thread.loop)
        self._stopped = asyncio.Event()
        self.thread.start(self._main)

    def start(self, work: Work[T], mode: Mode, answer: asyncio.Future[T]) -> None:
        _call_soon(self.thread.loop, partial(self._pool.start, work, mode, answer))

    def drop_idle(self) -> None:
        _call_soon(self.thread.loop, self._pool.drop_idle)

    def stop(self) -> None:
        _call_soon(self.thread.loop, self._stopped.set)

    def _main(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.thread.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._stopped.wait()
        await self._pool.close()


def _was_stale(connection: ServerConnection, mode: Mode, error: BaseException) -> bool:
    """Whether a connection broke on its first round trip, and that is safe to send again."""
    if connection.answered or isinstance(error, TimeoutError | AsyncQueueError):
        return False
    return mode != "autocommit" or connection.called


def _call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # the loop has ended
        loop.call_soon_threadsafe(callback, context=Context())
