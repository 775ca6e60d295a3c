"""What time alone does to jobs: locks and unstarted jobs expire, and scheduled jobs fall due."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from asyncqueue.stores.contract.store import BATCH, LOCK_EXPIRED
from asyncqueue.stores.sql.schema.encoding import pack
from asyncqueue.stores.sql.schema.rows import BY_SEQ, JobRow
from asyncqueue.stores.sql.verbs import staged, transaction
from asyncqueue.stores.sql.verbs.locked_queue import LOCKED_ROW_RETRY, LockedQueue

LOOKAHEAD = 40 * BATCH
"""How many due jobs an exchange looks through for those of a higher priority."""
FEW = BATCH // 50

SCHEDULED = "{jobs@timeline} WHERE queue_key = :key AND state = 'scheduled' AND state_at >= :due"
DEADLINES = "{jobs@locks} WHERE queue_key = :key AND locked_until >= :expiry"
_DUE = f"{SCHEDULED} AND state_at <= :now"


async def promote(locked: LockedQueue) -> bool:
    """Returns whether more deadlines had passed than fit in a batch."""
    row, now = locked.row, locked.now
    if min(row.next_expiry, row.next_due, row.next_reopening) > now:
        return False
    await locked.flush()
    if row.next_reopening <= now:
        await locked.reopen_lanes(now)
    for lock in locked.revoked.expired_by(now):
        locked.end_revoked_lock(lock.id, lock.locked_by)
    expired = await expire(locked, locks=True)
    await transaction.follow_through(locked)
    if row.next_due <= now:
        await locked.flush()
        await _promote_due(locked)
    return expired == BATCH


async def expire(locked: LockedQueue, *, locks: bool) -> int:
    """Cancel a batch of expired jobs, and perhaps take over expired `locks`. Returns how many."""
    if locked.row.next_expiry > locked.now:
        return 0
    only = "" if locks else " AND state <> 'active'"
    # A row that is locked is having its lease renewed.
    jobs = await locked.select(
        f"{DEADLINES} AND locked_until <= :now{only} ORDER BY locked_until LIMIT {BATCH} "
        "FOR UPDATE SKIP LOCKED",
        expiry=locked.row.next_expiry,
        now=locked.now,
    )
    await locked.lanes.load(job.grp for job in jobs)
    for job in jobs:
        if job.state != "active":
            locked.expire(job)
    in_transaction = await staged.conclude(locked, jobs)
    for job in in_transaction:
        locked.set_deadline(job, locked.now + LOCKED_ROW_RETRY)
    abandoned = [job for job in jobs if job.state == "active" and job not in in_transaction]
    for job in sorted(abandoned, key=attrgetter("pos"), reverse=True):
        locked.add_error(job, LOCK_EXPIRED)
        locked.tell_worker(job)
        locked.update(job, start_by=None)
        locked.to_front(job, ready_at=locked.now)
    return len(jobs)


async def _promote_due(locked: LockedQueue) -> None:
    row = locked.row
    jobs = await locked.select(
        f"{_DUE} ORDER BY state_at, pos LIMIT {BATCH}", due=row.next_due, now=locked.now
    )
    await _to_lanes(locked, jobs)
    if len(jobs) < BATCH:
        row.lookahead = None
        return
    await locked.flush()
    await _to_lanes(locked, await _look_ahead(locked, _usual_tier(jobs)))


async def _to_lanes(locked: LockedQueue, jobs: Sequence[JobRow]) -> None:
    await locked.lanes.load(job.grp for job in jobs)
    for job in jobs:
        locked.to_back(job)


def _usual_tier(jobs: Sequence[JobRow]) -> int:
    """The highest priority that more than a few of these jobs have."""
    counts = Counter(job.tier for job in jobs)
    return min((tier for tier, count in counts.items() if count > FEW), default=min(counts))


async def _look_ahead(locked: LockedQueue, tier: int) -> list[JobRow]:
    """Find due jobs above this priority, which would otherwise wait for all that fell due earlier.

    Reading is much cheaper than promoting, and each exchange goes on where the last one stopped.
    """
    row = locked.row
    searched, due, pos = json.loads(row.lookahead) if row.lookahead else (tier, 0, 0)
    if tier > searched:
        due = pos = 0
    past = locked.db.dialect.past(("state_at", "pos"), ">")
    stretch = f"{_DUE} AND {past} ORDER BY state_at, pos"
    where = {"due": max(due, row.next_due), "now": locked.now, "state_at": due, "pos": pos}
    found = await locked.fetch(
        f"SELECT seq FROM (SELECT seq, tier, state_at, pos FROM {stretch} LIMIT {LOOKAHEAD}) "
        f"AS ahead WHERE tier < :tier ORDER BY tier, state_at, pos LIMIT {BATCH}",
        tier=tier,
        **where,
    )
    if len(found) < BATCH:
        sql = f"SELECT state_at, pos FROM {stretch} LIMIT 1 OFFSET {LOOKAHEAD - 1}"
        [(due, pos)] = await locked.fetch(sql, **where) or [(locked.now + 1, 0)]
    row.lookahead = pack([tier, due, pos])
    seqs = [seq for (seq,) in found]
    jobs = {job.seq: job for job in await locked.select(BY_SEQ, seqs=seqs)} if seqs else {}
    return [jobs[seq] for seq in seqs]
