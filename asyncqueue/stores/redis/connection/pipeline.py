"""One connection that any number of callers share, by pipelining."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, cast

import hiredis
import redis
from redis import exceptions
from redis.asyncio.connection import AbstractConnection, DefaultParser

from asyncqueue.errors import ConfigurationError

Argument = bytes | str | int
Command = tuple[Argument, ...]

_pack = cast(Callable[[Command], bytes], hiredis.pack_command)

_SLOWEST = 1 << 20
"""Bytes a second: a large request gets this much more time."""
_CATCH_UP = 0.25

_running: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A connection's task. It is held here, so that when an app is dropped without being closed,
    the task lives until the app's session has closed it. It never starts eagerly, whatever the
    loop's task factory, so its owner has it before it runs."""
    task = asyncio.Task(work, name="asyncqueue-redis", context=Context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


def _transport_of(connection: AbstractConnection) -> asyncio.WriteTransport:
    """redis-py has no public way to its transport, so a release may move it."""
    writer = getattr(connection, "_writer", None)
    if not isinstance(writer, asyncio.StreamWriter):
        raise ConfigurationError(
            f"asyncqueue can't take over a connection of redis-py {redis.__version__}; "
            "upgrade asyncqueue, or install an earlier redis-py"
        )
    return writer.transport


class Pipeline(asyncio.Protocol):
    """Once broken it stays broken, and nothing is ever resent: callers decide that.

    redis-py connects and logs in. The pipeline then takes over the transport, and feeds hiredis
    itself, because redis-py's streams can't tell a slow reply from silence.

    A subscribed pipeline gives `on_message` each channel and message.
    """

    def __init__(
        self,
        connection: AbstractConnection,
        timeout: float,
        on_message: Callable[[bytes, bytes], None] | None = None,
    ) -> None:
        self.error: Exception | None = None
        self._timeout = timeout
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._replies = hiredis.Reader(
            protocolError=exceptions.InvalidResponse, replyError=DefaultParser.parse_error
        )
        self._transport: asyncio.WriteTransport | None = None
        self._unsent: list[bytes] = []
        self._waiters: deque[tuple[asyncio.Future[Any], float]] = deque()
        self._heard_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self.task = spawn(self._hold(connection))

    def call(self, command: Command) -> asyncio.Future[Any]:
        """Send a command. The future has its reply, or one of redis-py's errors."""
        if self._transport is not None and self._transport.is_closing():
            self.connection_lost(None)
        if self.error is not None:
            raise self.error.with_traceback(None)
        packed = _pack(command)
        if self._transport is None:
            self._unsent.append(packed)
        else:
            self._transport.write(packed)
        if not self._waiters:
            self._heard_at = self._loop.time()
        if self._timer is None:
            self._arm(self._timeout)
        reply = self._loop.create_future()
        self._waiters.append((reply, self._timeout + len(packed) / _SLOWEST))
        return reply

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
        # A polite close waits to flush, and for TLS's farewell, which a silent peer never allows.
        if self._transport is not None:
            with suppress(Exception):
                self._transport.abort()
        if self.task is not asyncio.current_task(self._loop):
            self.task.cancel()

    async def close(self) -> None:
        self.connection_lost(None)
        await asyncio.wait([self.task])

    def data_received(self, data: bytes) -> None:
        self._heard_at = self._loop.time()
        try:
            self._replies.feed(data)
            while self.error is None and (value := self._replies.gets()) is not False:
                self._deliver(value)
        except Exception as error:
            self.break_off(error)

    def connection_lost(self, exc: Exception | None) -> None:
        self.break_off(exceptions.ConnectionError(str(exc or "the connection was closed")))

    def _deliver(self, value: Any) -> None:
        if self._on_message and isinstance(value, list) and value[0] == b"message":
            self._on_message(value[1], value[2])
        elif isinstance(value, exceptions.ConnectionError):  # such as LOADING or NOAUTH
            raise value
        elif not self._waiters:
            raise exceptions.InvalidResponse("a reply that nobody asked for")
        elif not (reply := self._waiters.popleft()[0]).done():
            if isinstance(value, Exception):
                reply.set_exception(value)
            else:
                reply.set_result(value)

    async def _hold(self, connection: AbstractConnection) -> None:
        """Connect, and keep the connection until the pipeline breaks."""
        try:
            await connection.connect()  # type: ignore[no-untyped-call]
            if self.error is None:  # redis-py can swallow a cancellation
                self._transport = _transport_of(connection)
                self._transport.set_protocol(self)
                self._transport.write(b"".join(self._unsent))
                self._unsent.clear()
                await self._loop.create_future()
        except Exception as error:
            self.break_off(error)
        except asyncio.CancelledError:
            self.connection_lost(None)
        finally:
            with suppress(Exception):
                await connection.disconnect(nowait=True)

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
