"""Gathers the items that a queue's claims bring into batches. Nothing here does I/O.

An item that a claim brings has a slot, and a place under the queue's limits. Each batch needs one
such item. The rest are extra items, which a `Fill` asks for and which count against no limit. Only
when the store has no more of those are short batches merged.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import ceil
from typing import NamedTuple

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.stores.contract.records import Exchange, ExchangeResult, Fill
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES
from asyncqueue.values import checks
from asyncqueue.worker.attempt import LockedJob


def batch_size(task: TaskDefinition, attempt: int) -> int:
    """Retries go in ever smaller batches, and the last goes alone, to single out a bad item."""
    assert task.batch is not None
    size, attempts = task.batch.size, task.retry.attempts
    if attempt == 1:
        return size
    if attempt >= attempts:
        return 1
    evenly = int(size ** ((attempts - attempt) / (attempts - 1)))
    return max(1, min(evenly, size >> (attempt - 1)))


class _Kind(NamedTuple):
    """What the items of one batch have in common."""

    task: str
    priority: int
    group: str
    attempts: int


@dataclass(slots=True)
class _Pool:
    """Items of one kind that are not yet in a batch. `claimed` has one for each slot, or more."""

    size: int
    wait: int
    slots: int = 0
    claimed: deque[LockedJob] = field(default_factory=deque)
    extras: deque[LockedJob] = field(default_factory=deque)
    must_ask: bool = True
    """The store may have more items of this kind."""
    arrived: int = 0
    """How many extra items the latest exchange brought."""

    @property
    def count(self) -> int:
        return len(self.claimed) + len(self.extras)

    @property
    def deadline(self) -> int:
        return min(item.claimed.ready_at for item in chain(self.claimed, self.extras)) + self.wait

    @property
    def has_full_batch(self) -> bool:
        return self.slots > 0 and self.count - self.slots >= self.size - 1

    def take_batch(self) -> list[LockedJob]:
        self.slots -= 1
        items = [self.claimed.popleft()]
        while len(items) < self.size and self.extras:
            items.append(self.extras.popleft())
        while len(items) < self.size and len(self.claimed) > self.slots:
            items.append(self.claimed.popleft())
        return sorted(items, key=lambda item: item.claimed.ready_at)

    def merge(self) -> int:
        """Keep only the slots that the items need, and return how many that frees."""
        freed = self.slots - ceil(self.count / self.size)
        self.slots -= freed
        return freed


@dataclass(frozen=True, slots=True)
class Collected:
    batches: list[list[LockedJob]]
    """Each has one slot."""
    freed: int
    """Slots that are no longer needed."""


class BatchCollector:
    def __init__(self, *, in_use: bool, patient: bool) -> None:
        self.in_use = in_use
        """Whether this queue is known to have batch tasks."""
        self.patient = patient
        """Whether a short batch waits for more items."""
        self.claim_limit = 1
        self._pools: dict[_Kind, _Pool] = {}

    @property
    def items(self) -> int:
        return sum(pool.count for pool in self._pools.values())

    @property
    def slots(self) -> int:
        return sum(pool.slots for pool in self._pools.values())

    @property
    def must_ask(self) -> bool:
        return any(pool.must_ask for pool in self._pools.values())

    @property
    def deadline(self) -> int | None:
        """The store's time at which the next short batch must run."""
        return min((pool.deadline for pool in self._pools.values()), default=None)

    def add(self, item: LockedJob) -> bool:
        """Take an item that has a slot, or an extra one. False if no batch has room for that."""
        job, task = item.claimed, item.task
        assert task is not None and task.batch is not None
        kind = _Kind(job.task, job.priority, job.group, job.attempt - 1)
        pool = self._pools.get(kind)
        if job.in_batch:
            if pool is None or pool.count >= pool.slots * pool.size:
                return False
            pool.extras.append(item)
            pool.arrived += 1
            return True
        if pool is None:
            size = batch_size(task, job.attempt)
            pool = self._pools[kind] = _Pool(size, checks.millis(task.batch.wait))
        pool.claimed.append(item)
        pool.slots += 1
        self.in_use = pool.must_ask = True
        return True

    def fills(self) -> list[Fill]:
        fills, budget = [], BATCH
        for kind, pool in sorted(self._pools.items(), key=lambda entry: not entry[1].must_ask):
            if count := min(pool.slots * pool.size - pool.count, budget):
                fills.append(Fill(*kind, count))
                budget -= count
        return fills

    def collect(self, request: Exchange, result: ExchangeResult) -> Collected:
        """What can run, now that an exchange's items have been added."""
        self._adapt_claims(request, result)
        exhausted = self._exhausted(request.fills, result)
        batches, freed = [], 0
        for kind, pool in list(self._pools.items()):
            pool.arrived = 0
            if kind in exhausted:
                pool.must_ask = False
                freed += pool.merge()
            while pool.has_full_batch:
                batches.append(pool.take_batch())
            if pool.slots and (not self.patient or result.now >= pool.deadline):
                if kind in exhausted:
                    batches.append(pool.take_batch())
                else:  # one last look
                    pool.must_ask = True
            if not pool.slots:
                del self._pools[kind]
        return Collected(batches, freed)

    def give_up(self) -> list[LockedJob]:
        """Return every item that is not yet in a batch, and let later ones wait for nothing."""
        pools, self._pools, self.patient = self._pools.values(), {}, False
        items = chain.from_iterable(chain(pool.claimed, pool.extras) for pool in pools)
        return sorted(items, key=lambda item: item.claimed.ready_at)

    def _exhausted(self, fills: Sequence[Fill], result: ExchangeResult) -> set[_Kind]:
        """The kinds of which the store has no more items to give."""
        if sum(len(job.payload) for job in result.jobs) >= BATCH_BYTES:  # the reply was cut short
            return set()
        asked = {_Kind(f.task, f.priority, f.group, f.attempts): f.count for f in fills}
        return {kind for kind, pool in self._pools.items() if pool.arrived < asked.get(kind, 0)}

    def _adapt_claims(self, request: Exchange, result: ExchangeResult) -> None:
        """A claimed item that is merged into another's batch has wasted a start of the queue's
        rate. So claims begin with one job, and double for as long as they come back full."""
        claimed = [job for job in result.jobs if not job.in_batch]
        tasks = {kind.task for kind in self._pools}
        if any(job.task not in tasks for job in claimed):
            self.claim_limit = BATCH
        elif len(claimed) < request.count:
            self.claim_limit = 1
        elif claimed:
            self.claim_limit = min(2 * self.claim_limit, BATCH)
