"""What the holder of a job's lock may do between exchanges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from asyncqueue.errors import PayloadTooLarge
from asyncqueue.stores.contract.records import Amendment
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import pack_callbacks, unpack_callbacks
from asyncqueue.stores.sql.schema.rows import BY_ID, BY_SEQ, Watch
from asyncqueue.stores.sql.schema.tables import JOBS, key_of
from asyncqueue.stores.sql.verbs import change_log, revoked_locks, transaction
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

Lock = tuple[str, str]


class _Lease(NamedTuple):
    id: str
    token: str
    locked_until: int
    now: int
    seq: int = 0
    """Of the job. A revoked lock has none."""


_OF_JOBS = "SELECT id, locked_by, locked_until, {now}, seq FROM "
_REVOKED = (
    "SELECT id, locked_by, locked_until, {now} FROM {revoked} WHERE queue_key = :key AND id IN :ids"
)


async def _leases(
    db: Connection, sql: str, locks: Sequence[Lock], **params: Any
) -> dict[Lock, _Lease]:
    """Those of the locks that the query finds."""
    rows = await db.fetch(sql, ids=[job for job, _ in locks], **params) if locks else ()
    found = {(row[0], row[1]): _Lease(*row) for row in rows}
    return {lock: found[lock] for lock in locks if lock in found}


async def extend(
    db: Connection, queue: str, locks: Sequence[Lock], lease: int
) -> tuple[list[Lock], list[Lock]]:
    """Renew locks without waiting for anyone. Return the lost ones, and those to try again."""
    key = key_of(queue)
    held = await _leases(db, _OF_JOBS + BY_ID, locks, key=key)
    lost = [lock for lock in locks if lock not in held]
    revoked = await _leases(db, _REVOKED, lost, key=key)
    if not (leases := [*held.values(), *revoked.values()]):
        return lost, []
    until = max(each.now for each in leases) + lease
    if any(each.locked_until > until for each in leases):
        # Bringing an expiry forward changes the queue's deadline, so it takes the queue's lock.
        shorten = transaction.locking(queue, lambda locked: _shorten(locked, locks, lease))
        return await shorten(db), []
    seqs = [each.seq for each in held.values()]
    won = await _leases(db, f"{_OF_JOBS}{BY_SEQ} FOR UPDATE SKIP LOCKED", [*held], seqs=seqs)
    # A later renewal may have overtaken this one, and an expiry must never be shortened here.
    if seqs := [each.seq for each in won.values() if each.locked_until < until]:
        await db.run_all([*db.dialect.update(JOBS, ["locked_until"], [(until, s) for s in seqs])])
    won |= await _leases(db, f"{_REVOKED} FOR UPDATE SKIP LOCKED", [*revoked], key=key)
    await db.fetch_each(
        f"UPDATE {{revoked}} SET locked_until = :until {revoked_locks.ONE} "
        "AND locked_until < :until",
        [
            {"key": key, "id": job, "token": token, "until": until}
            for job, token in won.keys() & revoked
        ],
    )
    return lost, [lock for lock in (*held, *revoked) if lock not in won]


async def extend_in_turn(db: Connection, key: int, locks: Sequence[Lock], lease: int) -> None:
    """Renew locks whose rows are seldom free, such as those of jobs that write streams.

    Each statement commits by itself, so none waits for a row while it holds another.
    """
    for each in (await _leases(db, _OF_JOBS + BY_ID, locks, key=key)).values():
        await db.execute(
            "UPDATE {jobs@seq} SET locked_until = :until "
            "WHERE seq = :seq AND locked_by = :token AND locked_until < :until",
            until=each.now + lease,
            seq=each.seq,
            token=each.token,
        )


async def _shorten(locked: LockedQueue, locks: Sequence[Lock], lease: int) -> list[Lock]:
    jobs = await locked.jobs([job for job, _ in locks])
    lost = []
    for name, token in locks:
        if name in jobs and jobs[name].locked_by == token:
            locked.set_deadline(jobs[name], locked.now + lease)
        else:
            locked.revoked.renew(name, token, locked.now + lease)
            lost.append((name, token))
    return lost


async def amend(locked: LockedQueue, amendments: Sequence[Amendment]) -> list[bool]:
    jobs = await locked.jobs([each.id for each in amendments])
    answers = []
    for each in amendments:
        answers.append(each.id in jobs and jobs[each.id].locked_by == each.token)
        if not answers[-1]:
            continue
        if reason := locked.db.dialect.refusal(each.payload or b""):
            raise PayloadTooLarge(f"{jobs[each.id].task}(): the payload {reason}")
        note = None if each.note is None else each.note.encode()
        given = {"note": note, "attempts": each.attempts, "payload": each.payload}
        if columns := {name: value for name, value in given.items() if value is not None}:
            locked.writes.update(jobs[each.id].seq, columns)
        if spent := set(each.spent_callbacks):
            kept = [c for c in unpack_callbacks(jobs[each.id].callbacks) if c not in spent]
            locked.update(jobs[each.id], callbacks=pack_callbacks(kept))
    return answers


async def progress(db: Connection, key: int, name: str, token: str, data: bytes) -> bool:
    """Each statement may commit by itself, and none holds the queue's lock."""
    sql = "SELECT seq FROM {jobs@id} WHERE id = :id AND queue_key = :key AND locked_by = :token"
    rows = await db.fetch(sql, id=name, key=key, token=token)
    if not rows:
        return False
    [(seq,)] = rows
    mine = "WHERE seq = :seq AND locked_by = :token"
    sql = f"UPDATE {{jobs@seq}} SET progress = :data {mine}"
    await db.execute(sql, data=data, seq=seq, token=token)
    # Read after the write: a watcher that came too late for this reads the new progress itself.
    rows = await db.fetch(f"SELECT watched FROM {{jobs@seq}} {mine}", seq=seq, token=token)
    if rows and rows[0][0] == Watch.EVERY_CHANGE:
        await db.run_all(change_log.note(db, key, [name]))
    return bool(rows)
