"""Spreading the JSON that format 2 kept in a job's `extras` over columns and tables.

That column is now `callbacks`. It is NULL for a plain job, which needs no conversion.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from asyncqueue.logs import log
from asyncqueue.stores.contract.store import BATCH, UNDELIVERED_TASK
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.schema.encoding import blob, pack
from asyncqueue.stores.sql.schema.migrations import old_outbox
from asyncqueue.stores.sql.schema.migrations.reshaping import has_table
from asyncqueue.stores.sql.schema.rows import BY_SEQ, Arrival, JobRow
from asyncqueue.stores.sql.schema.tables import NEVER, SEQUENCES, TOPICS
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.stores.sql.verbs.sequences import Sequences
from asyncqueue.values.model import FINISHED

WINDOW = 100 * BATCH
"""How many rows one transaction looks through."""

Extras = dict[str, Any]


async def convert(db: Connection, reached: int) -> int | None:
    [(first,)] = await db.fetch("SELECT MIN(seq) FROM {jobs@seq} WHERE seq > :seq", seq=reached)
    if first is None:
        return None
    rows = await db.fetch(
        "SELECT seq, queue FROM {jobs@seq} WHERE seq >= :first AND seq < :end "
        f"AND callbacks IS NOT NULL ORDER BY seq LIMIT {BATCH}",
        first=first,
        end=first + WINDOW,
    )
    by_queue = defaultdict(list)
    for seq, queue in rows:
        by_queue[queue].append(seq)
    for queue, seqs in by_queue.items():
        # Not `transaction.locking`, which would admit jobs that are yet to be converted.
        locked = LockedQueue(db, queue)
        await locked.lock()
        locked.now = await db.now()
        jobs = await locked.select(BY_SEQ, seqs=seqs)
        await _convert(locked, {job: _extras(job) for job in sorted(jobs, key=lambda job: job.seq)})
        await locked.save("")
    return int(rows[-1][0] if len(rows) == BATCH else first + WINDOW - 1)


def _extras(job: JobRow) -> Extras:
    try:
        return dict(json.loads(blob(job.callbacks)))
    except (ValueError, TypeError):
        log.warning("the migration found a job's record damaged, and made it plain", job=job.id)
        return {}


async def _convert(locked: LockedQueue, jobs: dict[JobRow, Extras]) -> None:
    await locked.lanes.load(job.grp for job in jobs)
    signals = {job: jobs.pop(job) for job in list(jobs) if job.task == UNDELIVERED_TASK}
    await _convert_signals(locked, signals)
    for job, extras in jobs.items():
        _set_columns(locked, job, extras)
    await _add_topics(locked.db, [job.seq for job in jobs if job.last_order is not None])
    keyed = [job for job in jobs if job.key_name is not None]
    await _keep_starts(locked, keyed)
    await _join_keys(locked, [job for job in keyed if job.state not in (*FINISHED, "new")])


async def _convert_signals(locked: LockedQueue, jobs: dict[JobRow, Extras]) -> None:
    """A signal was sent with tx= as a job that had expired. If that has been cancelled by now, its
    ending has carried the signal on."""
    unsent = [
        (locked.key, job.enqueued_at, callback.encode())
        for job, extras in jobs.items()
        if job.state not in FINISHED
        for callback in extras.get("followers", ())
    ]
    await old_outbox.stage_signals(locked.db, unsent)
    locked.delete(list(jobs), silently=True)


def _set_columns(locked: LockedQueue, job: JobRow, extras: Extras) -> None:
    name, debounce, max_wait, throttle = extras.get("key") or [None] * 4
    wants, _, reason = extras.get("suspension") or [None] * 3
    superseded_for = extras.get("keep_if_superseded", NEVER)
    has_journal = extras.get("has_journal")
    locked.update(
        job,
        callbacks=pack(extras["followers"]) if extras.get("followers") else None,
        start_by=extras.get("expires_at"),
        key_name=name,
        throttle=throttle,
        key_started_at=locked.now if extras.get("owns_key") else None,
        keep_later=superseded_for if extras.get("retrying") and not has_journal else None,
        behind="key" if extras.get("behind_key") else None,
        wants=None if wants is None else pack(wants),
        last_order=0 if has_journal else None,
    )
    arrival = Arrival.FROM_CALLER if extras.get("from_caller") else Arrival.WITH_FEATURES
    others = {
        "debounce": debounce,
        "max_wait": max_wait,
        "waiting_for": None if reason is None else reason.encode(),
        "arrival": int(arrival) if job.state == "new" else None,
    }
    locked.writes.update(job.seq, others)


async def _add_topics(db: Connection, seqs: Sequence[int]) -> None:
    if not seqs:
        return
    rows = await db.fetch(
        "SELECT job_seq, topic, MAX(number), MAX(added_at) FROM {entries@journal} "
        "WHERE job_seq IN :jobs AND number IS NOT NULL GROUP BY job_seq, topic",
        jobs=seqs,
    )
    columns = ["job_seq", "topic", "last_number", "added_at", "base", "trimmed"]
    await db.insert_new(TOPICS, columns, [(*row, 0, 0) for row in rows])


async def _keep_starts(locked: LockedQueue, jobs: Sequence[JobRow]) -> None:
    """Give each key's last start, from which a throttle counts, to the groups of its jobs."""
    if not jobs or not await has_table(locked.db, "keys"):
        return
    rows = await locked.fetch(
        "SELECT task, name, started_at, keep_until FROM {keys} "
        "WHERE name IN :names AND queue_key = :key AND started_at IS NOT NULL",
        names=[job.key_name for job in jobs],
    )
    old = {(task, name): (started_at, until) for task, name, started_at, until in rows}
    starts = {}
    for job in jobs:
        started_at, until = old.get((job.task, job.key_name), (None, None))
        if started_at is not None and job.key_started_at is not None:
            locked.update(job, key_started_at=started_at)
        elif started_at is not None and job.throttle:
            until = until or started_at + job.throttle
            starts[job.sequence_id] = (job.sequence_id, locked.key, started_at, until)
    await remember_starts(locked.db, list(starts.values()))


async def remember_starts(db: Connection, rows: Sequence[tuple[Any, ...]]) -> None:
    """Each is a key's id, its queue's key, its last start, and until when that matters."""
    columns = ["id", "queue_key", "started_at", "keep_until", "turn", "behind"]
    await db.insert_new(SEQUENCES, columns, [(*row, 0, 0) for row in rows])


async def _join_keys(locked: LockedQueue, jobs: Sequence[JobRow]) -> None:
    keys = await Sequences.of(locked, jobs)
    for job in jobs:
        if job.key_started_at is not None:
            keys.join_as_running(job)
        # A job that waited for one of another group no longer has to.
        elif not keys.join(job) or job.behind:
            keys.set_due(job, job.ready_at)
    keys.save()
