"""Signals on PostgreSQL, by LISTEN and NOTIFY."""

from __future__ import annotations

import asyncio
from base64 import b64decode, b64encode
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from asyncqueue.stores.contract.records import Signal
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.signals.subscribers import Notice, Subscribers, Topic

if TYPE_CHECKING:
    import asyncpg

PING_INTERVAL = 2
PING_DEADLINE = 4
_MAX_NAMES = 5_900
"""Bytes that still fit a notification once they are in base64."""


def channel(prefix: str, topic: Topic) -> str:
    """Made of hashes, because a channel's name ends after 63 bytes."""
    listeners = "jobs" if topic.watching else "work"
    return f"asyncqueue_{listeners}_{key_of(prefix):x}_{topic.queue_key:x}"


def notify(prefix: str, notice: Notice) -> list[str]:
    name = channel(prefix, Topic(notice.queue_key, notice.signal is Signal.CHANGED))
    names = "\n".join(notice.names).encode()
    statements = []
    while True:
        cut = names.rfind(b"\n", 0, _MAX_NAMES) if len(names) > _MAX_NAMES else len(names)
        # In base64, nothing that a user wrote needs quoting.
        statements.append(
            f"NOTIFY {name}, '{notice.signal.value} {b64encode(names[:cut]).decode()}'"
        )
        if not (names := names[cut + 1 :]):
            return statements


async def listen(connection: asyncpg.Connection[Any], prefix: str, listeners: Subscribers) -> None:
    """Keep the listeners subscribed, until the connection fails or misses a deadline."""
    live: dict[str, Topic] = {}

    def hear(_: object, pid: int, name: str, payload: object) -> None:
        signal, _, names = str(payload).partition(" ")
        with suppress(ValueError, KeyError):  # not one of ours, or from a later release
            decoded = b64decode(names).decode().split("\n") if names else []
            listeners.tell([Notice(live[name].queue_key, Signal(signal), decoded)])

    connection.add_termination_listener(lambda _: listeners.changed.set())
    while True:
        topics, newcomers = listeners.survey()
        wanted = {channel(prefix, topic): topic for topic in topics}
        for name in wanted.keys() - live.keys():
            live[name] = wanted[name]
            newcomers.add(wanted[name])
            async with asyncio.timeout(PING_DEADLINE):
                await connection.add_listener(name, hear)
        listeners.reset(newcomers)
        for name in live.keys() - wanted.keys():
            async with asyncio.timeout(PING_DEADLINE):
                await connection.remove_listener(name, hear)
            del live[name]
        with suppress(TimeoutError):
            async with asyncio.timeout(PING_INTERVAL):
                await listeners.changed.wait()
        if connection.is_closed() or not listeners.changed.is_set():
            async with asyncio.timeout(PING_DEADLINE):
                await connection.execute("SELECT")
