"""How a transaction on a queue begins and ends.

Producers seldom take the queue's lock. They insert jobs as 'new', into the queue's inbox, and the
next holder of the lock begins by admitting those. So a caller's open transaction holds nothing that
a worker needs, and a job that commits late is admitted like any other.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from asyncqueue.stores.contract.store import BATCH, FORMAT
from asyncqueue.stores.sql.dialects.base import Connection, T, Work
from asyncqueue.stores.sql.schema import migrations
from asyncqueue.stores.sql.schema.rows import INBOX, JobRow
from asyncqueue.stores.sql.verbs import keys, limits, outbox
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

ADMIT = 2 * BATCH
"""More than a producer can leave in the inbox, unless it used the caller's transaction."""

FIRST_NEW = f"SELECT seq FROM {INBOX} ORDER BY seq LIMIT 1"
OPENING = f"{{now}}, {migrations.VERSION}, ({FIRST_NEW})"
# Each column that is read has its cost, and the others are the same for every job in the inbox.
_ARRIVALS = (
    "SELECT seq, id, task, tier, grp, enqueued_at, ready_at, watched, extras "
    f"FROM {INBOX} AND seq >= :first ORDER BY seq LIMIT {ADMIT}"
)

Verb = Callable[[LockedQueue], Awaitable[T]]


def locking(queue: str, verb: Verb[T]) -> Work[T]:
    """The work of running a verb on a locked queue, which is created if need be."""

    async def work(db: Connection) -> T:
        locked = LockedQueue(db, queue)
        await locked.lock()
        return await _run(locked, verb)

    return work


def locking_existing(queue: str, verb: Verb[T], otherwise: T) -> Work[T]:
    """Like `locking`, but an unknown queue stays so, and the answer is then `otherwise`."""

    async def work(db: Connection) -> T:
        locked = LockedQueue(db, queue)
        if not await locked.lock_existing():
            # One statement, since another may admit the inbox and create the row meanwhile.
            sql = f"SELECT ({FIRST_NEW}), (SELECT tick FROM {{queues}} WHERE queue_key = :key)"
            [found] = await locked.fetch(sql)
            if tuple(found) == (None, None):
                return otherwise
            await locked.lock()
        return await _run(locked, verb)

    return work


async def _run(locked: LockedQueue, verb: Verb[T]) -> T:
    [opening] = await locked.fetch(f"SELECT {OPENING}")
    await begin(locked, opening)
    answer = await verb(locked)
    await end(locked)
    return answer


async def begin(locked: LockedQueue, opening: Sequence[Any]) -> None:
    """Take in the columns of `OPENING`, which must have been read after the lock was won."""
    locked.now, oldest, first_new = opening
    migrations.refuse_newer(oldest)
    locked.serves_format_1 = oldest < FORMAT
    if first_new is not None:
        await admit(locked, first_new)


async def end(locked: LockedQueue, worker: str = "") -> None:
    await follow_through(locked)
    # A worker learns of endings from the answer to its own exchange.
    locked.wake |= locked.posted and not worker
    await locked.save(worker)


async def follow_through(locked: LockedQueue) -> None:
    """Free the keys and slots of the jobs that have ended, and tell their followers."""
    if ends := locked.ends:
        locked.ends = []
        await locked.flush()
        await keys.release(locked, [each.job for each in ends if each.was_unfinished])
        await outbox.post(locked, outbox.messages(ends))
        await locked.flush()
    await locked.hand_on_slots()


async def admit(locked: LockedQueue, first: int = 0) -> None:
    """Give a batch of the jobs in the inbox their places."""
    jobs = [
        JobRow(seq, name, task, "new", tier, group, 0, 0, at, ready_at, None, None, watched, extras)
        for seq, name, task, tier, group, at, ready_at, watched, extras in await locked.fetch(
            _ARRIVALS, first=first
        )
    ]
    locked.inbox_pending = len(jobs) == ADMIT
    # Their producers have woken a worker. Only a listener that polls may have missed the inbox.
    wake = locked.wake
    locked.row.added += 1
    await locked.lanes.load(job.grp for job in jobs)
    resolver = keys.Resolver(locked)
    await resolver.load(jobs)
    for job in jobs:
        extras = job.extras
        if extras and extras.callbacks:
            locked.row.followed = 1
        if extras and extras.unresolved and extras.key:
            resolver.resolve(job, extras.key)
        elif job.state == "new":
            _place(locked, job)
    await resolver.save()
    if locked.row.limits.group_limit.rate:
        await limits.block_lanes(locked, [job for job in jobs if job.state == "waiting"])
    locked.wake = wake
    await outbox.follow(locked, resolver.follows)
    await locked.flush()
    if locked.ends:
        await follow_through(locked)


def _place(locked: LockedQueue, job: JobRow) -> None:
    if job.ready_at > job.enqueued_at:
        locked.schedule(job, job.ready_at)
    else:
        locked.to_back(job)
    if job.extras and job.extras.expires_at is not None:
        locked.set_deadline(job, job.extras.expires_at)


async def inbox_pending(locked: LockedQueue) -> bool:
    """The verb that does nothing but admit a batch. It says whether more is left."""
    return locked.inbox_pending


async def has_inbox(db: Connection, key: int) -> bool:
    return bool(await db.fetch(FIRST_NEW, key=key))
