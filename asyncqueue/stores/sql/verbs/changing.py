"""What operators do to jobs and queues, and how a job comes to be watched."""

from __future__ import annotations

from collections.abc import Sequence

from asyncqueue.stores.contract.store import Action
from asyncqueue.stores.sql.dialects.base import RowLocked
from asyncqueue.stores.sql.schema import encoding
from asyncqueue.stores.sql.schema.rows import JobRow
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.stores.sql.verbs import keys, receipts
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import FINISHED, STATES, State

_FITS: dict[Action, Sequence[State]] = {
    "cancel": ("scheduled", "waiting", "active"),
    "retry": ("scheduled", "failed", "cancelled"),
    "delete": STATES,
}


async def change(
    locked: LockedQueue,
    action: Action,
    ids: Sequence[str],
    only: State | None,
    keep: int | None,
    request: str,
) -> int | None:
    """None means that one of the jobs is still in the inbox: nothing was done, so ask again."""
    if request and (count := await receipts.count_of(locked, request)) is not None:
        return count
    found = await locked.jobs(ids)
    if any(job.state == "new" for job in found.values()):
        return None
    jobs = [found[name] for name in dict.fromkeys(ids) if name in found]
    jobs = [job for job in jobs if job.state in _FITS[action] and only in (None, job.state)]
    if action == "retry":
        jobs = await _retry(locked, jobs)
    elif action == "delete":
        await delete(locked, jobs)
    else:
        await _interrupt(locked, jobs)
        for job in jobs:
            locked.finish(job, "cancelled", keep, requeued_by=None, passed_at=None)
    if request:
        receipts.write(locked, "change", {request: str(len(jobs))})
    return len(jobs)


async def _interrupt(locked: LockedQueue, jobs: Sequence[JobRow]) -> None:
    await locked.lanes.load(job.grp for job in jobs if job.state == "waiting")
    for job in jobs:
        locked.revoke(job)


async def delete(locked: LockedQueue, jobs: Sequence[JobRow]) -> None:
    if await locked.db.dialect.undeletable(locked.db, locked.key, [job.id for job in jobs]):
        # Waiting here, with the queue locked, would stop its workers.
        raise RowLocked
    await _interrupt(locked, jobs)
    locked.delete(jobs)


async def _retry(locked: LockedQueue, jobs: Sequence[JobRow]) -> list[JobRow]:
    """Returns the jobs that the action fitted."""
    await locked.lanes.load(job.grp for job in jobs)
    finished = [job for job in jobs if job.state in FINISHED]
    names = [(job.task, key.name) for job in finished if (key := keys.key_of_job(job))]
    their_keys = await keys.Keys.load(locked, names, jobs)
    retried = []
    for job in jobs:
        extras = job.extras
        if job.state == "scheduled":
            if extras and extras.behind_key:
                continue
            locked.to_back(job, ready_at=locked.now)
        elif extras and extras.key:
            if their_keys.row(job).pending:
                continue
            _start_over(locked, job)
            their_keys.make_pending(job, locked.now)
        else:
            _start_over(locked, job)
            locked.to_back(job, ready_at=locked.now)
        retried.append(job)
    their_keys.save()
    return retried


def _start_over(locked: LockedQueue, job: JobRow) -> None:
    cleared = dict.fromkeys(["progress", "note", "expires_at", "started_at"])
    locked.writes.update(job.seq, {"attempts": 0, **cleared})
    if job.extras:
        job.extras.expires_at = None
        locked.save_extras(job)


async def watch(locked: LockedQueue, ids: Sequence[str], level: int) -> None:
    """Mark jobs as watched. Under the queue's lock, no change can slip by half-way."""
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
