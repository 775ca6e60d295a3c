"""How many attempts ended in each minute, in a queue and for each of its tasks.

An exchange counts in the queue's own row, which it writes anyway, and moves that minute to the
table when the next begins. Workers add their tasks' counts apart from any exchange.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from operator import attrgetter
from typing import Any

from asyncqueue.stores.contract.records import Outcome, TaskStats
from asyncqueue.stores.contract.store import BATCH, HISTORY_MINUTES
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import Minute
from asyncqueue.stores.sql.schema.tables import STATS
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values.model import Sample

_ADD = (
    "UPDATE {stats} SET completed = completed + :completed, failed = failed + :failed, "
    "retried = retried + :retried, ran = ran + :ran, "
    "longest = CASE WHEN longest < :longest THEN :longest ELSE longest END "
    "WHERE queue_key = :key AND at_minute = :minute AND task = :task"
)
_RECENT = "{stats} WHERE queue_key = :key AND at_minute >= :oldest"
_OUTDATED = "{stats} WHERE queue_key = :key AND at_minute < :oldest"


def is_retry(outcome: Outcome) -> bool:
    return outcome.verdict in ("retry", "requeue") and not outcome.refund


def count(locked: LockedQueue, outcomes: Sequence[Outcome]) -> None:
    ended = [each for each in outcomes if each.verdict in ("complete", "fail") or is_retry(each)]
    if not ended:
        return
    latest, minute = Minute.unpack(locked.row.stats), locked.now // 60_000
    if minute > latest.minute:
        oldest = minute - HISTORY_MINUTES
        locked.writes.execute(f"DELETE FROM {_OUTDATED} AND task = ''", oldest=oldest)
        if latest.minute >= oldest:
            locked.writes.put(STATS, [as_row(latest)])
        latest = Minute(minute)
    verdicts = [outcome.verdict for outcome in ended]
    latest.completed += verdicts.count("complete")
    latest.failed += verdicts.count("fail")
    latest.retried += verdicts.count("retry") + verdicts.count("requeue")
    latest.waited += sum(outcome.waited for outcome in ended)
    locked.row.stats = latest.pack()


def as_row(minute: Minute) -> dict[str, Any]:
    counts = asdict(minute)
    return {"at_minute": counts.pop("minute"), "task": "", **counts}


async def of_queue(db: Connection, key: int, minutes: int) -> list[Sample]:
    latest = await db.fetch("SELECT {now}, stats FROM {queuestate} WHERE queue_key = :key", key=key)
    if not latest:
        return []
    [(now, current)] = latest
    oldest = now // 60_000 - minutes + 1
    sql = f"SELECT at_minute, completed, failed, retried, waited FROM {_RECENT} AND task = ''"
    earlier = [Minute(*row) for row in await db.fetch(sql, key=key, oldest=oldest)]
    found = [Minute.unpack(current), *earlier] if current else earlier
    by_minute = {each.minute: each for each in found if each.minute >= oldest}
    return [by_minute[minute].sample() for minute in sorted(by_minute)]


async def _oldest(db: Connection, minutes: int) -> int:
    return await db.now() // 60_000 - min(minutes, HISTORY_MINUTES) + 1


async def add(db: Connection, key: int, stats: Sequence[TaskStats]) -> None:
    oldest = await _oldest(db, HISTORY_MINUTES)
    recent = [each for each in stats if each.minute >= oldest and each.task]
    # Workers write their rows in the same order, so they can't deadlock.
    recent.sort(key=attrgetter("minute", "task"))
    rows = list(dict.fromkeys((key, each.minute, each.task) for each in recent))
    await db.insert_new(STATS, ("queue_key", "at_minute", "task"), rows)
    await db.fetch_each(_ADD, [{"key": key, **asdict(each)} for each in recent])
    await db.execute(f"DELETE FROM {_OUTDATED} AND task <> ''", key=key, oldest=oldest)


async def of_task(db: Connection, key: int, task: str, minutes: int) -> list[TaskStats]:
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
    return sorted(task for (task,) in rows if task)[:BATCH]
