"""Deleting what has outlived its use: jobs, bookkeeping, and whole queues."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.schema import tables
from asyncqueue.stores.sql.schema.rows import BY_ID, JobRow
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.stores.sql.verbs import outbox, promotion, receipts, reclaiming
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values.model import STATES

ROUNDS = 10
"""The most batches of each kind of bookkeeping that one pruning deletes."""
RENEWAL = 86_400_000


@dataclass(frozen=True)
class _Lapsing:
    """A table whose rows are of no use after their `keep_until`."""

    table: str
    index: str
    name: str
    """The first column of its key."""

    @property
    def lapsed(self) -> str:
        return (
            f"{{{self.table}@{self.index}}} WHERE queue_key = :key AND keep_until <= :now "
            f"ORDER BY keep_until"
        )


_JOBS = _Lapsing("jobs", "expiry", "id")
_RECEIPTS = _Lapsing("receipts", "outdated", "id")
_BOOKKEEPING = (
    _Lapsing("groups", "spent", "grp"),
    _Lapsing("sequences", "unused", "id"),
    _RECEIPTS,
)
_ANY_LAPSED = "SELECT " + ", ".join(
    f"(SELECT keep_until FROM {each.lapsed} LIMIT 1)" for each in (_JOBS, *_BOOKKEEPING)
)


async def is_needed(locked: LockedQueue) -> bool:
    [times] = await locked.fetch(f"{_ANY_LAPSED}, ({reclaiming.FIRST_DEAD})", now=locked.now)
    return any(at is not None for at in times)


async def prune(locked: LockedQueue, limit: int) -> int:
    jobs = await locked.select(f"{_JOBS.lapsed} LIMIT :most", now=locked.now, most=limit)
    pruned = await _delete_outlived(locked, jobs)
    await promotion.expire(locked, locks=False)
    [(_, *times)] = await locked.fetch(_ANY_LAPSED, now=locked.now)
    for each, at in zip(_BOOKKEEPING, times, strict=True):
        # Several batches, because callers come back at once only while there are jobs to prune.
        for _ in range(0 if at is None else ROUNDS):
            if await _delete_lapsed(locked, each) < BATCH:
                break
    forget_workers(locked)
    return len(pruned)


async def _delete_lapsed(locked: LockedQueue, table: _Lapsing) -> int:
    sql = f"SELECT {table.name} FROM {table.lapsed} LIMIT {BATCH}"
    names = [name for (name,) in await locked.fetch(sql, now=locked.now)]
    if names and table is _RECEIPTS:
        await _renew_receipts(locked, names)
    if names:
        # COALESCE keeps a planner from reading through the index of times.
        await locked.db.execute(
            f"DELETE FROM {{{table.table}}} WHERE {table.name} IN :names AND queue_key = :key "
            f"AND COALESCE(keep_until, {NEVER}) <= :now",
            names=names,
            key=locked.key,
            now=locked.now,
        )
    return len(names)


async def _renew_receipts(locked: LockedQueue, ids: Sequence[str]) -> None:
    """Keep the receipts that last as long as a job does, if that job is still there."""
    merged = await receipts.merged_into(locked.db, locked.key, ids)
    jobs = await locked.jobs(list(set(merged.values())))
    if ids := [name for name, into in merged.items() if into in jobs]:
        await locked.db.execute(
            "UPDATE {receipts} SET keep_until = :until "
            "WHERE id IN :ids AND queue_key = :key AND kind = 'alias'",
            until=locked.now + RENEWAL,
            ids=ids,
            key=locked.key,
        )


async def free_ids(locked: LockedQueue, ids: Collection[str]) -> set[str]:
    """Prune those of these jobs that have outlived their retention, and return their ids."""
    if not ids:
        return set()
    source = f"{BY_ID} AND COALESCE(keep_until, {NEVER}) <= :now"
    return await _delete_outlived(locked, await locked.select(source, ids=[*ids], now=locked.now))


async def _delete_outlived(locked: LockedQueue, jobs: Sequence[JobRow]) -> set[str]:
    """Delete finished jobs, but none that would have to be waited for. Returns their ids."""
    in_use = await locked.db.dialect.undeletable(locked.db, locked.key, [job.id for job in jobs])
    jobs = [job for job in jobs if job.id not in in_use]
    locked.delete(jobs, silently=True)
    await locked.flush()
    return {job.id for job in jobs}


def forget_workers(locked: LockedQueue, but: str = "") -> None:
    locked.writes.execute(
        "DELETE FROM {workers} WHERE queue_key = :key AND id <> :but AND keep_until <= :now "
        "AND COALESCE(live_until, 0) <= :now",
        but=but,
        now=locked.now,
    )


async def remove(locked: LockedQueue) -> bool:
    [found] = await locked.fetch(
        f"SELECT (SELECT id FROM {outbox.OLDEST} LIMIT 1), "
        "(SELECT MIN(id) FROM {schedules} WHERE queue_key = :key), "
        "(SELECT MIN(id) FROM {workers} WHERE queue_key = :key AND live_until > :now)",
        now=locked.now,
    )
    if any(each is not None for each in found) or any(getattr(locked.row, s) for s in STATES):
        return False
    while await reclaiming.reclaim(locked.db, locked.key):
        pass
    for each in _BOOKKEEPING:
        source = f"{{{each.table}@{each.index}}} WHERE queue_key = :key AND keep_until IS NOT NULL"
        await locked.db.execute(f"DELETE FROM {source}", key=locked.key)
    for table in (tables.WORKERS, tables.REVOKED, tables.STATS, tables.QUEUES):
        sql = f"DELETE FROM {{{table.name}}} WHERE queue_key = :key"
        await locked.db.execute(sql, key=locked.key)
    return True
