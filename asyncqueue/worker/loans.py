"""A handler that waits for another job's result lends that job its slot, and no other job.

Otherwise parents could fill every slot, and their children would never start. The exchange asks for
the awaited job by its id, and the job then runs beyond the worker's concurrency.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from time import monotonic

from asyncqueue.logs import log
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.worker.attempt import Attempt, LockedJob
from asyncqueue.worker.slots import SlotAllocator

_LONGEST_PATIENCE = 5.0
"""Seconds for which a limit holds an awaited job back before that is reported."""
_MOST_REPORTED = 3


@dataclass(eq=False, slots=True)
class _Wait:
    """One call of `job.result()`."""

    lender: Attempt
    queue: str
    job: str
    borrower: LockedJob | None = None
    held_back_since: float | None = None

    @property
    def slots(self) -> int:
        """Items merge into one batch, and the lent slots that this frees must not go to others."""
        task = self.borrower and self.borrower.task
        return 0 if task and task.batch else 1


class Loans:
    def __init__(self, allocator: SlotAllocator, lease: float) -> None:
        self.waits: dict[str, dict[Attempt, OrderedDict[_Wait, None]]] = {}
        """By the awaited job's queue and then by handler, in the order in which they get a slot."""
        self._allocator = allocator
        self._patience = min(lease, _LONGEST_PATIENCE)
        self._loop = asyncio.get_running_loop()
        self._asked: dict[str, dict[str, _Wait]] = {}
        self._loans: dict[Attempt | LockedJob, _Wait] = {}
        """Each wait whose job is using the slot, under both its lender and its borrower."""
        self._stuck: dict[Attempt, _Wait] = {}

    @contextmanager
    def lending(self, lender: Attempt, queue: str, job: str) -> Iterator[None]:
        """Wraps a wait, on any thread."""
        wait = _Wait(lender, queue, job)
        self._on_loop(self._open, wait)
        try:
            yield
        finally:
            self._on_loop(self._close, wait)

    def wanted(self, queue: str) -> list[str]:
        """The jobs to ask for in the next exchange: one for each slot that is there to lend."""
        asked = self._asked[queue] = {}
        lenders = self.waits.get(queue, {})
        for lender in list(islice(filter(self._can_lend, lenders), BATCH)):
            lenders[lender] = waits = lenders.pop(lender)  # the others go first next time
            waits.move_to_end(wait := next(iter(waits)))
            asked.setdefault(wait.job, wait)
        return list(asked)

    def has_more_to_ask(self, queue: str) -> bool:
        """Whether one exchange can't ask for all the jobs that might be lent a slot."""
        lenders = [each for a, each in self.waits.get(queue, {}).items() if self._can_lend(a)]
        return len(lenders) > BATCH or any(len(waits) > 1 for waits in lenders)

    def lend_to(self, borrower: LockedJob) -> bool:
        """Lend a slot to a job that was just claimed, if a handler still waits for it."""
        wait = self._asked.get(borrower.context.queue, {}).pop(borrower.claimed.id, None)
        if wait is None or not self._is_open(wait) or not self._can_lend(wait.lender):
            return False
        wait.borrower, wait.held_back_since = borrower, None
        self._loans[wait.lender] = self._loans[borrower] = wait
        self._stuck.pop(wait.lender, None)
        self._allocator.lent += wait.slots
        self._allocator.queues[wait.queue].admit_borrower()
        return True

    def ended(self, jobs: Sequence[LockedJob], attempt: Attempt | None = None) -> None:
        """These jobs no longer borrow a slot, and their attempt has none to lend."""
        sides: Sequence[Attempt | LockedJob] = [*jobs, attempt] if attempt else jobs
        for side in sides:
            if wait := self._loans.get(side):
                self._repay(wait)

    def notice(self, queue: str, held_back: Sequence[str], locked: Iterable[LockedJob]) -> None:
        """Learn which of the wanted jobs a limit held back, and report the hopeless waits."""
        now, blocked = monotonic(), set(held_back)
        for wait in filter(self._is_open, self._asked.pop(queue, {}).values()):
            if wait.job not in blocked:
                self._unstick(wait)
            elif wait.held_back_since is None:
                wait.held_back_since = now
            elif wait.lender in self._stuck or now - wait.held_back_since < self._patience:
                continue
            elif self._is_hopeless(wait, locked):
                self._stuck[wait.lender] = wait
                fields = wait.lender.jobs[0].log_fields()
                log.warning("job is stuck", reason=_complaint(wait), **fields)

    def stuck_waits(self, queue: str) -> tuple[str, ...]:
        complaints = (_complaint(wait) for wait in self._stuck.values() if wait.queue == queue)
        return tuple(sorted(complaints)[:_MOST_REPORTED])

    def _is_hopeless(self, wait: _Wait, locked: Iterable[LockedJob]) -> bool:
        """Whether every job here that has a place under the limit is itself only waiting."""
        group = wait.lender.claimed.group if wait.lender.queue == wait.queue else None
        holders = [j.attempt for j in locked if j.attempt and group in (None, j.claimed.group)]
        waiting = {lender for lenders in self.waits.values() for lender in lenders}
        return bool(holders) and all(a in waiting and self._can_lend(a) for a in holders)

    def _can_lend(self, attempt: Attempt) -> bool:
        return bool(attempt.runner) and not attempt.interruption and attempt not in self._loans

    def _is_open(self, wait: _Wait) -> bool:
        return wait in self.waits.get(wait.queue, {}).get(wait.lender, ())

    def _on_loop(self, change: Callable[[_Wait], None], wait: _Wait) -> None:
        if wait.queue in self._allocator.queues:
            with suppress(RuntimeError):  # a thread may outlive the worker's loop
                self._loop.call_soon_threadsafe(change, wait)

    def _open(self, wait: _Wait) -> None:
        self.waits.setdefault(wait.queue, {}).setdefault(wait.lender, OrderedDict())[wait] = None
        self._allocator.awaiting += 1
        self._offer_slot(wait.lender)

    def _close(self, wait: _Wait) -> None:
        lenders = self.waits[wait.queue]
        del lenders[wait.lender][wait]
        if not lenders[wait.lender]:
            del lenders[wait.lender]
        if not lenders:
            del self.waits[wait.queue]
        self._allocator.awaiting -= 1
        self._unstick(wait)
        self._repay(wait)

    def _unstick(self, wait: _Wait) -> None:
        wait.held_back_since = None
        if self._stuck.get(wait.lender) is wait:
            del self._stuck[wait.lender]

    def _repay(self, wait: _Wait) -> None:
        """A borrower that still runs now needs a slot of its own, and gets the next free one."""
        if wait.borrower is not None:
            del self._loans[wait.lender], self._loans[wait.borrower]
            self._allocator.lent -= wait.slots
            wait.borrower = None
            self._offer_slot(wait.lender)

    def _offer_slot(self, lender: Attempt) -> None:
        if self._can_lend(lender):
            for queue, lenders in self.waits.items():
                if lender in lenders:
                    self._allocator.queues[queue].hurry()


def _complaint(wait: _Wait) -> str:
    return (
        f"job {wait.lender.claimed.id!r} waits for the result of job {wait.job!r}, which can't "
        f"start because waiting jobs fill a concurrency limit of queue {wait.queue!r}; make the "
        "waiting task a workflow, which holds no place while it waits, or raise the limit"
    )
