"""Each task's history. It is kept apart from the queue's row, and so slows no exchange."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from operator import attrgetter

from asyncqueue.stores.contract.records import TaskStats
from asyncqueue.stores.contract.store import BATCH, HISTORY_MINUTES
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.tables import TALLIES

_ADD = (
    "UPDATE {tallies} SET completed = completed + :completed, failed = failed + :failed, "
    "retried = retried + :retried, ran = ran + :ran, "
    "longest = CASE WHEN longest < :longest THEN :longest ELSE longest END "
    "WHERE queue_key = :key AND at_minute = :minute AND task = :task"
)
_RECENT = "{tallies} WHERE queue_key = :key AND at_minute >= :oldest"


async def _oldest(db: Connection, minutes: int) -> int:
    return await db.now() // 60_000 - min(minutes, HISTORY_MINUTES) + 1


async def add(db: Connection, key: int, tallies: Sequence[TaskStats]) -> None:
    oldest = await _oldest(db, HISTORY_MINUTES)
    # Workers write their rows in the same order, so they can't deadlock.
    recent = sorted((t for t in tallies if t.minute >= oldest), key=attrgetter("minute", "task"))
    rows = list(dict.fromkeys((key, tally.minute, tally.task) for tally in recent))
    await db.insert_new(TALLIES, ("queue_key", "at_minute", "task"), rows)
    await db.fetch_each(_ADD, [{"key": key, **asdict(tally)} for tally in recent])
    sql = "DELETE FROM {tallies} WHERE queue_key = :key AND at_minute < :oldest"
    await db.execute(sql, key=key, oldest=oldest)


async def read(db: Connection, key: int, task: str, minutes: int) -> list[TaskStats]:
    rows = await db.fetch(
        f"SELECT task, at_minute, completed, failed, retried, ran, longest FROM {_RECENT} "
        "AND task = :task AND completed + failed + retried > 0 ORDER BY at_minute",
        key=key,
        task=task,
        oldest=await _oldest(db, minutes),
    )
    return [TaskStats(*row) for row in rows]


async def tasks(db: Connection, key: int) -> list[str]:
    oldest = await _oldest(db, HISTORY_MINUTES)
    rows = await db.fetch(f"SELECT DISTINCT task FROM {_RECENT}", key=key, oldest=oldest)
    return sorted(task for (task,) in rows)[:BATCH]
