"""Taking jobs whole out of a queue, and putting them into another as they were."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from asyncqueue.errors import PayloadTooLarge
from asyncqueue.stores.contract.journal import Handover
from asyncqueue.stores.contract.records import Key
from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.stores.sql.dialects.base import Connection, RowLocked
from asyncqueue.stores.sql.schema.encoding import blob, pack_errors
from asyncqueue.stores.sql.schema.extras import Extras
from asyncqueue.stores.sql.schema.rows import BY_ID, JobRow
from asyncqueue.stores.sql.schema.tables import JOBS
from asyncqueue.stores.sql.verbs import changing, finding, journal_reading, outbox, pruning
from asyncqueue.stores.sql.verbs.keys import Keys
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values.model import FINISHED

Identity = tuple[str, bytes, int]
"""The task, `meta` and time of enqueue, which tell a job from another with the same id."""


async def export(db: Connection, key: int, ids: Sequence[str]) -> list[JobCopy | None]:
    rows = list((await finding.read(db, key, ids, finding.WHOLE)).values())
    journals = await journal_reading.topics_of(
        db, [row.seq for row in rows if row.extras and row.extras.has_journal]
    )
    copies = {}
    for row, job in zip(rows, await finding.describe(db, rows, finding.WHOLE), strict=True):
        extras = row.with_extras()
        copies[job.id] = JobCopy(
            job=job,
            note=blob(row.note).decode(errors="replace"),
            keep_until=row.expires_at,
            key=None if job.state in FINISHED else extras.key,
            owns_key=extras.owns_key,
            suspension=extras.suspension,
            callbacks=tuple(extras.callbacks),
            journal=journals.get(row.seq, {}),
        )
    return [copies.get(name) for name in ids]


async def hand_over(locked: LockedQueue, handovers: Sequence[Handover]) -> list[bool] | None:
    """None means that one of the jobs is still in the inbox: nothing was done, so ask again."""
    jobs = await locked.jobs([each.id for each in handovers])
    if any(job.state == "new" for job in jobs.values()):
        return None
    leaving, messages, answers = [], [], []
    for each in handovers:
        job = jobs.get(each.id)
        expected = (each.state, each.attempts, each.enqueued_at)
        fits = job and (job.state, job.attempts, job.enqueued_at) == expected
        answers.append(bool(fits) and each.state != "active")
        if answers[-1]:
            leaving.append(jobs.pop(each.id))
            messages.append(outbox.Message(each.data, each.id, "moved"))
    await changing.delete(locked, leaving)
    await outbox.post(locked, messages)
    return answers


async def restore(locked: LockedQueue, copies: Sequence[JobCopy]) -> list[bool]:
    ids = [copy.job.id for copy in copies]
    there = await _identities(locked, ids)
    clashing = [c.job.id for c in copies if there.get(c.job.id) not in (None, _identity(c))]
    taken = there.keys() - await pruning.free_ids(locked, clashing)
    keyed = [(c.job.task, c.key.name) for c in copies if c.key and c.job.state not in FINISHED]
    keys = await Keys.load(locked, keyed)
    await keys.load_lanes()
    fresh = _choose(copies, taken, keys)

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
        _place(locked, jobs[copy.job.id], copy, keys)
    keys.save()
    locked.wake |= bool(fresh)
    there |= {copy.job.id: _identity(copy) for copy in fresh}
    return [there.get(copy.job.id) == _identity(copy) for copy in copies]


def _identity(copy: JobCopy) -> Identity:
    return copy.job.task, copy.job.meta, copy.job.enqueued_at


async def _identities(locked: LockedQueue, ids: Sequence[str]) -> dict[str, Identity]:
    rows = await locked.fetch(f"SELECT id, task, meta, enqueued_at FROM {BY_ID}", ids=ids)
    return {name: (task, blob(meta), enqueued_at) for name, task, meta, enqueued_at in rows}


def _choose(copies: Sequence[JobCopy], taken: set[str], keys: Keys) -> list[JobCopy]:
    """The copies whose ids are free, and whose places in their keys are."""
    places: set[tuple[str, str, bool]] = set()
    fresh = []
    for copy in copies:
        if copy.job.id in taken:
            continue
        if copy.key and copy.job.state not in FINISHED:
            row = keys.named(copy.job.task, copy.key.name)
            place = (row.task, row.name, copy.owns_key)
            if place in places or (row.running if copy.owns_key else row.pending):
                continue
            places.add(place)
        taken.add(copy.job.id)
        fresh.append(copy)
    return fresh


def _columns(locked: LockedQueue, copy: JobCopy) -> dict[str, Any]:
    job = copy.job
    if reason := locked.db.dialect.refusal(job.payload + job.result):
        raise PayloadTooLarge(f"{job.task}(): job {job.id}, with its arguments and result {reason}")
    extras = Extras(
        key=copy.key or (None if job.key is None else Key(job.key)),
        owns_key=copy.owns_key and job.state not in FINISHED,
        expires_at=job.expires_at,
        callbacks=list(copy.callbacks),
    )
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
        "ready_at": job.ready_at,
        "started_at": job.started_at,
        "note": copy.note.encode(),
        "meta": job.meta,
        "progress": job.progress,
        "errors": pack_errors(job.errors),
        "result": job.result,
        "payload": job.payload,
        "extras": extras.pack(),
    }


def _place(locked: LockedQueue, job: JobRow, copy: JobCopy, keys: Keys) -> None:
    stored = copy.job
    if copy.callbacks:
        locked.row.followed = 1
    if stored.state in FINISHED:
        finished_at = locked.now if stored.finished_at is None else stored.finished_at
        columns = {"state_at": finished_at, "pos": locked.tick(), "expires_at": copy.keep_until}
        locked.move(job, stored.state, columns)
        return
    locked.set_deadline(job, stored.expires_at)
    if copy.suspension:
        locked.suspend(job, copy.suspension)
    elif stored.state == "scheduled":
        locked.schedule(job, job.ready_at)
    else:
        locked.to_back(job)
    if copy.key:
        keys.enrol(job, started_at=stored.started_at)
