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
from asyncqueue.stores.sql.signals.subscribers import Notice, Subscribers, Topic

ChangeCounters = dict[tuple[int, Signal], object]
"""For each queue and signal, a value that changes whenever the signal is due."""
Read = Callable[[Work[ChangeCounters | None]], Awaitable[ChangeCounters | None]]

RETRY = 0.5


async def _read_counters(db: Connection, topics: set[Topic], force: bool) -> ChangeCounters | None:
    if not await db.may_have_news() and not force:
        return None
    counts: ChangeCounters = {}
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
            counts[key, Signal.ADDED] = added, inbox.get(key)
            counts[key, Signal.REVOKED] = revoked
            counts[key, Signal.CHANGED] = changed
    return counts


async def poll(
    listeners: Subscribers, read: Read, place: object, quickest: float, slowest: float
) -> None:
    """Signal an listeners until cancelled, looking less often the longer nothing happens."""
    last: ChangeCounters | None = None
    interval = quickest
    subscribers.join(place, listeners)
    try:
        while True:
            topics, newcomers = listeners.survey()
            if not topics:
                await listeners.changed.wait()
                continue
            force = bool(newcomers) or last is None
            try:
                counts = await read(partial(_read_counters, topics=topics, force=force))
            except AsyncQueueError:
                # Listeners meet the error themselves when they react to this.
                listeners.reset(newcomers if last is None else topics)
                last = None
                await asyncio.sleep(RETRY)
                continue
            interval = min(slowest, interval * 1.25)
            if counts is not None:
                news = [
                    Notice(*at) for at, was in (last or {}).items() if counts.get(at, was) != was
                ]
                listeners.reset(topics if last is None else newcomers)
                last = counts
                listeners.tell(news)
                if news or newcomers:
                    interval = quickest
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await listeners.changed.wait()
    finally:
        subscribers.leave(place, listeners)
