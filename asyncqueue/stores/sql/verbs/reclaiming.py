"""Deleting the entries of journals that were trimmed, or whose jobs have gone."""

from __future__ import annotations

from collections.abc import Sequence

from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection

AT_ONCE = 10 * BATCH
"""The most entries that one transaction deletes."""

ENTRIES_OF = "{entries@journal} WHERE job_seq = :seq AND topic = :topic"
ONE_TOPIC = "WHERE job_seq = :seq AND topic = :topic"
_DEAD = "{topics@dead} WHERE reclaim_in = :key ORDER BY reclaim_in"
FIRST_DEAD = f"SELECT job_seq FROM {_DEAD} LIMIT 1"


async def drop_journals(db: Connection, key: int, seqs: Sequence[int]) -> None:
    """Remove every topic of these jobs, whose rows have been deleted."""
    sizes = await db.fetch(
        "SELECT job_seq, SUM(last_number - trimmed), MAX(reclaim_in) FROM {topics} "
        "WHERE job_seq IN :jobs GROUP BY job_seq",
        jobs=seqs,
    )
    now, later, room = [], [], AT_ONCE
    for seq, size, reclaim_in in sizes:
        if reclaim_in is None and size <= room:
            now.append(seq)
            room -= size
        else:
            later.append(seq)
    if now:
        sql = "DELETE FROM {entries@journal} WHERE job_seq IN :jobs AND number IS NOT NULL"
        await db.execute(sql, jobs=now)
        await db.execute("DELETE FROM {topics} WHERE job_seq IN :jobs", jobs=now)
    if later:
        # SQLite may give another job the same `seq`. To that job, these topics are empty.
        await db.execute(
            "UPDATE {topics} SET base = last_number, trimmed = last_number, added_at = 0, "
            "reclaim_in = :key WHERE job_seq IN :jobs",
            key=key,
            jobs=later,
        )


async def reclaim(db: Connection, key: int) -> bool:
    """Delete a batch of dead entries, and say whether there were any.

    It needs no lock, and each statement may commit by itself: each checks the topic again.
    """
    dead = await db.fetch(f"SELECT job_seq, topic, trimmed FROM {_DEAD} LIMIT {BATCH}", key=key)
    topics = [{"seq": seq, "topic": topic, "trimmed": trimmed} for seq, topic, trimmed in dead]
    sql = f"SELECT job_seq, topic, number FROM {ENTRIES_OF} AND number > 0 ORDER BY number LIMIT 1"
    oldest = {(seq, topic): number for seq, topic, number in await db.fetch_each(sql, topics)}
    ranges, done, room = [], [], AT_ONCE
    for topic in topics:
        first = oldest.get((topic["seq"], topic["topic"]), topic["trimmed"] + 1)
        last = min(topic["trimmed"], first + room - 1)
        if first <= last:
            ranges.append({**topic, "last": last})
            room -= last - first + 1
        if last == topic["trimmed"]:
            done.append(topic)
    await db.fetch_each(
        f"DELETE FROM {ENTRIES_OF} AND number <= :last "
        f"AND number <= (SELECT trimmed FROM {{topics}} {ONE_TOPIC})",
        ranges,
    )
    unchanged = f"{ONE_TOPIC} AND trimmed = :trimmed"
    await db.fetch_each(f"DELETE FROM {{topics}} {unchanged} AND base = last_number", done)
    await db.fetch_each(f"UPDATE {{topics}} SET reclaim_in = NULL {unchanged}", done)
    return bool(topics)
