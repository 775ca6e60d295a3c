"""What the holder of a job's lock may do between exchanges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from asyncqueue.stores.contract.records import Amendment, Notification
from asyncqueue.stores.contract.store import FORMAT
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema import migrations
from asyncqueue.stores.sql.schema.rows import BY_ID, BY_SEQ, Watch
from asyncqueue.stores.sql.schema.tables import JOBS, key_of
from asyncqueue.stores.sql.signals.subscribers import Notice
from asyncqueue.stores.sql.verbs import changes, transaction
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

Lock = tuple[str, str]


class _Lease(NamedTuple):
    id: str
    token: str
    seq: int
    locked_until: int
    now: int


_LEASES = "SELECT id, token, seq, locked_until, {now} FROM "


async def _leases(db: Connection, sql: str, **params: object) -> dict[Lock, _Lease]:
    leases = map(_Lease._make, await db.fetch(_LEASES + sql, **params))
    return {(lease.id, lease.token): lease for lease in leases}


async def extend(
    db: Connection, queue: str, locks: Sequence[Lock], lease: int
) -> tuple[list[Lock], list[Lock]]:
    """Renew locks without waiting for anyone. Return the lost ones, and those to try again."""
    found = await _leases(db, BY_ID, key=key_of(queue), ids=[job for job, _ in locks])
    held = {lock: found[lock] for lock in locks if lock in found}
    lost = [lock for lock in locks if lock not in held]
    if not held:
        return lost, []
    until = max(each.now for each in held.values()) + lease
    if any(each.locked_until > until for each in held.values()):
        # Bringing an expiry forward changes the queue's deadline, so it takes the queue's lock.
        shorten = transaction.locking(queue, lambda locked: _shorten(locked, locks, lease))
        return await shorten(db), []
    seqs = [each.seq for each in held.values()]
    won = await _leases(db, f"{BY_SEQ} FOR UPDATE SKIP LOCKED", seqs=seqs)
    # A later renewal may have overtaken this one, and an expiry must never be shortened here.
    seqs = [each.seq for lock, each in won.items() if lock in held and each.locked_until < until]
    if seqs:
        await db.run_all([*db.dialect.update(JOBS, ["locked_until"], [(until, s) for s in seqs])])
    return lost, [lock for lock in held if lock not in won]


async def _shorten(locked: LockedQueue, locks: Sequence[Lock], lease: int) -> list[Lock]:
    jobs = await locked.jobs([job for job, _ in locks])
    lost = []
    for name, token in locks:
        if name in jobs and jobs[name].token == token:
            locked.set_deadline(jobs[name], locked.now + lease)
        else:
            lost.append((name, token))
    return lost


async def amend(locked: LockedQueue, amendments: Sequence[Amendment]) -> list[bool]:
    jobs = await locked.jobs([each.id for each in amendments])
    answers = []
    for each in amendments:
        answers.append(each.id in jobs and jobs[each.id].token == each.token)
        if answers[-1]:
            columns = {"note": each.note.encode(), "attempts": each.attempts}
            locked.writes.update(jobs[each.id].seq, columns)
    return answers


async def progress(db: Connection, key: int, name: str, token: str, data: bytes) -> bool:
    """Each statement may commit by itself, and none holds the queue's lock."""
    sql = "SELECT seq FROM {jobs@id} WHERE id = :id AND queue_key = :key AND token = :token"
    rows = await db.fetch(sql, id=name, key=key, token=token)
    if not rows:
        return False
    [(seq,)] = rows
    held = "WHERE seq = :seq AND token = :token"
    sql = f"UPDATE {{jobs@seq}} SET progress = :data {held}"
    await db.execute(sql, data=data, seq=seq, token=token)
    # Read after the write: a watcher that came too late for this reads the new progress itself.
    sql = f"SELECT watched, {migrations.VERSION} FROM {{jobs@seq}} {held}"
    rows = await db.fetch(sql, seq=seq, token=token)
    if not rows:
        return False
    [(watched, oldest)] = rows
    if watched == Watch.EVERY_CHANGE:
        await db.run_all(changes.entry(db, key, [name]))
    if oldest < FORMAT:
        # Watchers of format 1 mark no job, and poll this counter.
        await db.execute(
            "UPDATE {queues} SET changed = changed + 1 WHERE queue_key = :key", key=key
        )
    if watched == Watch.EVERY_CHANGE or oldest < FORMAT:
        db.notices.append(Notice(key, Notification.CHANGED, (name,)))
    return True
