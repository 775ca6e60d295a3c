"""Reading the state of queues and groups, which takes no lock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from asyncqueue.stores.contract.records import GroupState, QueueState, SequenceState, StoredWorker
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import unpack_limits
from asyncqueue.stores.sql.schema.rows import (
    FIRST_STAGED,
    INBOX,
    LANE,
    LANE_ROW,
    QUEUE_ROW,
    REVOKED_LOCKS,
    SEQUENCE_ROW,
    Lane,
    QueueRow,
    RevokedLock,
    SequenceRow,
    sequence_id,
)
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.stores.sql.verbs import lanes, limits
from asyncqueue.stores.sql.verbs.sequences import read_sequences
from asyncqueue.values.model import STATES

LANES_INSPECTED = 100

# One statement, so that a job admitted meanwhile is counted exactly once.
_COUNTS = (
    f"SELECT {{now}}, arrived, not_due, special, ({FIRST_STAGED}), {QUEUE_ROW} "
    "FROM (SELECT COUNT(*) AS arrived, "
    "COUNT(CASE WHEN ready_at > enqueued_at THEN 1 END) AS not_due, "
    f"COUNT(arrival) AS special FROM {INBOX}) AS inbox "
    "LEFT JOIN {queuestate} ON queue_key = :key"
)
_INBOX_FRONTS = (
    f"SELECT grp, MIN(ready_at) FROM {INBOX} AND ready_at <= enqueued_at GROUP BY grp "
    f"ORDER BY MIN(ready_at) LIMIT {LANES_INSPECTED}"
)
_BLOCKED = (
    f"SELECT {LANE_ROW} FROM {{lanes@blocked}} WHERE queue_key = :key AND blocked_until > 0 "
    "ORDER BY blocked_until LIMIT :most"
)


async def inspect(db: Connection, key: int) -> tuple[QueueState, bool]:
    """The queue's state, and whether its inbox should be admitted.

    It should if a key or a sequence there may yet change the counts, or if callers' transactions
    have written to a queue that no worker serves.
    """
    [(now, arrived, not_due, special, first_staged, *columns)] = await db.fetch(_COUNTS, key=key)
    row = QueueRow() if all(each is None for each in columns) else QueueRow(*columns)
    counts = {state: getattr(row, state) for state in STATES}
    counts["scheduled"] += not_due
    counts["waiting"] += arrived - not_due

    fronts = [*await db.fetch(_INBOX_FRONTS, key=key)] if arrived > not_due else []
    if counts["waiting"]:
        fronts += await _fronts(db, key, await _some_lanes(db, key, LANES_INSPECTED))
    paused = row.resumes_at > now
    revoked = await db.fetch(REVOKED_LOCKS, key=key) if row.revoked_locks else ()
    checks = limits.LimitChecks(db, key, row, now, [RevokedLock(*lock) for lock in revoked])
    claimable = []
    if not paused and checks.queue.room > 0:
        await checks.load(group for group, _ in fronts)
        claimable = [at for group, at in fronts if checks.of(group).room > 0]

    workers = await db.fetch(
        "SELECT id, info, seen_at FROM {workers} WHERE queue_key = :key AND live_until > :now "
        "ORDER BY id",
        key=key,
        now=now,
    )
    state = QueueState(
        now=now,
        counts=counts,
        oldest_ready_at=min((at for _, at in fronts), default=None),
        oldest_claimable_at=min(claimable, default=None),
        paused=paused,
        paused_until=row.resumes_at if paused and row.resumes_at != NEVER else None,
        declared=unpack_limits(row.declared_limits),
        override=unpack_limits(row.override_limits),
        workers=[StoredWorker(*worker) for worker in workers],
        suspended=row.suspended,
        behind_key=row.behind_key,
        behind_sequence=row.behind_sequence,
        blocked_sequences=row.blocked_sequences,
    )
    return state, special > 0 or first_staged is not None


async def _some_lanes(db: Connection, key: int, most: int) -> list[Lane]:
    """The first lanes of the rotation, and the blocked ones that reopen first."""
    rows = [
        *await db.fetch(lanes.OPEN, key=key, most=most, skip=0),
        *await db.fetch(_BLOCKED, key=key, most=most),
    ]
    return [Lane(*row) for row in rows]


async def _fronts(db: Connection, key: int, some: Sequence[Lane]) -> list[tuple[str, int]]:
    """For each lane, its group and when its first job became due."""
    return await db.fetch_each(
        f"SELECT grp, ready_at FROM {LANE} ORDER BY pos LIMIT 1",
        [{"key": key, "tier": lane.tier, "grp": lane.grp, "head": lane.head} for lane in some],
    )


async def groups(db: Connection, key: int, limit: int) -> list[GroupState]:
    held = dict(
        await db.fetch(
            "SELECT grp, held_until FROM {groups@spent} WHERE queue_key = :key "
            f"AND keep_until > :now AND held_until > :now ORDER BY keep_until DESC LIMIT {BATCH}",
            key=key,
            now=await db.now(),
        )
    )
    names = {*held, *(lane.grp for lane in await _some_lanes(db, key, 2 * BATCH))} - {""}
    listed = list(names)
    parts = [{"key": key, "groups": listed[at : at + BATCH]} for at in range(0, len(listed), BATCH)]
    found = [Lane(*row) for row in await db.fetch_each(lanes.OF_GROUPS, parts)]
    waiting = Counter[str]()
    for lane in found:
        waiting[lane.grp] += lane.size
    largest = sorted(names, key=lambda name: (-waiting[name], name))[:limit]
    if not largest:
        return []
    active = await limits.count_active(db, key, largest)
    chosen = set(largest)
    oldest: dict[str, int] = {}
    for name, at in await _fronts(db, key, [lane for lane in found if lane.grp in chosen]):
        oldest[name] = min(at, oldest.get(name, at))
    return [
        GroupState(
            name=name,
            waiting=waiting[name],
            active=active.get(name, 0),
            oldest_ready_at=oldest.get(name),
            held_until=held.get(name),
        )
        for name in largest
    ]


async def sequences(
    db: Connection, key: int, names: Sequence[str] | None, limit: int
) -> list[SequenceState]:
    if names is None:
        source = (
            "{sequences@stopped} WHERE queue_key = :key AND blocked_at IS NOT NULL "
            "ORDER BY blocked_at LIMIT :most"
        )
        found = await db.fetch(f"SELECT {SEQUENCE_ROW} FROM {source}", key=key, most=limit)
        rows = [SequenceRow(*row) for row in found]
    else:
        ids = [sequence_id(name) for name in dict.fromkeys(names)]
        by_id = await read_sequences(db, key, ids)
        rows = [by_id[each] for each in ids if each in by_id][:limit]
    return [
        SequenceState(
            name=row.name, job=row.job, blocked=row.blocked_at is not None, behind=row.behind
        )
        for row in rows
        if row.name is not None and row.job is not None
    ]


async def queues(db: Connection) -> list[str]:
    # The inbox comes first: a queue that leaves it meanwhile has its row by the second query.
    rows = [
        *await db.fetch("SELECT DISTINCT queue FROM {jobs@inbox} WHERE state = 'new'"),
        *await db.fetch("SELECT name FROM {queuestate}"),
    ]
    return sorted({name for (name,) in rows})
