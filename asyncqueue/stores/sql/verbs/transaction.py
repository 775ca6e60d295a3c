"""How a transaction on a queue begins and ends.

Producers seldom take the queue's lock. They insert jobs as 'new', into the queue's inbox, and the
next holder of the lock begins by admitting those. So a caller's open transaction holds nothing that
a worker needs, and a job that commits late is admitted like any other.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from asyncqueue.stores.sql.dialects.base import Connection, T, Work
from asyncqueue.stores.sql.schema.rows import FIRST_NEW, FIRST_STAGED, VERSION
from asyncqueue.stores.sql.schema.version import refuse_newer
from asyncqueue.stores.sql.verbs import admission, outbox, sequences, staged
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue

OPENING = f"{{now}}, {VERSION}, ({FIRST_NEW}), ({FIRST_STAGED})"

Verb = Callable[[LockedQueue], Awaitable[T]]


def locking(queue: str, verb: Verb[T]) -> Work[T]:
    """The work of running a verb on a locked queue, which is created if need be."""

    async def work(db: Connection) -> T:
        locked = LockedQueue(db, queue)
        await locked.lock()
        return await run(locked, verb)

    return work


def locking_existing(queue: str, verb: Verb[T], otherwise: T) -> Work[T]:
    """Like `locking`, but an unknown queue stays so, and the answer is then `otherwise`."""

    async def work(db: Connection) -> T:
        locked = LockedQueue(db, queue)
        if not await locked.lock_existing():
            if not await is_known(db, locked.key):
                return otherwise
            await locked.lock()
        return await run(locked, verb)

    return work


async def is_known(db: Connection, key: int) -> bool:
    # One statement, since another may admit the inbox and create the row meanwhile.
    sql = f"SELECT ({FIRST_NEW}), (SELECT tick FROM {{queuestate}} WHERE queue_key = :key)"
    [found] = await db.fetch(sql, key=key)
    return tuple(found) != (None, None)


async def run(locked: LockedQueue, verb: Verb[T]) -> T:
    """Run a verb on a queue whose lock has just been won."""
    [opening] = await locked.fetch(f"SELECT {OPENING}")
    await begin(locked, opening)
    answer = await verb(locked)
    await end(locked)
    return answer


async def begin(locked: LockedQueue, opening: Sequence[Any]) -> None:
    """Take in the columns of `OPENING`, which must have been read after the lock was won."""
    locked.now, version, first_new, first_staged = opening
    refuse_newer(version)
    if locked.row.revoked_locks:
        await locked.revoked.load(locked.db, locked.key)
    if first_new is not None:
        await admit(locked, first_new)
    if first_staged is not None:
        locked.inbox_pending |= await staged.apply_entries(locked)


async def end(locked: LockedQueue, worker: str = "") -> None:
    await follow_through(locked)
    # A worker learns of endings from the answer to its own exchange.
    locked.wake |= locked.posted and not worker
    await locked.save(worker)


async def follow_through(locked: LockedQueue) -> None:
    """Hand on the turns and slots of the jobs that have ended, and post their endings."""
    if locked.ends or locked.revoked.ended:
        await sequences.release(locked)
        ends, locked.ends = locked.ends, []
        await outbox.post(locked, outbox.messages(ends))
        await locked.flush()
    await locked.hand_on_slots()


async def admit(locked: LockedQueue, first: int = 0) -> None:
    """Give a batch of the jobs in the inbox their places."""
    await admission.admit_batch(locked, first)
    if locked.ends:
        await follow_through(locked)


async def inbox_pending(locked: LockedQueue) -> bool:
    """The verb that does nothing but admit a batch. It says whether more is left."""
    return locked.inbox_pending


async def has_inbox(db: Connection, key: int) -> bool:
    [found] = await db.fetch(f"SELECT ({FIRST_NEW}), ({FIRST_STAGED})", key=key)
    return tuple(found) != (None, None)
