"""Moving jobs to another queue, in one transaction that locks both.

A job keeps its row, and with it its `seq` and its journal. Only the row's queue changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import get_args

from asyncqueue.stores.contract.store import Moved
from asyncqueue.stores.sql.dialects.base import Connection, RowLocked
from asyncqueue.stores.sql.schema.rows import JobRow
from asyncqueue.stores.sql.verbs import changing, pruning, receipts, transaction
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from asyncqueue.values.model import FINISHED, State

_ANSWERS: Sequence[Moved] = get_args(Moved)


@dataclass(frozen=True, slots=True)
class Move:
    """The arguments of `Store.move`."""

    queue: str
    to: str
    ids: Sequence[str]
    only: State
    before: int | None
    request: str

    async def run(self, db: Connection) -> list[Moved] | None:
        """None means that a job is still in the inbox: nothing was done, so ask again."""
        source = LockedQueue(db, self.queue)
        if not await transaction.is_known(db, source.key):
            return ["changed"] * len(self.ids)
        if self.to == self.queue:
            await source.lock()
            return await transaction.run(source, partial(self._move, source))
        target = LockedQueue(db, self.to)
        # Opposite moves lock in the same order, so they can't deadlock.
        for locked in sorted([source, target], key=attrgetter("key")):
            await locked.lock()
        return await transaction.run(
            source, lambda _: transaction.run(target, partial(self._move, source))
        )

    async def _move(self, source: LockedQueue, target: LockedQueue) -> list[Moved] | None:
        if (receipt := await receipts.answer_to(source, self.request)) is not None:
            return _unpack(receipt, len(self.ids))
        found = await source.jobs(self.ids)
        if any(job.state == "new" for job in found.values()):
            return None
        jobs = [found[name] for name in dict.fromkeys(self.ids) if name in found]
        jobs = [job for job in jobs if job.state == self.only != "active"]
        jobs = await changing.entered_by(source, jobs, self.before)
        locks = source.revoked.locks.values()
        stopping = {lock.id for lock in locks if lock.locked_until > source.now}
        verdicts: dict[str, Moved] = {
            job.id: "tied" if job.id in stopping or _is_tied(job) else "moved" for job in jobs
        }
        there = await target.jobs([job.id for job in jobs if verdicts[job.id] == "moved"])
        freed = set() if target is source else await pruning.free_ids(target, there)
        verdicts |= dict.fromkeys(there.keys() - freed, "taken")
        await _transfer(source, target, [job for job in jobs if verdicts[job.id] == "moved"])
        # An id that is given twice has gone by the second time.
        answers = [verdicts.pop(name, "changed") for name in self.ids]
        if self.request:
            receipts.write(source, "request", {self.request: _pack(answers)})
        return answers


def _is_tied(job: JobRow) -> bool:
    return any(each is not None for each in (job.key_name, job.turn, job.callbacks, job.wants))


async def _transfer(source: LockedQueue, target: LockedQueue, jobs: Sequence[JobRow]) -> None:
    if not jobs:
        return
    db, ids = source.db, [job.id for job in jobs]
    if await db.dialect.undeletable(db, source.key, ids):
        raise RowLocked
    for locked in source, target:
        await locked.flush()
        await locked.lanes.load(job.grp for job in jobs)
    for job in jobs:
        state = job.state
        source.remove(job)
        columns = {"queue_key": target.key, "queue": target.queue, "entered_at": target.now}
        target.writes.update(job.seq, {**columns, "requeued_by": None, "passed_at": None})
        target.update(job, watched=None)
        if state in FINISHED:
            target.move(job, state, {"pos": target.tick()})
            continue
        target.set_deadline(job, job.start_by)
        if reason := target.revoked.in_the_way_of(job):
            target.put_behind(job, reason, job.ready_at)
        elif state == "scheduled":
            target.schedule(job, job.ready_at)
        else:
            target.to_back(job)
    await source.flush()
    target.wake = True
    # A producer inserts without the queue's lock, so it may have taken one of the ids just now.
    try:
        async with db.impatient(target.key, ids):
            await target.flush()
    except Exception as error:
        if db.dialect.is_duplicate(error):
            raise RowLocked from None
        raise


def _pack(answers: Sequence[Moved]) -> str:
    """Two bits for each answer, in hexadecimal, so that a whole batch fits in a receipt."""
    return f"{sum(_ANSWERS.index(each) << 2 * at for at, each in enumerate(answers)):x}"


def _unpack(receipt: str, count: int) -> list[Moved]:
    bits = int(receipt, 16)
    return [_ANSWERS[bits >> 2 * at & 3] for at in range(count)]
