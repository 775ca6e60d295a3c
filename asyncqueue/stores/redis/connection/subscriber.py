"""One subscribed connection that notices when it has been cut off."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from asyncqueue.logs import log
from asyncqueue.stores.redis.connection.errors import text_of
from asyncqueue.stores.redis.connection.pipeline import Command, Pipeline, spawn
from asyncqueue.values.backoff import backoff

Callback = Callable[[bytes | None], None]
"""Gets each message, and None whenever the subscription has just become live."""

_PING_INTERVAL = 2.0
_DEAF_POLL = 0.25
_DEAF_POLLS = 120
_FIRST_PAUSE = 0.02
"""Also the least, so that a server that drops each new subscriber isn't dialled in a tight loop."""


class Subscriber:
    """`dial` makes a connection; `on_silence` hears that it stopped answering."""

    def __init__(
        self,
        dial: Callable[[], Awaitable[AbstractConnection]],
        timeout: float,
        on_silence: Callable[[], None],
    ) -> None:
        self._dial = dial
        self._timeout = timeout
        self._on_silence = on_silence
        self._callbacks: dict[bytes, list[Callback]] = {}
        self._live: set[bytes] = set()
        self._changed = asyncio.Event()
        self._pipeline: Pipeline | None = None
        self._warned = False
        self._closed = False
        self._task: asyncio.Task[None] | None = None

    def listen(self, channel: bytes, callback: Callback) -> Callable[[], None]:
        self._callbacks.setdefault(channel, []).append(callback)
        if channel in self._live:
            asyncio.get_running_loop().call_soon(callback, None)
        self._changed.set()
        if not self._closed and (self._task is None or self._task.done()):
            self._task = spawn(self._run())

        def stop() -> None:
            if callback in (callbacks := self._callbacks.get(channel, [])):
                callbacks.remove(callback)
                if not callbacks:
                    del self._callbacks[channel]
                    self._changed.set()

        return stop

    def reconnect(self) -> None:
        if self._pipeline is not None:
            self._pipeline.break_off(exceptions.ConnectionError("connection replaced"))

    async def close(self) -> None:
        self._closed = True
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        pauses = backoff(_FIRST_PAUSE)
        while self._callbacks and not self._closed:
            try:
                await self._converse()
            except exceptions.TimeoutError:
                self._on_silence()
            except exceptions.ResponseError as error:
                absent = "unknown command 'subscribe'" in str(error).lower()
                if absent or isinstance(error, exceptions.NoPermissionError):
                    await self._poll_instead(error)
            except Exception:
                pass  # commands meet the same trouble, and their callers report it
            if self._live:  # the connection had worked, so this trouble is new
                pauses = backoff(_FIRST_PAUSE)
            self._live.clear()
            await asyncio.sleep(next(pauses) or _FIRST_PAUSE)

    async def _converse(self) -> None:
        """Keep the subscriptions as wanted, and PING, until the connection fails."""
        pipeline = self._pipeline = Pipeline(await self._dial(), self._timeout, self._tell)
        pipeline.task.add_done_callback(lambda _: self._changed.set())
        try:
            while True:
                self._changed.clear()
                wanted = set(self._callbacks)
                new, old = wanted - self._live, self._live - wanted
                self._live -= old
                commands: list[Command] = [(b"SUBSCRIBE", channel) for channel in new]
                commands += [(b"UNSUBSCRIBE", channel) for channel in old]
                await asyncio.gather(*map(pipeline.call, commands or [(b"PING",)]))
                self._live |= new
                for channel in new:
                    self._tell(channel, None)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PING_INTERVAL):
                        await self._changed.wait()
        finally:
            await pipeline.close()

    def _tell(self, channel: bytes, message: bytes | None) -> None:
        for callback in tuple(self._callbacks.get(channel, ())):
            callback(message)

    async def _poll_instead(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "Redis refused to subscribe, so wake-ups are replaced by polling; "
                "give the user channel rights, such as &asyncqueue:*",
                error=text_of(error),
            )
        self._live.clear()
        for _ in range(_DEAF_POLLS):
            for channel in tuple(self._callbacks):
                self._tell(channel, None)
            await asyncio.sleep(_DEAF_POLL)
