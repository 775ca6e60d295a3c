"""The verbs that only read. None of them takes a lock."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from typing import Any

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import QueueState, StoredJob, StoredSchedule, StoredWorker
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection, Row
from asyncqueue.stores.sql.schema.encoding import Tally, blob, pack, unpack_errors, unpack_limits
from asyncqueue.stores.sql.schema.rows import INBOX, LANE, QUEUE_ROW, QueueRow
from asyncqueue.stores.sql.schema.tables import JOBS, NEVER, key_of
from asyncqueue.values import checks
from asyncqueue.values.model import FINISHED, STATES, Sample, State

LANES_INSPECTED = 100

_SUMMARY = (
    "id, task, state, meta, tier, grp, attempts, enqueued_at, ready_at, started_at, state_at, "
    "token, progress, errors"
)
# One statement, so that a job admitted meanwhile is counted exactly once.
_COUNTS = (
    f"SELECT {{now}}, arrived, held_back, earliest, {QUEUE_ROW} FROM (SELECT COUNT(*) AS arrived, "
    "COUNT(CASE WHEN ready_at > enqueued_at THEN 1 END) AS held_back, "
    f"MIN(CASE WHEN ready_at <= enqueued_at THEN ready_at END) AS earliest FROM {INBOX}) AS inbox "
    "LEFT JOIN {queues} ON queue_key = :key"
)


def _stored(row: Row, *, bodies: bool) -> StoredJob:
    name, task, state, meta, tier, group, attempts, enqueued_at, ready_at = row[:9]
    started_at, state_at, token, progress, errors = row[9:14]
    if state == "new":
        state = "scheduled" if ready_at > enqueued_at else "waiting"
    return StoredJob(
        id=name,
        task=task or "",
        state=state,
        meta=blob(meta),
        priority=-tier,
        group=group,
        attempts=attempts,
        enqueued_at=enqueued_at,
        ready_at=ready_at,
        started_at=started_at,
        finished_at=state_at if state in FINISHED else None,
        worker=token.partition(":")[0] if token else None,
        progress=blob(progress),
        errors=unpack_errors(errors, last_only=not bodies),
        payload=blob(row[14]) if bodies else b"",
        result=blob(row[15]) if bodies else b"",
    )


async def find(
    db: Connection, queue: str, ids: Sequence[str], bodies: bool
) -> list[StoredJob | None]:
    columns = f"{_SUMMARY}, payload, result" if bodies else _SUMMARY
    sql = f"SELECT {columns} FROM {{jobs@id}} WHERE id IN :ids AND queue_key = :key"
    rows = await db.fetch(sql, ids=ids, key=key_of(queue))
    found = {row[0]: _stored(row, bodies=bodies) for row in rows}
    return [found.get(name) for name in ids]


async def has_inbox(db: Connection, queue: str) -> bool:
    return bool(await db.fetch(f"SELECT seq FROM {INBOX} ORDER BY seq LIMIT 1", key=key_of(queue)))


async def scan(
    db: Connection,
    queue: str,
    state: State,
    task: str | None,
    cursor: str | None,
    limit: int,
    reverse: bool,
) -> tuple[list[StoredJob], str | None]:
    order: tuple[str, ...]
    if state == "waiting":
        order = ("tier", "grp", "pos")
        source = "{jobs@waiting} WHERE queue_key = :key AND state = 'waiting'"
    else:
        order = ("state_at", "pos")
        source = (
            "{jobs@timeline} WHERE queue_key = :key AND state = :state AND state_at IS NOT NULL"
        )
    after = {} if cursor is None else _read_cursor(cursor, order)
    if after:
        source += f" AND {db.dialect.past(order, '<' if reverse else '>')}"
    most = limit if task is None else max(limit, BATCH)
    sorting = ", ".join(f"{column} DESC" if reverse else column for column in order)
    rows = await db.fetch(
        f"SELECT {_SUMMARY}, pos FROM {source} ORDER BY {sorting} LIMIT :most",
        key=key_of(queue),
        state=state,
        most=most + 1,
        **after,
    )
    jobs: list[StoredJob] = []
    for seen, row in enumerate(rows, 1):
        if task is None or row[1] == task:
            jobs.append(_stored(row, bodies=False))
        if (len(jobs) == limit or seen == most) and seen < len(rows):
            place = [row[4], row[5], row[14]] if state == "waiting" else [row[10], row[14]]
            return jobs, base64.urlsafe_b64encode(pack(place)).decode()
    return jobs, None


def _read_cursor(cursor: str, order: Sequence[str]) -> dict[str, Any]:
    try:
        values = json.loads(base64.b64decode(cursor, altchars=b"-_", validate=True))
        place = dict(zip(order, values, strict=True))
        for column, value in place.items():
            if JOBS.columns[column] == "int":
                checks.integer(column, value, -NEVER, NEVER)
            elif value != "":
                checks.name(column, value)
    except (ValueError, TypeError, RecursionError):
        raise ConfigurationError(
            f"{checks.brief(cursor)} is not a cursor of this listing; pass one from an earlier page"
        ) from None
    return place


async def inspect(db: Connection, queue: str) -> tuple[QueueState, int]:
    """The queue's state, and how many of its jobs are in the inbox."""
    key = key_of(queue)
    [found] = await db.fetch(_COUNTS, key=key)
    now, arrived, held_back, earliest = found[:4]
    row = QueueRow() if found[4] is None else QueueRow(*found[4:])
    counts = {state: getattr(row, state) for state in STATES}
    counts["scheduled"] += held_back
    counts["waiting"] += arrived - held_back
    fronts = [earliest, *(await _fronts(db, key) if row.waiting else ())]
    workers = await db.fetch(
        "SELECT id, info, seen_at FROM {workers} WHERE queue_key = :key AND live_until > :now "
        "ORDER BY id",
        key=key,
        now=now,
    )
    state = QueueState(
        now=now,
        counts=counts,
        oldest_ready_at=min((at for at in fronts if at is not None), default=None),
        paused=bool(row.paused),
        declared=unpack_limits(row.declared_limits),
        override=unpack_limits(row.override_limits),
        workers=[StoredWorker(*worker) for worker in workers],
    )
    return state, arrived


async def _fronts(db: Connection, key: int) -> list[int]:
    """When the first job of each lane became due, for the first open lanes and blocked lanes."""
    lanes: list[Row] = []
    for source in (
        "{lanes@rotation} WHERE queue_key = :key AND blocked_until IS NULL ORDER BY tier, turn",
        "{lanes@blocked} WHERE queue_key = :key AND blocked_until > 0 ORDER BY blocked_until",
    ):
        lanes += await db.fetch(
            f"SELECT tier, grp, head FROM {source} LIMIT {LANES_INSPECTED}", key=key
        )
    sql = f"SELECT ready_at FROM {LANE} ORDER BY pos LIMIT 1"
    statements = [
        db.dialect.bind(sql, {"key": key, "tier": tier, "grp": group, "head": head})
        for tier, group, head in lanes
    ]
    return [row[0] for row in await db.query_all(statements)] if lanes else []


async def history(db: Connection, queue: str, minutes: int) -> list[Sample]:
    key = key_of(queue)
    latest = await db.fetch("SELECT {now}, tally FROM {queues} WHERE queue_key = :key", key=key)
    if not latest:
        return []
    [(now, current)] = latest
    oldest = now // 60_000 - minutes + 1
    sql = "SELECT tally FROM {history} WHERE queue_key = :key AND at_minute >= :oldest"
    earlier = await db.fetch(sql, key=key, oldest=oldest)
    tallies = [Tally.unpack(data) for data in (current, *(row[0] for row in earlier)) if data]
    by_minute = {tally.minute: tally for tally in tallies if tally.minute >= oldest}
    return [by_minute[minute].sample() for minute in sorted(by_minute)]


async def schedules(
    db: Connection, queue: str, ids: Sequence[str] | None, due: bool, after: str
) -> tuple[int, list[StoredSchedule]]:
    [(now,)] = await db.fetch("SELECT {now}")
    if ids is not None:
        if not ids:
            return now, []
        source = "{schedules} WHERE queue_key = :key AND id IN :ids"
    elif due:
        source = (
            "{schedules@due} WHERE queue_key = :key AND due_at <= :now "
            f"ORDER BY due_at LIMIT {BATCH}"
        )
    else:
        source = f"{{schedules}} WHERE queue_key = :key AND id > :after ORDER BY id LIMIT {BATCH}"
    sql = f"SELECT id, revision, due_at, data FROM {source}"
    rows = await db.fetch(sql, key=key_of(queue), ids=ids, now=now, after=after)
    found = {row[0]: StoredSchedule(*row) for row in rows}
    return now, [found[name] for name in ids or found if name in found]


async def queues(db: Connection) -> list[str]:
    # The inbox comes first: a queue that leaves it meanwhile has its row by the second query.
    rows = [
        *await db.fetch("SELECT DISTINCT queue FROM {jobs@inbox} WHERE state = 'new'"),
        *await db.fetch("SELECT name FROM {queues}"),
    ]
    return sorted({row[0] for row in rows})
