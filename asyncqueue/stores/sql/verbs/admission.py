"""Giving the jobs in a queue's inbox their places."""

from __future__ import annotations

from collections.abc import Sequence

from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.schema.rows import BY_SEQ, INBOX, Arrival, columns
from asyncqueue.stores.sql.verbs import limits, outbox, receipts
from asyncqueue.stores.sql.verbs.keys import ArrivingJob, Merger
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.stores.sql.verbs.sequences import Sequences

ADMIT = 2 * BATCH
"""More than a producer can leave in the inbox, unless it used the caller's transaction."""

# Each column that is read has its cost, and a job that is plain and due needs only these.
_ARRIVALS = (
    "SELECT seq, tier, grp, CASE WHEN arrival IS NULL AND ready_at <= enqueued_at THEN 1 END "
    f"FROM {INBOX} AND seq >= :first ORDER BY seq LIMIT {ADMIT}"
)
_IN_FULL = f"SELECT {columns(ArrivingJob)} FROM {BY_SEQ}"


async def admit_batch(locked: LockedQueue, first: int) -> None:
    """Admit the oldest jobs. None in the inbox has a `seq` below `first`."""
    rows = await locked.fetch(_ARRIVALS, first=first)
    locked.inbox_pending = len(rows) == ADMIT
    # Their producers have woken a worker. Only a listener that polls may have missed the inbox.
    wake = locked.wake
    locked.row.added += 1
    await locked.lanes.load([row[2] for row in rows])
    simple = not (locked.revoked.locks or locked.row.limits.group_limit.rate)
    if simple and all(row[3] for row in rows):
        for seq, tier, group, _ in rows:
            locked.line_up(seq, tier, group)
    elif seqs := [row[0] for row in rows]:
        jobs = {row[0]: ArrivingJob(*row) for row in await locked.fetch(_IN_FULL, seqs=seqs)}
        await _admit_in_full(locked, [jobs[seq] for seq in seqs])
    locked.wake = wake
    await locked.flush()


async def _admit_in_full(locked: LockedQueue, jobs: Sequence[ArrivingJob]) -> None:
    sequences = await Sequences.of(locked, jobs)
    keyed = [job.id for job in jobs if job.key_name is not None]
    merger = Merger(locked, sequences, await receipts.merged_into(locked.db, locked.key, keyed))
    for job in jobs:
        # A producer may have read the clock after this verb did. Its job is due all the same.
        if job.enqueued_at > locked.now and job.ready_at + (job.debounce or 0) <= job.enqueued_at:
            job.enqueued_at = job.ready_at = locked.now
        locked.adopt(job)
        if job.arrival is not None:
            entered_at = locked.now if job.arrival == Arrival.FROM_CALLER else None
            locked.writes.update(job.seq, {"arrival": None, "entered_at": entered_at})
            locked.row.has_callbacks |= bool(job.callbacks)
        if job.key_name is not None:
            merger.admit(job)
            continue
        if job.start_by is not None:
            locked.set_deadline(job, job.start_by)
        if job.sequence_name is not None:
            sequences.join(job)
            sequences.set_due(job, job.ready_at)
        elif reason := locked.revoked.in_the_way_of(job):
            locked.put_behind(job, reason, job.ready_at)
        elif job.ready_at > job.enqueued_at:
            locked.schedule(job, job.ready_at)
        else:
            locked.to_back(job)
    sequences.save()
    await merger.save()
    if locked.row.limits.group_limit.rate:
        await limits.block_lanes(locked, [job for job in jobs if job.state == "waiting"])
    await outbox.add_callbacks(locked, merger.callbacks)
