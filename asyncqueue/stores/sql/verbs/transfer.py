"""Taking jobs whole out of a queue, and putting them into another as they were."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from asyncqueue.errors import PayloadTooLarge
from asyncqueue.stores.contract.records import Key, Suspension
from asyncqueue.stores.contract.store import FAR_FUTURE
from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.stores.sql.dialects.base import Connection, RowLocked
from asyncqueue.stores.sql.schema.encoding import (
    blob,
    pack_callbacks,
    pack_errors,
    unpack_callbacks,
    unpack_wants,
)
from asyncqueue.stores.sql.schema.rows import BY_ID, JobRow
from asyncqueue.stores.sql.schema.tables import JOBS, NEVER
from asyncqueue.stores.sql.verbs import finding, journal_reading, pruning
from asyncqueue.stores.sql.verbs.finding import FoundRow
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.stores.sql.verbs.sequences import Sequences
from asyncqueue.values.model import FINISHED

Identity = tuple[str, bytes, int]
"""The task, `meta` and time of enqueue, which tell a job from another with the same id."""


async def export(db: Connection, key: int, ids: Sequence[str]) -> list[JobCopy | None]:
    rows = list((await finding.read_as_committed(db, key, ids, finding.WHOLE)).values())
    journals = await journal_reading.topics_of(
        db, [row.seq for row in rows if row.last_order is not None]
    )
    copies = {}
    for row, job in zip(rows, await finding.describe(db, rows, finding.WHOLE), strict=True):
        keyed = row.key_name is not None and job.state not in FINISHED
        until = None if row.ready_at == FAR_FUTURE else row.ready_at
        suspension = Suspension(unpack_wants(row.wants), until, job.waiting_for)
        copies[job.id] = JobCopy(
            job=job,
            note=blob(row.note).decode(errors="replace"),
            keep_until=_keep_until(row),
            key=Key(job.key or "", row.debounce, row.max_wait, row.throttle) if keyed else None,
            owns_key=keyed and row.key_started_at is not None,
            suspension=suspension if row.wants else None,
            callbacks=tuple(unpack_callbacks(row.callbacks)),
            journal=journals.get(row.seq, {}),
        )
    return [copies.get(name) for name in ids]


def _keep_until(row: FoundRow) -> int | None:
    """A job that blocks its sequence carries its retention as if that had begun at its failure."""
    if row.blocks_sequence and row.keep_later is not None and row.keep_later != NEVER:
        return (row.state_at or 0) + row.keep_later
    return row.keep_until


async def restore(locked: LockedQueue, copies: Sequence[JobCopy]) -> list[bool]:
    ids = [copy.job.id for copy in copies]
    there = await _identities(locked, ids)
    clashing = [c.job.id for c in copies if there.get(c.job.id) not in (None, _identity(c))]
    taken = there.keys() - await pruning.free_ids(locked, clashing)
    sequences = await Sequences.of(locked, [_outline(copy) for copy in copies])
    fresh = _choose(copies, taken, sequences)

    if fresh:
        rows = [_columns(locked, copy) for copy in fresh]
        async with locked.db.impatient(locked.key, ids):
            added = await locked.db.insert_new(JOBS, [*rows[0]], [[*row.values()] for row in rows])
        if added < len(rows):
            # A producer has just taken one of the ids.
            raise RowLocked
    jobs = await locked.jobs([copy.job.id for copy in fresh])
    await locked.lanes.load(job.grp for job in jobs.values())
    for copy in fresh:
        locked.row.has_callbacks |= bool(copy.callbacks)
        place = _place_finished if copy.job.state in FINISHED else _place_unfinished
        place(locked, jobs[copy.job.id], copy, sequences)
    sequences.save()
    locked.wake |= bool(fresh)
    there |= {copy.job.id: _identity(copy) for copy in fresh}
    return [there.get(copy.job.id) == _identity(copy) for copy in copies]


def _identity(copy: JobCopy) -> Identity:
    return copy.job.task, copy.job.meta, copy.job.enqueued_at


async def _identities(locked: LockedQueue, ids: Sequence[str]) -> dict[str, Identity]:
    rows = await locked.fetch(f"SELECT id, task, meta, enqueued_at FROM {BY_ID}", ids=ids)
    return {name: (task, blob(meta), enqueued_at) for name, task, meta, enqueued_at in rows}


def _outline(copy: JobCopy) -> JobRow:
    """As much of a copy as names its key or sequence."""
    job = copy.job
    row = JobRow(0, job.id, job.task, job.state, 0, job.group, 0, 0, 0, 0)
    row.key_name, row.sequence_name = copy.key.name if copy.key else job.key, job.sequence
    return row


def _choose(copies: Sequence[JobCopy], taken: set[str], keys: Sequences) -> list[JobCopy]:
    """The copies whose ids are free, and whose places in their keys are."""
    places: set[tuple[str | None, bool]] = set()
    fresh = []
    for copy in copies:
        job = _outline(copy)
        if job.id in taken:
            continue
        if job.key_name is not None and job.state not in FINISHED:
            place = (job.sequence_id, copy.owns_key)
            if place in places or (keys.running(job) if copy.owns_key else keys.pending(job)):
                continue
            places.add(place)
        taken.add(job.id)
        fresh.append(copy)
    return fresh


def _columns(locked: LockedQueue, copy: JobCopy) -> dict[str, Any]:
    job, key = copy.job, copy.key or Key("")
    if reason := locked.db.dialect.refusal(job.payload + job.result):
        raise PayloadTooLarge(f"{job.task}(): job {job.id}, with its arguments and result {reason}")
    has_started = copy.owns_key and job.state not in FINISHED
    return {
        "queue_key": locked.key,
        "queue": locked.queue,
        "state": "new",
        "id": job.id,
        "task": job.task,
        "tier": -job.priority,
        "grp": job.group,
        "attempts": job.attempts,
        "enqueued_at": job.enqueued_at,
        "entered_at": locked.now,
        "ready_at": job.ready_at,
        "started_at": job.started_at,
        "start_by": job.expires_at,
        "note": copy.note.encode(),
        "meta": job.meta,
        "progress": job.progress,
        "errors": pack_errors(job.errors),
        "result": job.result,
        "payload": job.payload,
        "key_name": _outline(copy).key_name,
        "debounce": key.debounce,
        "max_wait": key.max_wait,
        "throttle": key.throttle,
        "key_started_at": job.started_at or locked.now if has_started else None,
        "superseded_by": job.superseded_by,
        "sequence_name": job.sequence,
        "owner": job.owner or None,
        "callbacks": pack_callbacks(copy.callbacks),
    }


def _place_finished(locked: LockedQueue, job: JobRow, copy: JobCopy, sequences: Sequences) -> None:
    stored, keep_until = copy.job, copy.keep_until
    finished_at = locked.now if stored.finished_at is None else stored.finished_at
    # Only the job with the turn can block a sequence. Behind others, it counts as skipped.
    if stored.blocks_sequence and sequences.current(job) is None:
        sequences.join(job)
        sequences.set_blocked(job, finished_at)
        locked.update(job, keep_later=NEVER if keep_until is None else keep_until - finished_at)
        keep_until = None
    columns = {"state_at": finished_at, "pos": locked.tick(), "keep_until": keep_until}
    locked.move(job, stored.state, columns)


def _place_unfinished(
    locked: LockedQueue, job: JobRow, copy: JobCopy, sequences: Sequences
) -> None:
    locked.set_deadline(job, job.start_by)
    if job.key_started_at is not None:
        sequences.join_as_running(job)
    # A suspended job that has to wait anyway finds out for itself whether it can go on.
    due = locked.now if copy.suspension else job.ready_at
    if job.sequence_id is not None and job.turn is None and not sequences.join(job):
        sequences.set_due(job, due)
    elif locked.revoked.in_the_way_of(job):
        locked.set_due(job, due)
    elif copy.suspension:
        locked.suspend(job, copy.suspension)
    elif copy.job.state == "scheduled":
        locked.schedule(job, job.ready_at)
    else:
        locked.to_back(job)
