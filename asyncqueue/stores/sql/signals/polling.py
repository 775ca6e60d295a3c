"""Signals for a database that can't push them: watch each queue's counters and its inbox."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from asyncqueue.errors import AsyncQueueError
from asyncqueue.stores.contract.records import Signal
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection, Work
from asyncqueue.stores.sql.signals import subscribers
from asyncqueue.stores.sql.signals.subscribers import Audience, Notice, Topic

Pulse = dict[tuple[int, Signal], object]
"""For each queue and signal, a value that changes whenever the signal is due."""
Read = Callable[[Work[Pulse | None]], Awaitable[Pulse | None]]

RETRY = 0.5


async def _take_pulse(db: Connection, topics: set[Topic], force: bool) -> Pulse | None:
    if not await db.may_have_news() and not force:
        return None
    pulse: Pulse = {}
    keys = sorted({topic.queue_key for topic in topics})
    for start in range(0, len(keys), BATCH):
        some = keys[start : start + BATCH]
        # The inbox comes first: whoever empties it meanwhile also raises the counter.
        served = [key for key in some if Topic(key, False) in topics]
        sql = (
            "SELECT queue_key, COUNT(*), MAX(seq) FROM {jobs@inbox} "
            "WHERE state = 'new' AND queue_key IN :keys GROUP BY queue_key"
        )
        inbox = {r[0]: (r[1], r[2]) for r in await db.fetch(sql, keys=served)} if served else {}
        sql = "SELECT queue_key, added, revoked, changed FROM {queues} WHERE queue_key IN :keys"
        counters = {row[0]: row[1:] for row in await db.fetch(sql, keys=some)}
        for key in some:
            added, revoked, changed = counters.get(key, (0, 0, 0))
            pulse[key, Signal.ADDED] = added, inbox.get(key)
            pulse[key, Signal.REVOKED] = revoked
            pulse[key, Signal.CHANGED] = changed
    return pulse


async def poll(
    audience: Audience, read: Read, place: object, quickest: float, slowest: float
) -> None:
    """Signal an audience until cancelled, looking less often the longer nothing happens."""
    last: Pulse | None = None
    interval = quickest
    subscribers.join(place, audience)
    try:
        while True:
            topics, newcomers = audience.survey()
            if not topics:
                await audience.changed.wait()
                continue
            force = bool(newcomers) or last is None
            try:
                pulse = await read(partial(_take_pulse, topics=topics, force=force))
            except AsyncQueueError:
                # Listeners meet the error themselves when they react to this.
                audience.reset(newcomers if last is None else topics)
                last = None
                await asyncio.sleep(RETRY)
                continue
            interval = min(slowest, interval * 1.25)
            if pulse is not None:
                news = [
                    Notice(*at) for at, was in (last or {}).items() if pulse.get(at, was) != was
                ]
                audience.reset(topics if last is None else newcomers)
                last = pulse
                audience.tell(news)
                if news or newcomers:
                    interval = quickest
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await audience.changed.wait()
    finally:
        subscribers.leave(place, audience)
