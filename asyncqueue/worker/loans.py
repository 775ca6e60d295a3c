"""A handler that waits for another job's result lends that job its slot, and no other job.

Otherwise parents could fill every slot, and their children would never start.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING

from asyncqueue.logs import log
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.worker.slots import SlotAllocator

if TYPE_CHECKING:
    from asyncqueue.worker.attempt import Attempt

_LONGEST_PATIENCE = 5.0
"""Seconds for which a limit holds an awaited job back before that is reported."""
_MOST_REPORTED = 3


@dataclass(eq=False, slots=True)
class _Wait:
    lender: Attempt
    queue: str
    job: str


@dataclass(slots=True)
class _Lender:
    """One handler's waits for jobs of one queue, in the order in which they get its slot."""

    waits: OrderedDict[_Wait, None] = field(default_factory=OrderedDict)
    held_back_since: float | None = None
    complaint: str = ""


@dataclass(frozen=True, slots=True)
class _Loan:
    wait: _Wait
    borrower: Attempt
    slots: int


class Loans:
    def __init__(self, allocator: SlotAllocator, lease: float) -> None:
        self.lenders: dict[str, dict[Attempt, _Lender]] = {}
        """For each queue in which a job is awaited, the attempts that await one."""
        self._allocator = allocator
        self._patience = min(lease, _LONGEST_PATIENCE)
        self._loop = asyncio.get_running_loop()
        self._asked: dict[str, dict[str, _Wait]] = {}
        self._by_lender: dict[Attempt, _Loan] = {}
        self._by_borrower: dict[Attempt, _Loan] = {}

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
        lenders = self.lenders[queue]
        for attempt in list(islice(filter(self._can_lend, lenders), BATCH)):
            lenders[attempt] = lender = lenders.pop(attempt)  # the others go first next time
            wait = next(iter(lender.waits))
            lender.waits.move_to_end(wait)
            asked.setdefault(wait.job, wait)
        return list(asked)

    def has_more_to_ask(self, queue: str) -> bool:
        """Whether one exchange can't ask for all the jobs that might be lent a slot."""
        lenders = [each for a, each in self.lenders.get(queue, {}).items() if self._can_lend(a)]
        return len(lenders) > BATCH or any(len(lender.waits) > 1 for lender in lenders)

    def lend_to(self, borrower: Attempt) -> bool:
        """Lend a slot to a job that was just claimed, if a handler still waits for it."""
        wait = self._asked.get(borrower.queue, {}).pop(borrower.claimed.id, None)
        lender = wait and self.lenders.get(wait.queue, {}).get(wait.lender)
        if not wait or not lender or wait not in lender.waits or not self._can_lend(wait.lender):
            return False
        lender.held_back_since, lender.complaint = None, ""
        # Items merge into one batch. The lent slots that this frees must not go to other jobs.
        loan = _Loan(wait, borrower, 0 if borrower.task and borrower.task.batch else 1)
        self._by_lender[wait.lender] = self._by_borrower[borrower] = loan
        self._allocator.lent += loan.slots
        self._allocator.queues[wait.queue].admit_borrower()
        return True

    def attempt_ended(self, attempt: Attempt) -> None:
        for loans in (self._by_borrower, self._by_lender):
            if loan := loans.get(attempt):
                self._repay(loan)

    def notice(self, queue: str, held_back: Sequence[str], running: Iterable[Attempt]) -> None:
        """Learn which of the wanted jobs a limit held back, and complain of hopeless waits."""
        now, blocked, lenders = monotonic(), set(held_back), self.lenders.get(queue, {})
        for job, wait in self._asked.pop(queue, {}).items():
            if (lender := lenders.get(wait.lender)) is None:
                continue
            if job not in blocked:
                if len(lender.waits) == 1:
                    lender.held_back_since, lender.complaint = None, ""
            elif lender.held_back_since is None:
                lender.held_back_since = now
            elif lender.complaint or now - lender.held_back_since < self._patience:
                continue
            elif self._is_hopeless(wait, running):
                lender.complaint = _complaint(wait)
                log.warning("job is stuck", reason=lender.complaint, **wait.lender.log_fields())

    def stuck_waits(self, queue: str) -> tuple[str, ...]:
        complaints = (lender.complaint for lender in self.lenders.get(queue, {}).values())
        return tuple(sorted(filter(None, complaints))[:_MOST_REPORTED])

    def _is_hopeless(self, wait: _Wait, running: Iterable[Attempt]) -> bool:
        """Whether every job here that has a place under the limit is itself only waiting."""
        group = wait.lender.claimed.group if wait.lender.queue == wait.queue else None
        holders = [a for a in running if not a.ended and group in (None, a.claimed.group)]
        waiting = {attempt for lenders in self.lenders.values() for attempt in lenders}
        return bool(holders) and all(a in waiting and self._can_lend(a) for a in holders)

    def _can_lend(self, attempt: Attempt) -> bool:
        return not (attempt.ended or attempt.interruption or attempt in self._by_lender)

    def _on_loop(self, change: Callable[[_Wait], None], wait: _Wait) -> None:
        if wait.queue in self._allocator.queues:
            with suppress(RuntimeError):  # a thread may outlive the worker's loop
                self._loop.call_soon_threadsafe(change, wait)

    def _open(self, wait: _Wait) -> None:
        lender = self.lenders.setdefault(wait.queue, {}).setdefault(wait.lender, _Lender())
        lender.waits[wait] = None
        self._offer_slot(wait.lender)

    def _close(self, wait: _Wait) -> None:
        lenders = self.lenders[wait.queue]
        lender = lenders[wait.lender]
        del lender.waits[wait]
        lender.held_back_since, lender.complaint = None, ""
        if not lender.waits:
            del lenders[wait.lender]
        if not lenders:
            del self.lenders[wait.queue]
        if (loan := self._by_lender.get(wait.lender)) and loan.wait is wait:
            self._repay(loan)

    def _repay(self, loan: _Loan) -> None:
        """A borrower that still runs now needs a slot of its own, and gets the next free one."""
        del self._by_lender[loan.wait.lender], self._by_borrower[loan.borrower]
        self._allocator.lent -= loan.slots
        self._offer_slot(loan.wait.lender)

    def _offer_slot(self, attempt: Attempt) -> None:
        if self._can_lend(attempt):
            for queue, lenders in self.lenders.items():
                if attempt in lenders:
                    self._allocator.queues[queue].hurry()


def _complaint(wait: _Wait) -> str:
    return (
        f"job {wait.lender.claimed.id!r} waits for the result of job {wait.job!r}, which can't "
        f"start because waiting jobs fill a concurrency limit of queue {wait.queue!r}; make the "
        "waiting task a workflow, which holds no place while it waits, or raise the limit"
    )
