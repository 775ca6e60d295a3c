"""One subscribed connection that notices when it has been cut off."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from asyncqueue.logs import log
from asyncqueue.stores.redis.faults import text_of
from asyncqueue.stores.redis.link import connect, hang_up, pack_command, spawn

Callback = Callable[[bytes | None], None]
"""Gets each message, and None whenever the subscription has just become live."""

_PING_INTERVAL = 2.0
_MISSED_PINGS = 2
_DEAF_POLL = 0.25
_DEAF_POLLS = 120
_LONGEST_PAUSE = 1.0


class Listener:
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
        self._unanswered = 0
        self._restart = False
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
        self._restart = True
        self._changed.set()

    async def close(self) -> None:
        self._closed = True
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        pause = 0.0
        while self._callbacks and not self._closed:
            try:
                await self._converse()
            except TimeoutError:
                self._on_silence()
            except exceptions.ResponseError as error:
                absent = "unknown command 'subscribe'" in str(error).lower()
                if absent or isinstance(error, exceptions.NoPermissionError):
                    await self._poll_instead(error)
            except Exception:
                pass  # commands meet the same trouble, and their callers report it
            pause = 0.02 if self._live else min(pause * 2 + 0.02, _LONGEST_PAUSE)
            self._live.clear()
            await asyncio.sleep(pause)

    async def _converse(self) -> None:
        """Keep the subscriptions as wanted, and PING, until the connection fails."""
        self._restart, self._unanswered = False, 0
        connection, transport, reader, timer = await self._dial(), None, None, None
        loop, asked = asyncio.get_running_loop(), set[bytes]()
        try:
            async with asyncio.timeout(self._timeout):
                transport = await connect(connection)
            reader = asyncio.create_task(self._read(connection), name="asyncqueue-redis")
            reader.add_done_callback(lambda _: self._changed.set())
            ping_at = loop.time() + _PING_INTERVAL
            while not (reader.done() or self._restart or self._closed):
                self._changed.clear()
                wanted = set(self._callbacks)
                commands = [pack_command((b"SUBSCRIBE", name)) for name in wanted - asked]
                commands += [pack_command((b"UNSUBSCRIBE", name)) for name in asked - wanted]
                self._live &= wanted
                asked = wanted
                if loop.time() >= ping_at:
                    # Counted rather than timed, so that a blocked event loop isn't silence.
                    if self._unanswered >= _MISSED_PINGS:
                        raise TimeoutError
                    self._unanswered += 1
                    ping_at = loop.time() + _PING_INTERVAL
                    commands.append(pack_command((b"PING",)))
                if commands and connection.is_connected:
                    async with asyncio.timeout(self._timeout):
                        await connection.send_packed_command(commands, check_health=False)
                timer = loop.call_at(ping_at + 0.002, self._changed.set)
                await self._changed.wait()
                timer.cancel()
            if reader.done():
                reader.result()
        finally:
            if timer is not None:
                timer.cancel()
            if reader is not None:
                reader.cancel()
            await hang_up(connection, transport, reader)

    async def _read(self, connection: AbstractConnection) -> None:
        while True:
            reply = await connection.read_response()
            self._unanswered = 0
            if not isinstance(reply, list) or reply[0] not in (b"message", b"subscribe"):
                continue
            kind, channel, message = reply
            if kind == b"subscribe" and channel in self._callbacks:
                self._live.add(channel)
            for callback in tuple(self._callbacks.get(channel, ())):
                callback(message if kind == b"message" else None)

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
            for callbacks in tuple(self._callbacks.values()):
                for callback in tuple(callbacks):
                    callback(None)
            await asyncio.sleep(_DEAF_POLL)
