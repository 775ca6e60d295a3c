"""Giving the jobs in a queue's inbox their places."""

from __future__ import annotations

from collections.abc import Sequence

from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.schema.rows import BY_SEQ, INBOX, Arrival, JobRow, columns
from asyncqueue.stores.sql.verbs import limits, outbox, receipts
from asyncqueue.stores.sql.verbs.keys import ArrivingJob, Merger
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.stores.sql.verbs.sequences import Sequences

ADMIT = 2 * BATCH
"""More than a producer can leave in the inbox, unless it used the caller's transaction."""

# Each column that is read has its cost, and the others are the same for every plain job.
_ARRIVALS = (
    "SELECT seq, id, task, tier, grp, enqueued_at, ready_at, watched, arrival "
    f"FROM {INBOX} AND seq >= :first ORDER BY seq LIMIT {ADMIT}"
)
_IN_FULL = f"SELECT {columns(ArrivingJob)} FROM {BY_SEQ}"


async def admit_batch(locked: LockedQueue, first: int) -> None:
    """Admit the oldest jobs. None in the inbox has a `seq` below `first`."""
    rows = await locked.fetch(_ARRIVALS, first=first)
    seqs = [row[0] for row in rows if row[-1]]
    in_full = await locked.fetch(_IN_FULL, seqs=seqs) if seqs else ()
    special = {row[0]: ArrivingJob(*row) for row in in_full}
    jobs = [
        special.get(seq) or JobRow(seq, name, task, "new", tier, group, 0, 0, at, ready_at, watched)
        for seq, name, task, tier, group, at, ready_at, watched, _ in rows
    ]
    locked.inbox_pending = len(jobs) == ADMIT
    # Their producers have woken a worker. Only a listener that polls may have missed the inbox.
    wake = locked.wake
    locked.row.added += 1
    if special or locked.revoked.locks:
        await _admit_carefully(locked, jobs)
    else:
        await locked.lanes.load(job.grp for job in jobs)
        for job in jobs:
            _place(locked, job)
    if locked.row.limits.group_limit.rate:
        await limits.block_lanes(locked, [job for job in jobs if job.state == "waiting"])
    locked.wake = wake
    await locked.flush()


def _place(locked: LockedQueue, job: JobRow) -> None:
    if job.ready_at > job.enqueued_at:
        locked.schedule(job, job.ready_at)
    else:
        locked.to_back(job)


async def _admit_carefully(locked: LockedQueue, jobs: Sequence[JobRow]) -> None:
    await locked.lanes.load(job.grp for job in jobs)
    sequences = await Sequences.of(locked, jobs)
    keyed = [job.id for job in jobs if job.key_name is not None]
    merger = Merger(locked, sequences, await receipts.merged_into(locked.db, locked.key, keyed))
    for job in jobs:
        locked.adopt(job)
        if isinstance(job, ArrivingJob):
            entered_at = locked.now if job.arrival == Arrival.FROM_CALLER else None
            locked.writes.update(job.seq, {"arrival": None, "entered_at": entered_at})
            locked.row.has_callbacks |= bool(job.callbacks)
            if job.key_name is not None:
                merger.admit(job)
                continue
            locked.set_deadline(job, job.start_by)
        if job.sequence_name is not None:
            sequences.join(job)
            sequences.set_due(job, job.ready_at)
        elif reason := locked.revoked.in_the_way_of(job):
            locked.put_behind(job, reason, job.ready_at)
        else:
            _place(locked, job)
    sequences.save()
    await merger.save()
    await outbox.add_callbacks(locked, merger.callbacks)
