"""Makes the jobs that have been in a crash take turns, and stores their notes before they start.

`crashes.py` has the rules of blame. A suspect that waits for its turn keeps its lock, and so its
place in its group, but lets other jobs use its slot.
"""

from __future__ import annotations

import asyncio
from bisect import insort
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, replace
from math import inf
from typing import TypeVar
from weakref import WeakValueDictionary

from asyncqueue.client.session import Read
from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.records import Amendment
from asyncqueue.values.backoff import backoff
from asyncqueue.worker import outcomes
from asyncqueue.worker.attempt import Attempt, LockedJob
from asyncqueue.worker.crashes import CrashRecord

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class _Turn:
    """One attempt's turn. It lasts until the store has the outcome, or the probation is over."""

    jobs: Sequence[LockedJob]
    set_size: float
    may_join_survivors: bool
    granted: asyncio.Future[None]
    ends: float = inf


class Suspects:
    """The suspects of all the workers on one event loop, since those workers die together."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._line: list[_Turn] = []
        """The turns that wait, those of the largest sets first, since they hold up the fewest."""
        self._running: dict[LockedJob, _Turn] = {}
        self._survivors = 0
        """How many suspects that were due to run alone have ended here without a crash."""
        self._alone: LockedJob | None = None
        """The running job whose stored note says that it is the only suspect."""
        self._changing_alone = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._forgiving: dict[LockedJob, asyncio.Task[None]] = {}

    @classmethod
    def of_this_loop(cls) -> Suspects:
        return _by_loop.setdefault(asyncio.get_running_loop(), cls())

    async def review(self, attempt: Attempt, jobs: Sequence[LockedJob]) -> None:
        """Return once the jobs may start. One whose crashes used its last attempt is failed."""
        suspects, spent = {}, {}
        for job, record in zip(jobs, await asyncio.gather(*map(_record_of, jobs)), strict=True):
            assert job.task is not None
            if not record.crashes:
                job.crashes = record
            elif record.attempts < job.task.retry.attempts:
                suspects[job] = record
            else:
                spent[job] = record
        if spent:
            await _fail(spent)
        if suspects:
            await self._take_turn(attempt, suspects)

    def forgive(self, job: LockedJob) -> None:
        """Forget and refund a running job's crashes."""
        if job.crashes and job.crashes.crashes:
            self.leave(job)
            _apply(job, job.crashes.forgiven())
            self._forgiving[job] = storing = asyncio.Task(self._store([job]), context=Context())
            storing.add_done_callback(lambda _: self._forgiving.pop(job))

    async def wait_until_stored(self, job: LockedJob) -> None:
        """The job's outcome must not overtake its refund, which needs the lock."""
        if storing := self._forgiving.get(job):
            with suppress(asyncio.CancelledError):
                await asyncio.wait([storing])

    def leave(self, job: LockedJob) -> None:
        """A crash can no longer cost this job its attempt."""
        if self._alone is job:
            self._alone = None
        if turn := self._running.pop(job, None):
            self._survivors += turn.set_size == 1 and not job.lost
            self._advance()

    async def _take_turn(self, attempt: Attempt, suspects: dict[LockedJob, CrashRecord]) -> None:
        jobs, lease = list(suspects), attempt.context.settings.lease
        set_size = min(record.set_size for record in suspects.values())
        may_join = all(record.may_join_survivors for record in suspects.values())
        turn, asked = _Turn(jobs, set_size, may_join, self._loop.create_future()), self._loop.time()
        insort(self._line, turn, key=lambda each: -each.set_size)
        self._advance()
        try:
            if not turn.granted.done():
                with attempt.waiting_for_turn():
                    await attempt.context.slots.wait_without_slot(turn.granted)
            waited = int(1000 * (self._loop.time() - asked))
            await self._note_start(suspects, jobs[0].claimed_at + waited)
        except BaseException:
            turn.granted.cancel()
            for job in jobs:
                self.leave(job)
            self._advance()
            raise
        probation = max(record.probation(jobs[0].claimed_at, lease) for record in suspects.values())
        turn.ends = self._loop.time() + probation
        self._advance()

    def _advance(self) -> None:
        """Give turns to the front of the line, for as long as they fit beside those running."""
        if self._timer is not None:
            self._timer.cancel()
        while self._line:
            turn = self._line[0]
            if not turn.granted.cancelled():
                running = self._on_probation()
                room = min(map(self._set_size, (turn, *running))) - len(running)
                if running and room < len(turn.jobs):
                    if (ends := min(other.ends for other in running)) < inf:
                        self._timer = self._loop.call_at(ends, self._advance, context=Context())
                    return
                self._running.update(dict.fromkeys(turn.jobs, turn))
                turn.granted.set_result(None)
            del self._line[0]

    def _set_size(self, turn: _Turn) -> float:
        return max(turn.set_size, self._survivors) if turn.may_join_survivors else turn.set_size

    def _on_probation(self) -> list[_Turn]:
        now = self._loop.time()
        return [turn for turn in self._running.values() if turn.ends > now]

    async def _note_start(self, suspects: dict[LockedJob, CrashRecord], now: int) -> None:
        """Store who is alone before anything starts, since the start may kill the process."""
        async with self._changing_alone:
            if (former := self._alone) and former.crashes:
                former.crashes = replace(former.crashes, alone=False)
                await self._store([former])
            self._alone, alone = None, len(self._on_probation()) == 1
            for job, record in suspects.items():
                _apply(job, replace(record, alone=alone, started_at=now))
            if alone:
                [self._alone] = suspects
                await self._store(list(suspects))
                return
        # A first crash is charged, so the stored count of attempts already tells of it.
        if refunded := [job for job, record in suspects.items() if record.crashes > 1]:
            await self._store(refunded)

    async def _store(self, jobs: Sequence[LockedJob]) -> None:
        await _amend(
            jobs, until=lambda: not any(job.attempt or job in self._running for job in jobs)
        )


_by_loop: WeakValueDictionary[asyncio.AbstractEventLoop, Suspects] = WeakValueDictionary()


async def _record_of(job: LockedJob) -> CrashRecord:
    claimed, context = job.claimed, job.context
    record = CrashRecord.parse(claimed.note)
    if record is None:
        # Without its bodies a job has only its last error, which is enough after one attempt.
        how, session = Read(bodies=claimed.attempt > 2), context.app.client.session()
        stored = await _persist(lambda: session.read(context.queue, claimed.id, how))
        record = CrashRecord.infer(claimed, stored.errors if stored else ())
    return record.at_claim(claimed.attempt)


async def _fail(spent: dict[LockedJob, CrashRecord]) -> None:
    """This claim is no attempt, and the error belongs to the last one that was."""
    for job, record in spent.items():
        job.crashes, job.claimed.attempt = record, record.attempts
    await _amend(list(spent))
    for job, record in spent.items():
        job.outcome = outcomes.dead(job.claimed, job.token, job.task, record.blame())


def _apply(job: LockedJob, record: CrashRecord) -> None:
    job.crashes, job.claimed.attempt = record, record.attempts + 1


async def _amend(jobs: Sequence[LockedJob], until: Callable[[], bool] = lambda: False) -> None:
    """Store the notes and the attempt numbers of jobs that are all of one queue."""
    context = jobs[0].context
    amendments = [
        Amendment(job.claimed.id, job.token, job.crashes.note, job.claimed.attempt)
        for job in jobs
        if job.crashes
    ]
    applied = await _persist(lambda: context.store.amend(context.queue, amendments), until)
    for job, is_applied in zip(jobs, applied or (), strict=False):
        if not is_applied:
            job.lose_lock()


async def _persist(
    request: Callable[[], Awaitable[T]], until: Callable[[], bool] = lambda: False
) -> T | None:
    """Repeat a request while the store is away. None if `until` became true first."""
    pauses = backoff()
    while not until():
        try:
            return await request()
        except StoreError:
            await asyncio.sleep(next(pauses))
    return None
