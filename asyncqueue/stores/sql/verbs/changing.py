"""What operators do to jobs and queues, and how a job comes to be watched."""

from __future__ import annotations

from collections.abc import Sequence

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.sql.dialects.base import RowLocked
from asyncqueue.stores.sql.schema import encoding
from asyncqueue.stores.sql.schema.rows import BY_SEQ, JobRow, since
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.stores.sql.verbs import journal, receipts, sequences, staged, transaction
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.stores.sql.verbs.sequences import Sequences
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import FINISHED


async def apply(change: Change, locked: LockedQueue) -> int | None:
    """None means that a job is still in the inbox: nothing was done, so ask again."""
    if (count := await receipts.answer_to(locked, change.request)) is not None:
        return int(count)
    found = await locked.jobs(change.ids)
    if any(job.state == "new" for job in found.values()):
        return None
    jobs = await _choose(
        change, locked, [found[at] for at in dict.fromkeys(change.ids) if at in found]
    )
    chosen = {job.id for job in jobs}
    if writes := [each for each in change.journal if each.job in chosen]:
        await journal.write(locked, writes)
    await locked.lanes.load(job.grp for job in jobs)
    if change.action == "retry":
        await _retry(locked, jobs)
    elif change.action == "skip":
        await _skip(locked, jobs)
    elif change.action == "delete":
        await delete(locked, jobs)
    else:
        await locked.revoke(jobs)
        for job in jobs:
            locked.finish(job, "cancelled", change.keep, requeued_by=None, passed_at=None)
    if change.request:
        receipts.write(locked, "request", {change.request: str(len(jobs))})
    return len(jobs)


async def _choose(change: Change, locked: LockedQueue, jobs: list[JobRow]) -> list[JobRow]:
    undecided = await staged.conclude(locked, jobs, still_running=jobs)
    await transaction.follow_through(locked)
    jobs = await entered_by(locked, [job for job in jobs if _fits(change, job)], change.before)
    if any(job in undecided for job in jobs):
        # The handler's open transaction may yet complete the job.
        raise RowLocked
    return await _one_for_each_key(locked, jobs) if change.action == "retry" else jobs


def _fits(change: Change, job: JobRow) -> bool:
    if change.only not in (None, job.state) or change.owner not in (None, job.owner or ""):
        return False
    if change.task not in (None, job.task or ""):
        return False
    if change.action == "cancel":
        return job.state not in FINISHED
    if change.action == "skip":
        return job.blocks_sequence
    if change.action == "retry" and job.state == "scheduled":
        return not job.behind
    if change.action == "retry":
        return job.state in ("failed", "cancelled") or change.only == "completed"
    return True


async def entered_by(locked: LockedQueue, jobs: list[JobRow], before: int | None) -> list[JobRow]:
    """The jobs that entered their states no later than `before`."""
    if before is None or not jobs:
        return jobs
    await locked.flush()
    sql = f"SELECT seq, state, enqueued_at, entered_at, state_at FROM {BY_SEQ}"
    rows = await locked.fetch(sql, seqs=[job.seq for job in jobs])
    in_time = {seq for seq, *columns in rows if since(*columns) <= before}
    return [job for job in jobs if job.seq in in_time]


async def _one_for_each_key(locked: LockedQueue, jobs: Sequence[JobRow]) -> list[JobRow]:
    """Leave out the finished jobs whose keys have a pending job, or are about to."""
    keyed = [job for job in jobs if job.state in FINISHED and job.key_name is not None]
    keys = await Sequences.of(locked, keyed)
    keys.save()
    first = {job.sequence_id: job for job in reversed(keyed)}
    refused = {job for job in keyed if keys.pending(job) or first[job.sequence_id] is not job}
    return [job for job in jobs if job not in refused]


async def delete(locked: LockedQueue, jobs: Sequence[JobRow]) -> None:
    if await locked.db.dialect.undeletable(locked.db, locked.key, [job.id for job in jobs]):
        # Waiting here, with the queue locked, would stop its workers.
        raise RowLocked
    await locked.lanes.load(job.grp for job in jobs)
    await locked.revoke(jobs)
    locked.delete(jobs)


async def _retry(locked: LockedQueue, jobs: Sequence[JobRow]) -> None:
    theirs = await Sequences.of(locked, [job for job in jobs if job.state in FINISHED])
    for job in jobs:
        if job.state not in FINISHED:
            locked.to_back(job, ready_at=locked.now)
            continue
        cleared = ["progress", "note", "result", "keep_until", "started_at", "superseded_by"]
        locked.writes.update(job.seq, dict.fromkeys(cleared))
        locked.update(job, attempts=0, start_by=None, keep_later=None)
        if job.sequence_id is None:
            locked.set_due(job, locked.now)
            continue
        if job.blocks_sequence:
            theirs.set_blocked(job, None)
        else:
            theirs.join(job)
        theirs.set_due(job, locked.now)
    theirs.save()


async def _skip(locked: LockedQueue, jobs: Sequence[JobRow]) -> None:
    theirs = await Sequences.of(locked, jobs)
    for job in jobs:
        if job.keep_later not in (None, NEVER):
            locked.writes.update(job.seq, {"keep_until": locked.now + (job.keep_later or 0)})
        theirs.leave(job)
    await sequences.let_go(locked, await theirs.advance())
    theirs.save()


async def watch(locked: LockedQueue, ids: Sequence[str], level: int) -> None:
    """Record that jobs are watched. The queue's lock keeps an exchange from missing that."""
    for job in (await locked.jobs(ids)).values():
        if job.state not in FINISHED and (job.watched or 0) < level:
            locked.writes.update(job.seq, {"watched": int(level)})


async def set_paused(locked: LockedQueue, paused: bool, duration: int | None) -> None:
    row = locked.row
    row.paused = int(paused and duration is None)
    row.paused_until = locked.now + duration if paused and duration is not None else 0
    if not paused:
        row.held_until = 0
    locked.wake = True


async def set_limits(locked: LockedQueue, layer: str, limits: Limits | None) -> None:
    before = locked.row.limits.group_limit
    setattr(locked.row, f"{layer}_limits", encoding.pack_limits(limits))
    if locked.row.limits.group_limit != before:
        await locked.reopen_lanes(NEVER)
    locked.wake = True
