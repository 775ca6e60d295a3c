"""Notifications for a database that can't push them.

A poll reads each queue's counters, inbox and staged entries for workers, and the log of changes
for watchers.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from typing import Protocol

from asyncqueue.errors import AsyncQueueError
from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection, T, Work
from asyncqueue.stores.sql.notifications import changes, subscribers
from asyncqueue.stores.sql.notifications.subscribers import Notice, Subscribers, Topic

RETRY = 0.5
MANY_QUEUES = 20
"""With more than this, a poll first asks whether anything has happened on any queue."""

_TOTALS = (
    "SELECT arrived, latest, (SELECT SUM(added + revoked) FROM {queuestate}), "
    "(SELECT SUM(seq) FROM {staged@unapplied} WHERE queue_key IS NOT NULL) FROM (SELECT "
    "COUNT(*) AS arrived, MAX(seq) AS latest FROM {jobs@inbox} WHERE state = 'new') AS inbox"
)
_INBOXES = (
    "SELECT queue_key, 'jobs', COUNT(*), MAX(seq) FROM {jobs@inbox} "
    "WHERE state = 'new' AND queue_key IN :keys GROUP BY queue_key UNION ALL "
    "SELECT queue_key, 'entries', COUNT(*), MAX(seq) FROM {staged@unapplied} "
    "WHERE queue_key IN :keys GROUP BY queue_key"
)
_COUNTERS = "SELECT queue_key, added, revoked FROM {queuestate} WHERE queue_key IN :keys"


class Read(Protocol):
    """Runs work that only reads."""

    def __call__(self, work: Work[T], /) -> Awaitable[T]: ...


@dataclass(frozen=True)
class _Seen:
    """What one poll found, for the next to compare with."""

    totals: tuple[object, ...] | None = None
    counters: dict[tuple[int, Notification], object] = field(default_factory=dict)
    """For each queue and notification, a value that changes whenever that is due."""
    cursor: changes.Cursor | None = None
    """How far the log of changes has been read, while anybody watches."""


async def _look(
    db: Connection, topics: set[Topic], last: _Seen, *, afresh: bool
) -> tuple[_Seen, list[Notice]]:
    if not await db.may_have_news() and not afresh:
        return replace(last, cursor=last.cursor and replace(last.cursor, at=monotonic())), []
    keys = sorted({topic.queue_key for topic in topics})
    totals = tuple((await db.fetch(_TOTALS))[0]) if len(keys) > MANY_QUEUES else None
    counters = last.counters
    news: list[Notice] = []
    if afresh or totals is None or totals != last.totals:
        counters = await _read_counters(db, keys, topics)
        news += [Notice(*at) for at, was in last.counters.items() if counters.get(at, was) != was]
    cursor = None
    if watched := {topic.queue_key for topic in topics if topic.watching}:
        cursor, changed = await changes.read(db, watched, last.cursor)
        news += changed
    return _Seen(totals, counters, cursor), news


async def _read_counters(
    db: Connection, keys: list[int], topics: set[Topic]
) -> dict[tuple[int, Notification], object]:
    counters: dict[tuple[int, Notification], object] = {}
    for start in range(0, len(keys), BATCH):
        some = keys[start : start + BATCH]
        # The inbox comes first: whoever empties it meanwhile also raises the counter.
        served = [key for key in some if Topic(key, False) in topics]
        rows = await db.fetch(_INBOXES, keys=served) if served else ()
        inboxes = {(key, kind): (arrived, latest) for key, kind, arrived, latest in rows}
        queues = {key: values for key, *values in await db.fetch(_COUNTERS, keys=some)}
        for key in some:
            added, revoked = queues.get(key, (0, 0))
            arrivals = inboxes.get((key, "jobs")), inboxes.get((key, "entries"))
            counters[key, Notification.ADDED] = added, arrivals
            counters[key, Notification.REVOKED] = revoked
    return counters


async def poll(
    listeners: Subscribers, read: Read, place: object, quickest: float, slowest: float
) -> None:
    """Notify the listeners until cancelled, looking less often the longer nothing happens."""
    last: _Seen | None = None
    interval = quickest
    subscribers.join(place, listeners)
    try:
        while True:
            topics, newcomers = listeners.survey()
            if not topics:
                last = None
                await listeners.changed.wait()
                continue
            afresh = bool(newcomers) or last is None
            try:
                seen, news = await read(
                    partial(_look, topics=topics, last=last or _Seen(), afresh=afresh)
                )
            except AsyncQueueError:
                # Listeners meet the error themselves when they react to this.
                listeners.reset(newcomers if last is None else topics)
                last = None
                await asyncio.sleep(RETRY)
                continue
            listeners.reset(topics if last is None else newcomers)
            last = seen
            listeners.tell(news)
            interval = quickest if news or newcomers else min(slowest, interval * 1.25)
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await listeners.changed.wait()
    finally:
        subscribers.leave(place, listeners)
