"""One connection that any number of callers share, by pipelining."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, cast

import hiredis
from redis import exceptions
from redis.asyncio.connection import AbstractConnection

Argument = bytes | str | int
Command = tuple[Argument, ...]

pack_command = cast(Callable[[Command], bytes], hiredis.pack_command)

_SLOWEST = 1 << 20
"""Bytes a second: a large request gets this much more time."""
_WRITE_BUFFER = 48 << 10
"""A write this small to an idle connection never has to wait."""
_CATCH_UP = 0.25


_running: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A connection's task. It is held here, so that when an app is dropped without being closed,
    the task lives until the app's session has closed it."""
    task = asyncio.create_task(work, name="asyncqueue-redis", context=Context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


class Link:
    """Once broken it stays broken, and nothing is ever resent: callers decide that."""

    def __init__(self, connection: AbstractConnection, timeout: float) -> None:
        self.error: Exception | None = None
        self._connection = connection
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._open = False
        self._waiters: deque[tuple[asyncio.Future[Any], float]] = deque()
        self._outbox: list[bytes] = []
        self._posted = asyncio.Event()
        self._heard_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self.task = spawn(self._run())

    async def call(self, command: Command) -> Any:
        """Send a command and return its reply. Raises redis-py's errors."""
        if self.error is not None:
            raise self.error.with_traceback(None)
        packed = pack_command(command)
        reply: asyncio.Future[Any] = self._loop.create_future()
        idle = not self._waiters
        self._waiters.append((reply, self._timeout + len(packed) / _SLOWEST))
        if idle:
            self._heard_at = self._loop.time()
        if self._timer is None:
            self._arm(self._timeout)
        if idle and self._open and len(packed) < _WRITE_BUFFER:
            await self._write([packed])  # a turn of the loop sooner than the writer would
        else:
            self._outbox.append(packed)
            self._posted.set()
        return await reply

    def break_off(self, error: Exception) -> None:
        if self.error is not None:
            return
        self.error = error
        if self._timer is not None:
            self._timer.cancel()
        for reply, _ in self._waiters:
            if not reply.done():
                reply.set_exception(error)
                reply.exception()  # its caller may be gone, and needn't be told
        self._waiters.clear()
        if self.task is not asyncio.current_task():
            self.task.cancel()

    async def _run(self) -> None:
        """Connect, and then write whatever callers could not write themselves."""
        reader = transport = None
        try:
            transport = await connect(self._connection)
            self._open = True
            self._count_any_byte_as_an_answer()
            reader = asyncio.create_task(self._read(), name="asyncqueue-redis")
            while self.error is None:
                await self._posted.wait()
                self._posted.clear()
                batch, self._outbox = self._outbox, []
                await self._write(batch)
        except Exception as error:
            self.break_off(error)
        except asyncio.CancelledError:
            self.break_off(exceptions.ConnectionError("the connection was closed"))
        finally:
            if reader is not None:
                reader.cancel()
            await hang_up(self._connection, transport, reader)

    def _count_any_byte_as_an_answer(self) -> None:
        """A large reply on a slow line isn't silence, and redis-py tells only of whole replies."""
        stream: Any = getattr(self._connection, "_reader", None)
        if stream is None:
            return
        feed = stream.feed_data

        def feed_data(data: bytes) -> None:
            self._heard_at = self._loop.time()
            feed(data)

        stream.feed_data = feed_data

    async def _write(self, commands: list[bytes]) -> None:
        try:
            if not self._connection.is_connected:  # redis-py would quietly open a new one
                raise exceptions.ConnectionError("the connection was closed")
            await self._connection.send_packed_command(commands, check_health=False)
        except Exception as error:
            self.break_off(error)

    async def _read(self) -> None:
        try:
            while True:
                try:
                    value = await self._connection.read_response()
                except exceptions.ResponseError as refusal:
                    value = refusal
                if not self._waiters:
                    raise exceptions.InvalidResponse("a reply that nobody asked for")
                reply, _ = self._waiters.popleft()
                self._heard_at = self._loop.time()
                if reply.done():
                    continue
                if isinstance(value, Exception):
                    reply.set_exception(value)
                else:
                    reply.set_result(value)
                del value, reply  # a large reply needn't live until the next
        except Exception as error:
            self.break_off(error)

    def _arm(self, delay: float) -> None:
        self._timer = self._loop.call_later(delay, self._check, self._loop.time() + delay)

    def _check(self, due: float) -> None:
        """One timer watches all calls: the oldest is late if nothing has come for its allowance."""
        self._timer = None
        if not self._waiters:
            return
        now = self._loop.time()
        left = self._heard_at + self._waiters[0][1] - now
        if left > 0:
            self._arm(min(left, self._timeout))
        elif now - due > _CATCH_UP:  # this process was the slow one, and the reply may be here
            self._arm(_CATCH_UP)
        else:
            self.break_off(exceptions.TimeoutError(f"no answer in {self._timeout:g} s"))


async def connect(connection: AbstractConnection) -> asyncio.WriteTransport | None:
    """Connect, and return the transport for `hang_up`: redis-py lets go of it on any error."""
    await connection.connect()  # type: ignore[no-untyped-call]
    writer: asyncio.StreamWriter | None = getattr(connection, "_writer", None)
    return None if writer is None else writer.transport


async def hang_up(
    connection: AbstractConnection,
    transport: asyncio.WriteTransport | None,
    reader: asyncio.Task[None] | None,
) -> None:
    """Close without waiting for the peer, and see the connection's cancelled reader end."""
    with suppress(Exception):
        # A polite close waits to flush, and for TLS's farewell, which a silent peer never allows.
        if transport is not None:
            transport.abort()
    with suppress(Exception):
        await connection.disconnect(nowait=True)
    if reader is not None:
        await asyncio.gather(reader, return_exceptions=True)
