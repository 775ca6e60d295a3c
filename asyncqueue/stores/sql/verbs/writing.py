"""The verbs of producers and operators."""

from __future__ import annotations

from collections.abc import Sequence

from asyncqueue.errors import PayloadTooLarge
from asyncqueue.stores.contract.records import NewJob, ScheduleWrite, Signal, StoredSchedule
from asyncqueue.stores.contract.store import BATCH, Action
from asyncqueue.stores.sql.dialects.base import Connection, RowLocked
from asyncqueue.stores.sql.schema import encoding, migrations
from asyncqueue.stores.sql.schema.rows import INBOX, JOB, JobRow
from asyncqueue.stores.sql.schema.tables import JOBS, NEVER, SCHEDULES, key_of
from asyncqueue.stores.sql.signals.subscribers import Notice
from asyncqueue.stores.sql.verbs.exchange import EXPIRED, SPENT, forget_workers
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import STATES, State

CROWD = 100
"""A producer that would leave more jobs than this in the inbox admits them itself."""

_FITS: dict[Action, Sequence[State]] = {
    "cancel": ("scheduled", "waiting", "active"),
    "retry": ("scheduled", "failed", "cancelled"),
    "delete": STATES,
}
_COLUMNS = (
    *("queue_key", "queue", "state", "attempts", "enqueued_at", "ready_at"),
    *("id", "task", "tier", "grp", "meta", "payload"),
)
_BEFORE_ADDING = (
    f"SELECT {{now}}, {migrations.VERSION}, "
    f"(SELECT seq FROM {INBOX} ORDER BY seq LIMIT 1 OFFSET {CROWD})"
)


async def add(db: Connection, queue: str, jobs: Sequence[NewJob], *, fail_fast: bool) -> list[bool]:
    [(now, version, crowded)] = await db.fetch(_BEFORE_ADDING, key=key_of(queue))
    migrations.refuse_newer(version)
    if fail_fast:
        await db.dialect.refuse_held(db, key_of(queue), [job.id for job in jobs])
    answers = await _insert(db, queue, jobs, now, {})
    if crowded is not None or len(jobs) > CROWD:
        await db.set_nowait(False)
        await admit(db, queue)
    return answers


async def add_in(db: Connection, queue: str, jobs: Sequence[NewJob]) -> list[bool]:
    """Add jobs in a transaction that may stay open for long, so lock only the new rows."""
    try:
        [(now, version)] = await db.fetch(f"SELECT {{now}}, {migrations.VERSION}")
        migrations.refuse_newer(version)
        # An insert that meets a duplicate would, on MySQL, lock the job that is there.
        existing = await _metas(db, queue, [job.id for job in jobs])
    except Exception as error:
        if not db.dialect.is_too_new(error):
            raise
        # First use has just made the tables. The caller can't read them, but can insert.
        [(now,)], existing = await db.fetch("SELECT {now}"), {}
    answers = await _insert(db, queue, jobs, now, existing)
    for sql in db.dialect.announce(db.notices):
        await db.execute(sql)
    return answers


async def _insert(
    db: Connection, queue: str, jobs: Sequence[NewJob], now: int, existing: dict[str, bytes]
) -> list[bool]:
    key = key_of(queue)
    fresh: dict[str, bytes] = {}
    rows = []
    for job in jobs:
        if job.id in fresh or job.id in existing:
            continue
        if reason := db.dialect.refusal(job.payload):
            raise PayloadTooLarge(f"{job.task}(): the payload {reason}")
        fresh[job.id] = job.meta
        ready_at = now + job.delay if job.at is None else max(now, job.at)
        common = (key, queue, "new", 0, now, ready_at)
        rows.append((*common, job.id, job.task, -job.priority, job.group, job.meta, job.payload))
    if rows:
        statements = db.dialect.insert(JOBS, _COLUMNS, rows, replace=False)
        if sum([await db.run(statement) for statement in statements]) != len(rows):
            fresh = await _metas(db, queue, list(fresh))
        db.notices.append(Notice(key, Signal.ADDED))
    metas = existing | fresh
    return [metas.get(job.id) == job.meta for job in jobs]


async def _metas(db: Connection, queue: str, ids: Sequence[str]) -> dict[str, bytes]:
    sql = "SELECT id, meta FROM {jobs@id} WHERE id IN :ids AND queue_key = :key"
    rows = await db.fetch(sql, ids=ids, key=key_of(queue)) if ids else ()
    return {row[0]: encoding.blob(row[1]) for row in rows}


async def admit(db: Connection, queue: str) -> bool:
    """Admit a batch from the inbox, and say whether more is left."""
    locked = await LockedQueue.open(db, queue)
    await locked.close()
    return locked.inbox_pending


async def change(
    db: Connection,
    queue: str,
    action: Action,
    ids: Sequence[str],
    only: State | None,
    keep: int | None,
) -> int | None:
    """None means that one of the jobs is still in the inbox: nothing was done, so ask again."""
    locked = await LockedQueue.open_existing(db, queue)
    if locked is None:
        return 0
    found = await locked.jobs(ids)
    if any(job.state == "new" for job in found.values()):
        await locked.close()
        return None
    jobs = [found[name] for name in dict.fromkeys(ids) if name in found]
    jobs = [job for job in jobs if job.state in _FITS[action] and only in (None, job.state)]
    if action == "delete" and await db.dialect.undeletable(db, locked.key, [j.id for j in jobs]):
        raise RowLocked  # waiting here, with the queue locked, would stop its workers
    await locked.load_lanes(j.grp for j in jobs if action == "retry" or j.state == "waiting")
    for job in jobs:
        locked.revoke(job)
        if action == "cancel":
            locked.finish(job, "cancelled", keep, requeued_by=None, passed_at=None)
        elif action == "retry":
            if job.state != "scheduled":
                cleared = dict.fromkeys(["progress", "note", "expires_at", "started_at"])
                locked.writes.update(job.seq, {"attempts": 0, **cleared})
            locked.to_back(job, ready_at=locked.now)
    if action == "delete":
        locked.delete(jobs)
    await locked.close()
    return len(jobs)


async def prune(db: Connection, queue: str, limit: int) -> int:
    locked = await LockedQueue.open_existing(db, queue)
    if locked is None:
        return 0
    now = locked.now
    rows = await locked.fetch(f"SELECT {JOB} FROM {EXPIRED} LIMIT :most", now=now, most=limit)
    held = await db.dialect.undeletable(db, locked.key, [row[1] for row in rows])
    jobs = [JobRow(*row) for row in rows if row[1] not in held]
    locked.delete(jobs)
    if spent := await locked.fetch(f"SELECT grp FROM {SPENT} LIMIT {BATCH}", now=now):
        sql = "DELETE FROM {rates} WHERE grp IN :groups AND queue_key = :key"
        locked.writes.execute(sql, groups=[row[0] for row in spent])
    forget_workers(locked)
    await locked.close()
    return len(jobs)


async def set_paused(db: Connection, queue: str, paused: bool) -> None:
    locked = await LockedQueue.open(db, queue)
    locked.row.paused = int(paused)
    locked.wake = True
    await locked.close()


async def set_limits(db: Connection, queue: str, layer: str, limits: Limits | None) -> None:
    locked = await LockedQueue.open(db, queue)
    before = locked.limits.group_limit
    setattr(locked.row, f"{layer}_limits", encoding.pack_limits(limits))
    if locked.limits.group_limit != before:
        await locked.reopen_until(NEVER)
    locked.wake = True
    await locked.close()


async def write_schedules(
    db: Connection, queue: str, writes: Sequence[ScheduleWrite]
) -> list[bool]:
    locked = await LockedQueue.open(db, queue)
    sql = "SELECT id, revision FROM {schedules} WHERE queue_key = :key AND id IN :ids"
    rows = await locked.fetch(sql, ids=[write.id for write in writes])
    revisions: dict[str, str | None] = {row[0]: row[1] for row in rows}
    final: dict[str, StoredSchedule | None] = {}
    jobs: list[NewJob] = []
    answers = []
    for write in writes:
        wanted = write.schedule.revision if write.schedule else None
        if revisions.get(write.id) == write.expect:
            revisions[write.id], final[write.id] = wanted, write.schedule
            jobs += write.jobs
        answers.append(revisions.get(write.id) == wanted)
    locked.writes.put(
        SCHEDULES,
        [
            {"id": name, "revision": kept.revision, "due_at": kept.due_at, "data": kept.data}
            for name, kept in final.items()
            if kept
        ],
    )
    if removed := [name for name, kept in final.items() if kept is None]:
        locked.writes.execute(
            "DELETE FROM {schedules} WHERE queue_key = :key AND id IN :ids", ids=removed
        )
    if jobs:
        await db.set_nowait(
            True
        )  # waiting for an id, with the queue locked, would stop its workers
        await db.dialect.refuse_held(db, locked.key, [job.id for job in jobs])
        for start in range(0, len(jobs), BATCH):
            await _insert(db, queue, jobs[start : start + BATCH], locked.now, {})
        await db.set_nowait(False)
    locked.wake |= bool(final)
    await locked.close()
    return answers
