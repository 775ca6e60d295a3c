"""Adding jobs, by way of the inbox."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from asyncqueue.errors import PayloadTooLarge
from asyncqueue.stores.contract.records import Added, NewJob, Notification
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection, RowLocked, T, Work
from asyncqueue.stores.sql.schema import migrations
from asyncqueue.stores.sql.schema.encoding import blob
from asyncqueue.stores.sql.schema.extras import Extras
from asyncqueue.stores.sql.schema.rows import BY_ID, INBOX
from asyncqueue.stores.sql.schema.tables import JOBS, KEYS, key_of
from asyncqueue.stores.sql.signals.subscribers import Notice
from asyncqueue.stores.sql.verbs import keys, outbox, pruning, receipts, transaction
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

CROWD = 100
"""A producer that would leave more jobs than this in the inbox admits them itself."""

Aside = Callable[[Work[Any]], Awaitable[object]]
"""Runs work that takes the queue's lock, for a caller whose own transaction must not."""

_COLUMNS = (
    *("queue_key", "queue", "state", "attempts", "enqueued_at", "ready_at"),
    *("id", "task", "tier", "grp", "meta", "payload"),
)
_KEY_COLUMNS = ("queue_key", "task", "name", "pending")
_BEFORE_ADDING = (
    f"SELECT {{now}}, {migrations.VERSION}, "
    f"(SELECT seq FROM {INBOX} ORDER BY seq LIMIT 1 OFFSET {CROWD})"
)
_BEFORE_ADDING_KEYS = (
    f"{_BEFORE_ADDING}, (SELECT COUNT(*) FROM {keys.NAMED}), "
    f"(SELECT COUNT(*) FROM {receipts.ABSORBED})"
)


@dataclass(frozen=True, slots=True)
class _Existing:
    """A job that has the id of one that is being added."""

    meta: bytes
    first_meta: str | None = None
    outlived: bool = False

    def is_from(self, job: NewJob) -> bool:
        if self.first_meta:
            return self.first_meta == keys.digest(job.meta)
        return self.meta == job.meta


async def add(db: Connection, queue: str, jobs: Sequence[NewJob], *, again: bool) -> list[Added]:
    """Add jobs, in a transaction that waits for no row.

    The first try assumes that the ids and keys are new, and needs no lock if they are. Where that
    turns out wrong too late to mend, it raises `RowLocked`, and the caller tries `again`.
    """
    key, ids = key_of(queue), [job.id for job in jobs]
    names = [job.key.name for job in jobs if job.key]
    [(now, oldest, crowded, *known)] = await db.fetch(
        _BEFORE_ADDING_KEYS if names else _BEFORE_ADDING,
        key=key,
        ids=ids,
        names=names,
    )
    migrations.refuse_newer(oldest)
    if again:
        await db.dialect.refuse_held(db, key, ids)
    admit = crowded is not None or len(jobs) > CROWD
    if again or any(known) or not _are_distinct(jobs, keyed=len(names)):
        return await _add_carefully(db, queue, jobs, now, admit=admit)
    existing = await _insert_assuming_new(db, queue, jobs, now)
    if admit:
        await _patiently(db, transaction.locking(queue, transaction.inbox_pending))
    return [*_answers(jobs, existing)] if existing else [True] * len(jobs)


async def _add_carefully(
    db: Connection, queue: str, jobs: Sequence[NewJob], now: int, *, admit: bool
) -> list[Added]:
    """Add jobs whose ids or keys may be taken. Admitting a keyed job tells what absorbs it."""
    existing = await _read_existing(db, key_of(queue), [job.id for job in jobs], now)
    if outlived := _outlived(jobs, existing):
        await _patiently(db, _freeing(queue, outlived))
        await db.set_nowait(True)
        existing = {name: job for name, job in existing.items() if name not in outlived}
    existing = await _insert_missing(db, queue, jobs, now, existing)
    follows, keyed = _follows(jobs, existing), any(job.key for job in jobs)
    absorbed: dict[str, str] = {}
    if admit or follows or keyed:
        verb = partial(_admit, follows=follows, whole_inbox=keyed)
        absorbed = await _patiently(db, transaction.locking(queue, verb))
    return [
        (job.key and absorbed.get(job.id)) or own
        for job, own in zip(jobs, _answers(jobs, existing), strict=True)
    ]


def _are_distinct(jobs: Sequence[NewJob], keyed: int) -> bool:
    if len({job.id for job in jobs}) < len(jobs):
        return False
    return not keyed or len({(job.task, job.key.name) for job in jobs if job.key}) == keyed


async def _patiently(db: Connection, work: Work[T]) -> T:
    await db.set_nowait(False)
    return await work(db)


async def _insert_assuming_new(
    db: Connection, queue: str, jobs: Sequence[NewJob], now: int
) -> dict[str, _Existing]:
    key = key_of(queue)
    wanted = [(key, job.task, job.key.name, job.id) for job in jobs if job.key]
    if wanted and await db.insert_new(KEYS, _KEY_COLUMNS, wanted) < len(wanted):
        raise RowLocked
    if await _insert(db, queue, jobs, now, resolved=True) == len(jobs):
        return {}
    existing = await _read_existing(db, key, [job.id for job in jobs], now)
    if any(job.key or job.callback for job in jobs) or _outlived(jobs, existing):
        raise RowLocked
    return _with_gaps_filled(existing, jobs)


def _with_gaps_filled(
    existing: dict[str, _Existing], jobs: Sequence[NewJob]
) -> dict[str, _Existing]:
    """An id that can't be read after an insert belongs to a job outside the snapshot, or gone."""
    return {job.id: _Existing(b"", first_meta="unknown") for job in jobs} | existing


async def _insert_missing(
    db: Connection,
    queue: str,
    jobs: Sequence[NewJob],
    now: int,
    existing: dict[str, _Existing],
    *,
    from_caller: bool = False,
) -> dict[str, _Existing]:
    """Insert the first job of each id that isn't `existing`. Returns those that do exist."""
    missing: dict[str, NewJob] = {}
    for job in jobs:
        if job.id not in existing:
            missing.setdefault(job.id, job)
    fresh = list(missing.values())
    if await _insert(db, queue, fresh, now, resolved=False, from_caller=from_caller) == len(fresh):
        return existing
    found = await _read_existing(db, key_of(queue), list(missing), now)
    return existing | _with_gaps_filled(found, fresh)


def _answers(jobs: Sequence[NewJob], existing: dict[str, _Existing]) -> list[bool]:
    metas: dict[str, bytes] = {}
    return [
        existing[job.id].is_from(job)
        if job.id in existing
        else metas.setdefault(job.id, job.meta) == job.meta
        for job in jobs
    ]


def _follows(jobs: Sequence[NewJob], existing: Collection[str]) -> list[tuple[str, bytes]]:
    """The followers of the jobs that weren't inserted, which go to those that have their ids."""
    taken, follows = set(existing), []
    for job in jobs:
        if job.callback and job.id in taken:
            follows.append((job.id, job.callback))
        taken.add(job.id)
    return follows


async def _admit(
    locked: LockedQueue, follows: Sequence[tuple[str, bytes]], *, whole_inbox: bool
) -> dict[str, str]:
    while whole_inbox and locked.inbox_pending:
        await transaction.admit(locked)
    await outbox.follow(locked, [(locked.absorbed.get(name, name), each) for name, each in follows])
    return locked.absorbed


async def add_in(db: Connection, queue: str, jobs: Sequence[NewJob], aside: Aside) -> list[bool]:
    """Add jobs in a transaction that may stay open for long, so lock only the new rows."""
    try:
        [(now, oldest)] = await db.fetch(f"SELECT {{now}}, {migrations.VERSION}")
        migrations.refuse_newer(oldest)
        # An insert that meets a duplicate would, on MySQL, lock the job that is there.
        existing = await _read_existing(db, key_of(queue), [job.id for job in jobs], now)
    except Exception as error:
        if not db.dialect.is_too_new(error):
            raise
        # First use has just made the tables. The caller can't read them, but can insert.
        now, existing = await db.now(), {}
    if outlived := _outlived(jobs, existing):
        await aside(_freeing(queue, outlived))
        existing = {name: job for name, job in existing.items() if name not in outlived}
    if follows := [(job.id, job.callback) for job in jobs if job.callback and job.id in existing]:
        await aside(transaction.locking(queue, lambda locked: outbox.follow(locked, follows)))
    existing = await _insert_missing(db, queue, jobs, now, existing, from_caller=True)
    for sql in db.dialect.announce(db.notices):
        await db.execute(sql)
    return _answers(jobs, existing)


async def add_locked(locked: LockedQueue, jobs: Sequence[NewJob]) -> None:
    """Add and admit jobs as a part of another verb."""
    db = locked.db
    await transaction.follow_through(locked)
    await locked.flush()
    for start in range(0, len(jobs), BATCH):
        batch = jobs[start : start + BATCH]
        existing = await _read_existing(db, locked.key, [job.id for job in batch], locked.now)
        for name in await pruning.free_ids(locked, _outlived(batch, existing)):
            del existing[name]
        existing = await _insert_missing(db, locked.queue, batch, locked.now, existing)
        await transaction.admit(locked)
        await _admit(locked, _follows(batch, existing), whole_inbox=False)


def _outlived(jobs: Sequence[NewJob], existing: dict[str, _Existing]) -> set[str]:
    """The ids whose jobs count as absent: their retention is over, and this is no replay."""
    first = {job.id: job for job in reversed(jobs)}
    return {name for name, old in existing.items() if old.outlived and not old.is_from(first[name])}


def _freeing(queue: str, ids: Collection[str]) -> Work[set[str]]:
    return transaction.locking(queue, lambda locked: pruning.free_ids(locked, ids))


async def _read_existing(
    db: Connection, key: int, ids: Sequence[str], now: int
) -> dict[str, _Existing]:
    rows = await db.fetch(f"SELECT id, meta, expires_at, extras FROM {BY_ID}", ids=ids, key=key)
    return {
        name: _Existing(
            blob(meta),
            Extras.unpack(extras).first_meta if extras else None,
            expires_at is not None and expires_at <= now,
        )
        for name, meta, expires_at, extras in rows
    }


async def _insert(
    db: Connection,
    queue: str,
    jobs: Sequence[NewJob],
    now: int,
    *,
    resolved: bool,
    from_caller: bool = False,
) -> int:
    """Returns how many of the ids were new. `resolved` keyed jobs have their keys' rows already."""
    key = key_of(queue)
    rows, extras = [], []
    for job in jobs:
        if reason := db.dialect.refusal(job.payload):
            raise PayloadTooLarge(f"{job.task}(): the payload {reason}")
        ready_at = now + job.delay if job.at is None else max(now, job.at)
        expires_at = job.expires_at if job.expires_in is None else now + job.expires_in
        packed = None
        if job.key or job.callback or expires_at is not None:
            packed = Extras(
                key=job.key,
                unresolved=bool(job.key) and not resolved,
                from_caller=bool(job.key) and from_caller,
                expires_at=expires_at,
                callbacks=[job.callback] if job.callback else [],
            ).pack()
        if job.key and resolved:
            ready_at = max(ready_at, keys.debounced(job.key, now, now))
        common = (key, queue, "new", 0, now, ready_at)
        own = (job.id, job.task, -job.priority, job.group, job.meta, job.payload)
        rows.append(common + own)
        extras.append(packed)
    if rows:
        db.notices.append(Notice(key, Notification.ADDED))
    if any(extras):
        fuller = [(*row, packed) for row, packed in zip(rows, extras, strict=True)]
        return await db.insert_new(JOBS, (*_COLUMNS, "extras"), fuller)
    return await db.insert_new(JOBS, _COLUMNS, rows)
