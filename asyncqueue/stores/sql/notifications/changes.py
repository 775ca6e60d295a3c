"""Reading the log in which transactions name the watched jobs and registers that they changed.

A server numbers a row when it is inserted, not when it is committed. So a reader remembers the
numbers that it has passed without finding a row, and asks for them again for a while.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic

from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.notifications.subscribers import Notice
from asyncqueue.stores.sql.schema.encoding import blob

GAP_TIME = 10
"""Seconds within which a transaction that has written to the log commits, or never does."""
LOG_TIME = 30
"""Seconds for which a row is sure to stay in the log."""
PAGE = 4 * BATCH

_ROWS = "SELECT seq, queue_key, names FROM {changes@seq} WHERE seq"


@dataclass(frozen=True)
class Cursor:
    seq: int
    """The highest number read."""
    at: float
    gaps: Mapping[int, float]
    """Lower numbers that had no row, and when each was first missed."""


async def read(db: Connection, keys: set[int], since: Cursor | None) -> tuple[Cursor, list[Notice]]:
    """The changes to these queues since a cursor in the log, and the next cursor."""
    now = monotonic()
    if since is None:
        return await _end(db), []
    gaps = {seq: at for seq, at in since.gaps.items() if now - at < GAP_TIME}
    late = await db.fetch(f"{_ROWS} IN :seqs", seqs=list(gaps)) if gaps else ()
    rows = await db.fetch(f"{_ROWS} > :last ORDER BY seq LIMIT {PAGE}", last=since.seq)
    top = max((seq for seq, _, _ in rows), default=since.seq)
    if len(gaps) + top - since.seq - len(rows) > BATCH or now - since.at > LOG_TIME:
        # There is no telling what was missed, so any job may have changed.
        return await _end(db), [Notice(key, Notification.CHANGED) for key in keys]
    gaps |= dict.fromkeys(range(since.seq + 1, top), now)
    notices = []
    for seq, key, names in (*late, *rows):
        gaps.pop(seq, None)
        if key in keys:
            notices.append(Notice(key, Notification.CHANGED, blob(names).decode().split("\n")))
    return Cursor(top, now, gaps), notices


async def _end(db: Connection) -> Cursor:
    [(seq,)] = await db.fetch("SELECT MAX(seq) FROM {changes}")
    return Cursor(max(seq or 0, 0), monotonic(), {})
