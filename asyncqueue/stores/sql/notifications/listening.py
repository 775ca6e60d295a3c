"""Notifications on PostgreSQL: the connection that listens."""

from __future__ import annotations

import asyncio
import secrets
from base64 import b64decode
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.sql.notifications import channels
from asyncqueue.stores.sql.notifications.polling import Read
from asyncqueue.stores.sql.notifications.subscribers import Notice, Subscribers, Topic

if TYPE_CHECKING:
    import asyncpg

PING_INTERVAL = 2
PING_DEADLINE = 4
LINGER = 30
"""Seconds for which a channel outlasts its last listener. The next `result()` finds it ready."""
ECHO_DEADLINE = 2


class ChannelListener:
    """Keeps one connection subscribed to the channels that a store's listeners need."""

    def __init__(
        self, connection: asyncpg.Connection[Any], prefix: str, listeners: Subscribers
    ) -> None:
        self._connection = connection
        self._prefix = prefix
        self._listeners = listeners
        self._topics: dict[str, Topic] = {}
        self._live: set[Topic] = set()
        self._unwanted_since: dict[Topic, float] = {}
        self._workers: dict[str, str] = {}
        """For each personal channel, its worker."""
        self._locked: set[str] = set()

    async def run(self) -> None:
        """Listen until the connection fails or misses a deadline."""
        connection, listeners = self._connection, self._listeners
        connection.add_termination_listener(lambda _: listeners.changed.set())
        while True:
            topics, newcomers = listeners.survey()
            await self._follow_workers(listeners.workers())
            newcomers |= topics - self._live
            await self._follow_topics(topics)
            listeners.reset(newcomers)
            with suppress(TimeoutError):
                async with asyncio.timeout(PING_INTERVAL):
                    await listeners.changed.wait()
            if connection.is_closed() or not listeners.changed.is_set():
                async with asyncio.timeout(PING_DEADLINE):
                    await connection.execute("SELECT")

    async def _follow_topics(self, topics: set[Topic]) -> None:
        for topic in topics - self._live:
            name = channels.channel(self._prefix, topic)
            self._topics[name] = topic
            self._live.add(topic)
            async with asyncio.timeout(PING_DEADLINE):
                await self._connection.add_listener(name, self._hear_topic)
        now, before = monotonic(), self._unwanted_since
        self._unwanted_since = {topic: before.get(topic, now) for topic in self._live - topics}
        for topic, since in self._unwanted_since.items():
            if now - since > LINGER:
                name = channels.channel(self._prefix, topic)
                async with asyncio.timeout(PING_DEADLINE):
                    await self._connection.remove_listener(name, self._hear_topic)
                del self._topics[name]
                self._live.remove(topic)

    async def _follow_workers(self, workers: set[str]) -> None:
        wanted = {channels.personal_channel(self._prefix, worker): worker for worker in workers}
        for name in wanted.keys() - self._workers.keys():
            self._workers[name] = wanted[name]
            async with asyncio.timeout(PING_DEADLINE):
                await self._connection.add_listener(name, self._hear_worker)
        # The server may not have noticed yet that a worker's previous connection is lost. That one
        # then keeps the lock for a while, so the lock is tried again with every ping.
        for worker in workers - self._locked:
            if await self._lock("pg_try_advisory_lock", worker):
                self._locked.add(worker)
        for worker in self._locked - workers:
            await self._lock("pg_advisory_unlock", worker)
            self._locked.remove(worker)
        for name in self._workers.keys() - wanted.keys():
            async with asyncio.timeout(PING_DEADLINE):
                await self._connection.remove_listener(name, self._hear_worker)
            del self._workers[name]

    async def _lock(self, function: str, worker: str) -> bool:
        key = channels.listening_lock(self._prefix, channels.literal(worker))
        async with asyncio.timeout(PING_DEADLINE):
            return await self._connection.execute(f"SELECT WHERE {function}({key})") == "SELECT 1"

    def _hear_topic(self, _: object, pid: int, name: str, payload: object) -> None:
        kind, _, names = str(payload).partition(" ")
        with suppress(ValueError, KeyError):  # not one of ours, or from a later release
            decoded = b64decode(names).decode().split("\n") if names else []
            self._listeners.tell(
                [Notice(self._topics[name].queue_key, Notification(kind), decoded)]
            )

    def _hear_worker(self, _: object, pid: int, name: str, payload: object) -> None:
        kind, _, queue_key = str(payload).partition(" ")
        with suppress(ValueError, KeyError):  # likewise
            self._listeners.tell_worker(int(queue_key), self._workers[name], Notification(kind))


async def passes_notifications(connection: asyncpg.Connection[Any], read: Read) -> bool:
    """Whether a connection through a pooler hears what another connection notifies."""
    # A pooler that shares sessions shows it by the process ids, as a rule. That spares it a LISTEN,
    # which could stay behind in a session that other applications get.
    whoami = "SELECT pg_backend_pid()"
    own = await connection.fetchval(whoami)
    [(other,)] = await read(lambda db: db.fetch(whoami))
    if other == own or await connection.fetchval(whoami) != own:
        return False
    name, heard = f"asyncqueue_echo_{secrets.token_hex(8)}", asyncio.Event()

    def hear(*_: object) -> None:
        heard.set()

    await connection.add_listener(name, hear)
    await read(lambda db: db.fetch("SELECT pg_notify(:name, '')", name=name))
    with suppress(TimeoutError):
        async with asyncio.timeout(ECHO_DEADLINE):
            await heard.wait()
    echoed = heard.is_set()
    await connection.remove_listener(name, hear)
    return echoed
