"""Adding jobs, by way of the inbox."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

from asyncqueue.errors import PayloadTooLarge
from asyncqueue.stores.contract.records import Added, IdTaken, Key, NewJob, Notification
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection, RowLocked, T, Work
from asyncqueue.stores.sql.notifications.subscribers import Notice
from asyncqueue.stores.sql.schema.encoding import blob, pack_callbacks
from asyncqueue.stores.sql.schema.rows import BY_ID, INBOX, VERSION, Arrival
from asyncqueue.stores.sql.schema.tables import JOBS, key_of
from asyncqueue.stores.sql.schema.version import refuse_newer
from asyncqueue.stores.sql.verbs import outbox, pruning, transaction
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

CROWD = 100
"""A producer that would leave more jobs than this in the inbox admits them itself."""

Aside = Callable[[Work[Any]], Awaitable[object]]
"""Runs work that takes the queue's lock, for a caller whose own transaction must not."""

_COLUMNS = (
    *("queue_key", "queue", "state", "attempts", "enqueued_at", "ready_at"),
    *("id", "task", "tier", "grp", "meta", "payload"),
)
_FEATURE_COLUMNS = (
    *("arrival", "start_by", "key_name", "debounce", "max_wait", "throttle"),
    *("sequence_name", "owner", "callbacks"),
)
_BEFORE_ADDING = (
    f"SELECT {{now}}, {VERSION}, (SELECT seq FROM {INBOX} ORDER BY seq LIMIT 1 OFFSET {CROWD})"
)
_NO_KEY = Key("")


@dataclass(frozen=True, slots=True)
class Existing:
    """A job that has the id of one that is being added."""

    task: str
    meta: bytes | None
    """What it was added with. None if it can't be read: it has gone, or is outside the snapshot."""
    owner: str | None = None
    outlived: bool = False

    def answer(self, job: NewJob) -> bool | IdTaken:
        return self.meta == job.meta if self.task == job.task else IdTaken(self.task)


@dataclass(slots=True)
class Addition:
    """What became of a batch, and what it leaves to be done under the queue's lock."""

    answers: list[Added]
    callbacks: list[tuple[str, bytes]] = field(default_factory=list)
    """The callbacks of jobs that weren't inserted, which go to those that have their ids."""
    shared: list[str] = field(default_factory=list)
    """The ids of jobs that now have more than one owner."""

    @property
    def needs_lock(self) -> bool:
        return bool(self.callbacks or self.shared)


async def add(db: Connection, queue: str, jobs: Sequence[NewJob], *, again: bool) -> list[Added]:
    """Add jobs, in a transaction that waits for no row.

    The first try assumes that the ids are new. Where that turns out wrong too late to mend, it
    raises `RowLocked`, and the caller tries `again`.
    """
    key = key_of(queue)
    [(now, version, crowded)] = await db.fetch(_BEFORE_ADDING, key=key)
    refuse_newer(version)
    existing: dict[str, Existing] = {}
    if again:
        await db.dialect.refuse_held(db, key, [job.id for job in jobs])
        existing = await read_existing(db, key, jobs, now)
        if ids := outlived(jobs, existing):
            await _patiently(db, freeing(queue, ids))
            await db.set_nowait(True)
            existing = {name: job for name, job in existing.items() if name not in ids}
    existing = await insert_missing(db, queue, jobs, now, existing)
    if existing and not again and (outlived(jobs, existing) or any(job.callback for job in jobs)):
        raise RowLocked
    addition = judge(jobs, existing)
    # Admitting a keyed job tells whether it is merged. Admitting a job of a sequence puts it before
    # those of callers' transactions that are still open.
    ordered = any(job.key or job.sequence for job in jobs)
    if ordered or addition.needs_lock or crowded is not None or len(jobs) > CROWD:
        verb = partial(finish, addition=addition, whole_inbox=ordered)
        merged = await _patiently(db, transaction.locking(queue, verb))
        return [
            merged.get(job.id, own) if job.key and isinstance(own, bool) else own
            for job, own in zip(jobs, addition.answers, strict=True)
        ]
    return addition.answers


async def add_locked(locked: LockedQueue, jobs: Sequence[NewJob]) -> list[Added]:
    """Add and admit jobs as a part of another verb."""
    db, answers = locked.db, []
    await transaction.follow_through(locked)
    await locked.flush()
    for start in range(0, len(jobs), BATCH):
        batch = jobs[start : start + BATCH]
        existing = await read_existing(db, locked.key, batch, locked.now)
        for name in await pruning.free_ids(locked, outlived(batch, existing)):
            del existing[name]
        addition = judge(batch, await insert_missing(db, locked.queue, batch, locked.now, existing))
        await transaction.admit(locked)
        await finish(locked, addition)
        answers += addition.answers
    return answers


async def _patiently(db: Connection, work: Work[T]) -> T:
    await db.set_nowait(False)
    return await work(db)


async def read_existing(
    db: Connection, key: int, jobs: Sequence[NewJob], now: int
) -> dict[str, Existing]:
    sql = f"SELECT seq, id, task, COALESCE(first_meta, meta), owner, keep_until FROM {BY_ID}"
    rows = await db.fetch(sql, ids=[job.id for job in jobs], key=key)
    # A caller's snapshot may show a deleted job beside its own with the same id. The later counts.
    return {
        name: Existing(task, blob(meta), owner, until is not None and until <= now)
        for _, name, task, meta, owner, until in sorted(rows, key=itemgetter(0))
    }


def outlived(jobs: Sequence[NewJob], existing: dict[str, Existing]) -> set[str]:
    """The ids whose jobs count as absent: their retention is over, and this is no replay."""
    first = {job.id: job for job in reversed(jobs)} if existing else {}
    return {
        name
        for name, old in existing.items()
        if old.outlived and old.answer(first[name]) is not True
    }


def freeing(queue: str, ids: Collection[str]) -> Work[set[str]]:
    return transaction.locking(queue, lambda locked: pruning.free_ids(locked, ids))


async def insert_missing(
    db: Connection,
    queue: str,
    jobs: Sequence[NewJob],
    now: int,
    existing: dict[str, Existing],
    *,
    from_caller: bool = False,
) -> dict[str, Existing]:
    """Insert the first job of each id that isn't `existing`. Returns those that do exist, which
    may include some that were just inserted."""
    missing: dict[str, NewJob] = {}
    for job in jobs:
        if job.id not in existing:
            missing.setdefault(job.id, job)
    fresh = list(missing.values())
    if await _insert(db, queue, fresh, now, from_caller=from_caller) == len(fresh):
        return existing
    unseen = {job.id: Existing(job.task, None) for job in fresh}
    return existing | unseen | await read_existing(db, key_of(queue), fresh, now)


def judge(jobs: Sequence[NewJob], existing: dict[str, Existing]) -> Addition:
    if not existing and len({job.id for job in jobs}) == len(jobs):
        return Addition([True] * len(jobs))
    addition = Addition([])
    inserted: dict[str, NewJob] = {}
    for job in jobs:
        old = existing.get(job.id)
        if old is None and (first := inserted.get(job.id)):
            old = Existing(first.task, first.meta, first.owner)
        if old is None:
            inserted[job.id] = job
        addition.answers.append(old is None or old.answer(job))
        if old is not None and old.task == job.task:
            if job.callback:
                addition.callbacks.append((job.id, job.callback))
            if old.owner and old.owner != job.owner:
                addition.shared.append(job.id)
    return addition


async def finish(
    locked: LockedQueue, addition: Addition, *, whole_inbox: bool = False
) -> dict[str, str]:
    """Do what a batch has left to be done. Returns which jobs were merged into which."""
    while whole_inbox and locked.inbox_pending:
        await transaction.admit(locked)
    merged = locked.merged
    for job in (await locked.jobs([merged.get(name, name) for name in addition.shared])).values():
        locked.update(job, owner=None)
    callbacks = [(merged.get(name, name), each) for name, each in addition.callbacks]
    await outbox.add_callbacks(locked, callbacks)
    return merged


async def _insert(
    db: Connection, queue: str, jobs: Sequence[NewJob], now: int, *, from_caller: bool
) -> int:
    """Returns how many of the ids were new."""
    key, rows, plain = key_of(queue), [], not from_caller
    for job in jobs:
        if reason := db.dialect.refusal(job.payload):
            raise PayloadTooLarge(f"{job.task}(): the payload {reason}")
        ready_at = now + job.delay if job.at is None else max(now, job.at)
        common = (key, queue, "new", 0, now, ready_at)
        rows.append((*common, job.id, job.task, -job.priority, job.group, job.meta, job.payload))
        plain = plain and not (job.owner or _has_features(job))
    if rows:
        db.notices.append(Notice(key, Notification.ADDED))
    if plain:
        return await db.insert_new(JOBS, _COLUMNS, rows)
    fuller = [
        (*row, *_features(job, now, from_caller)) for row, job in zip(rows, jobs, strict=True)
    ]
    return await db.insert_new(JOBS, _COLUMNS + _FEATURE_COLUMNS, fuller)


def _has_features(job: NewJob) -> bool:
    expires = job.expires_in is not None or job.expires_at is not None
    return expires or bool(job.key or job.sequence or job.callback)


def _features(job: NewJob, now: int, from_caller: bool) -> tuple[Any, ...]:
    """The values of `_FEATURE_COLUMNS`."""
    arrival = Arrival.FROM_CALLER if from_caller else Arrival.WITH_FEATURES
    key = job.key or _NO_KEY
    return (
        int(arrival) if from_caller or _has_features(job) else None,
        job.expires_at if job.expires_in is None else now + job.expires_in,
        *(job.key and key.name, key.debounce, key.max_wait, key.throttle),
        job.sequence or None,
        job.owner or None,
        pack_callbacks([job.callback] if job.callback else []),
    )
