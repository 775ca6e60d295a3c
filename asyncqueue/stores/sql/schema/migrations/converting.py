"""Converting the rows that earlier formats stored, a batch at a time.

A stage is given how far it has come, and returns how far it has come now; or None once it is done.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence

from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection, Row
from asyncqueue.stores.sql.schema.encoding import Minute
from asyncqueue.stores.sql.schema.migrations import old_jobs, old_outbox
from asyncqueue.stores.sql.schema.migrations.reshaping import has_table
from asyncqueue.stores.sql.schema.rows import sequence_id
from asyncqueue.stores.sql.schema.tables import GROUPS, STATS
from asyncqueue.stores.sql.verbs import stats


async def _queues(db: Connection, reached: int) -> None:
    await db.execute("UPDATE {queuestate} SET revoked_locks = 0")
    # These workers stop at their next exchange.
    await db.execute("UPDATE {workers} SET live_until = 0")


async def _take(db: Connection, table: str, key: Sequence[str], others: str) -> Sequence[Row]:
    """Read and delete a batch of an old table's rows: the columns of its key, then the others."""
    if not await has_table(db, table):
        return ()
    names = ", ".join(key)
    rows = await db.fetch(
        f"SELECT {names}, {others} FROM {{{table}}} ORDER BY {names} LIMIT {BATCH}"
    )
    one = " AND ".join(f"{column} = :{column}" for column in key)
    places = [dict(zip(key, row, strict=False)) for row in rows]
    await db.fetch_each(f"DELETE FROM {{{table}}} WHERE {one}", places)
    return rows


async def _history(db: Connection, reached: int) -> int | None:
    rows = await _take(db, "history", ["queue_key", "at_minute"], "tally")
    minutes = [{"queue_key": key, **stats.as_row(Minute.unpack(data))} for key, _, data in rows]
    if not minutes:
        return None
    await db.insert_new(STATS, [*minutes[0]], [[*each.values()] for each in minutes])
    return reached + len(rows)


async def _holds(db: Connection, reached: int) -> int | None:
    rows = await _take(db, "holds", ["grp", "queue_key"], "held_until")
    await db.insert_new(GROUPS, ["grp", "queue_key", "keep_until"], [tuple(row) for row in rows])
    await db.fetch_each(
        "UPDATE {groups} SET held_until = :until, "
        "keep_until = CASE WHEN keep_until < :until THEN :until ELSE keep_until END "
        "WHERE grp = :grp AND queue_key = :key",
        [{"grp": group, "key": key, "until": until} for group, key, until in rows],
    )
    return reached + len(rows) if rows else None


async def _keys(db: Connection, reached: int) -> int | None:
    """A key that has no job left doesn't say which group it had, so its throttle goes to none."""
    rows = await _take(db, "keys", ["name", "queue_key", "task"], "started_at, keep_until")
    throttles = [
        (sequence_id(task, "", name), key, started_at, until)
        for name, key, task, started_at, until in rows
        if until is not None
    ]
    await old_jobs.remember_starts(db, throttles)
    return reached + len(rows) if rows else None


async def _receipts(db: Connection, reached: int) -> int | None:
    """The other kinds lapse within minutes, and until then read as receipts of merged jobs."""
    rows = await db.fetch(
        f"SELECT id, queue_key FROM {{receipts}} WHERE kind = 'joined' ORDER BY id LIMIT {BATCH}"
    )
    await db.fetch_each(
        "UPDATE {receipts} SET kind = 'alias' "
        "WHERE id = :id AND queue_key = :key AND kind = 'joined'",
        [{"id": name, "key": key} for name, key in rows],
    )
    return reached + len(rows) if rows else None


STAGES: Mapping[str, Callable[[Connection, int], Awaitable[int | None]]] = {
    "queues": _queues,
    "statistics": _history,
    "holds": _holds,
    "receipts": _receipts,
    # The signals in the outbox are older than those that are still jobs.
    "signals": old_outbox.convert_signals,
    "jobs": old_jobs.convert,
    "keys": _keys,
    # This runs the store's own verbs, which need all the rest to be done.
    "moves": old_outbox.finish_moves,
}
