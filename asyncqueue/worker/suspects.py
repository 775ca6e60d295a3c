"""Decides which of the jobs that have been in a crash may run now, and writes that down first."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import Context
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from asyncqueue.client.batching import batches
from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.records import Amendment
from asyncqueue.values import checks
from asyncqueue.values.backoff import backoff
from asyncqueue.worker import outcomes
from asyncqueue.worker.crashes import CrashRecord

if TYPE_CHECKING:
    from asyncqueue.worker.attempt import Attempt

_SHORTEST_DEFERRAL = 0.1
_LONGEST_DEFERRAL = 10.0
_FURTHEST_RETURN = 60.0
_MOST_RETURNING = 16
_MOST_REMEMBERED = 1000

_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, Suspects] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class _Probation:
    began: float
    ends: float
    set_size: int
    is_due_alone: bool


class Suspects:
    """The suspects of all the workers on one event loop, since those workers die together.

    Reviews take turns. Each covers every job that arrived meanwhile, and none of those starts
    until all their notes are stored: the first to start might kill the process at once.
    """

    def __init__(self) -> None:
        self._running: WeakKeyDictionary[Attempt, _Probation] = WeakKeyDictionary()
        self._arrived: list[Attempt] = []
        self._changed: dict[Attempt, None] = {}
        self._reviews: list[asyncio.Task[None]] = []
        self._gathering = False
        self._began = monotonic()
        self._started_due_alone: set[str] = set()
        self._last_returns: dict[int, float] = {}

    @classmethod
    def here(cls) -> Suspects:
        loop = asyncio.get_running_loop()
        return _by_loop.get(loop) or _by_loop.setdefault(loop, cls())

    async def review(self, attempts: Iterable[Attempt]) -> None:
        """Give each attempt its `crash_record`, and a `ruling` if it must not run."""
        self._arrived.extend(attempts)
        await asyncio.shield(self._next_review())

    def forgive(self, attempt: Attempt, record: CrashRecord) -> None:
        """Forget and refund a running job's crashes."""
        self._running.pop(attempt, None)
        self._write(attempt, record.forgiven())
        self._next_review()

    def _next_review(self) -> asyncio.Task[None]:
        if not self._gathering:
            self._gathering = True
            review = asyncio.Task(self._review(self._reviews[-1:]), context=Context())
            review.add_done_callback(self._reviews.remove)
            self._reviews.append(review)
        return self._reviews[-1]

    async def _review(self, earlier: Sequence[asyncio.Task[None]]) -> None:
        if earlier:
            await asyncio.wait(earlier)
        arrived, self._arrived, self._gathering = self._arrived, [], False
        records = {attempt: CrashRecord.parse(attempt.claimed.note) for attempt in arrived}
        unknown = [attempt for attempt, record in records.items() if record is None]
        await _for_each_queue(unknown, partial(_infer, records))
        self._judge({a: record for a, record in records.items() if record and not a.ended})
        changed, self._changed = list(self._changed), {}
        await _for_each_queue(changed, _amend)

    def _judge(self, records: dict[Attempt, CrashRecord]) -> None:
        suspects = []
        for attempt, stored in records.items():
            job, task = attempt.claimed, attempt.task
            assert task is not None
            lease = checks.millis(attempt.context.settings.lease)
            record = attempt.crash_record = stored.at_claim(job.attempt, attempt.now, lease)
            if not record.crashes:
                continue
            if record.attempts < task.retry.attempts:
                suspects.append((attempt, record))
            else:
                # This claim is no attempt, and the error belongs to the last one that was.
                self._write(attempt, record)
                job.attempt = record.attempts
                attempt.ruling = outcomes.dead(job, attempt.token, task, record.blame())
        if suspects:
            self._admit(sorted(suspects, key=lambda suspect: suspect[1].crashes))

    def _admit(self, suspects: list[tuple[Attempt, CrashRecord]]) -> None:
        """Start as many suspects as fit in the running set, and put the others off."""
        now = monotonic()
        running = {attempt: p for attempt, p in self._running.items() if not attempt.is_over}
        members = [probation for probation in running.values() if probation.ends > now]
        size = min((member.set_size for member in members), default=len(suspects))
        cleared = len(self._started_due_alone) - sum(p.is_due_alone for p in running.values())
        admitted = []
        for attempt, record in suspects:
            its_size = record.set_size_beside(cleared, now - self._began)
            if len(members) < min(size, its_size):
                size, is_due_alone = min(size, its_size), record.set_size == 1
                ends = now + record.probation / 1000
                members.append(_Probation(now, ends, its_size, is_due_alone))
                self._running[attempt] = members[-1]
                if is_due_alone and len(self._started_due_alone) < _MOST_REMEMBERED:
                    self._started_due_alone.add(attempt.claimed.id)
                regrouped = record.regrouped or its_size > record.set_size
                admitted.append((attempt, replace(record, regrouped=regrouped)))
            else:
                self._write(attempt, record.at_rest(record.attempts))
                delay = self._deferral(now, now - members[0].began, min(its_size, _MOST_RETURNING))
                attempt.ruling = outcomes.deferred(attempt.claimed, attempt.token, delay)
        for attempt, record in admitted:
            self._write(attempt, replace(record, alone=len(members) == 1, started_at=attempt.now))
        for attempt in running if admitted else ():
            if attempt.crash_record and attempt.crash_record.alone:
                self._write(attempt, replace(attempt.crash_record, alone=False))

    def _deferral(self, now: float, set_age: float, set_size: int) -> float:
        """The longer the set has run, the less often those that wait for it ask again. And they
        come back a set at a time, or a crowd of them would take every claim from new jobs."""
        returns = max(self._last_returns.get(set_size, now), now) + _SHORTEST_DEFERRAL / set_size
        if returns > now + _FURTHEST_RETURN:
            return random.uniform(_LONGEST_DEFERRAL, _FURTHEST_RETURN)
        self._last_returns[set_size] = returns
        return max(min(max(set_age / 2, _SHORTEST_DEFERRAL), _LONGEST_DEFERRAL), returns - now)

    def _write(self, attempt: Attempt, record: CrashRecord) -> None:
        attempt.crash_record = record
        attempt.claimed.attempt = record.attempts + 1
        self._changed[attempt] = None


async def _for_each_queue(
    attempts: Iterable[Attempt], request: Callable[[list[Attempt]], Awaitable[None]]
) -> None:
    """Make a request about each queue's attempts, trying again for as long as any is at stake."""
    queues: dict[int, list[Attempt]] = {}
    for attempt in attempts:
        queues.setdefault(id(attempt.context), []).append(attempt)
    for members in queues.values():
        for batch in batches(members, lambda _: 0):
            pauses = backoff()
            while live := [attempt for attempt in batch if _is_at_stake(attempt)]:
                try:
                    await request(live)
                    break
                except StoreError:
                    await asyncio.sleep(next(pauses))


def _is_at_stake(attempt: Attempt) -> bool:
    """It runs, or its worker has yet to store its outcome."""
    return not attempt.ended or not (attempt.is_over or attempt.context.supervisor.done())


async def _infer(records: dict[Attempt, CrashRecord | None], attempts: list[Attempt]) -> None:
    context, jobs = attempts[0].context, [attempt.claimed for attempt in attempts]
    # Without its bodies a job has only its last error, which is enough after one attempt.
    bodies = any(job.attempt > 2 for job in jobs)
    found = await context.store.find(context.queue, [job.id for job in jobs], bodies=bodies)
    for attempt, stored in zip(attempts, found, strict=True):
        records[attempt] = CrashRecord.infer(attempt.claimed, stored.errors if stored else ())


async def _amend(attempts: list[Attempt]) -> None:
    context = attempts[0].context
    amendments = [
        Amendment(a.claimed.id, a.token, (a.crash_record or CrashRecord(0)).note, a.claimed.attempt)
        for a in attempts
    ]
    applied = await context.store.amend(context.queue, amendments)
    for attempt, is_applied in zip(attempts, applied, strict=True):
        if not is_applied:
            attempt.lose_lock()
