"""A worker's slots, and their fair division among its queues."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Mapping
from contextvars import Context
from typing import Any

from asyncqueue.worker.protocol import ExchangeProtocol
from asyncqueue.worker.rotation import Rotation
from asyncqueue.worker.settings import Settings


class SlotAllocator:
    """Each slot is free, granted to a queue for a claim, or running a job.

    Slots are allocated once for each turn of the event loop, after the handlers that could finish
    in that turn have. That is why their outcomes share a round trip. An allocation looks only at
    the queues in which something changed.
    """

    def __init__(self, weights: Mapping[str, int], settings: Settings) -> None:
        self.queues: dict[str, QueueSlots] = {}
        self.concurrency = settings.concurrency
        self.granted = 0
        self.running = 0
        self.lent = 0
        """How many of the running jobs are only waiting, and let another job use their slots."""
        self.returning = 0
        """How many of them have stopped waiting, and get a slot before any new job does."""
        self.awaiting = 0
        """How many waits for other jobs' results are open."""
        self.allowance = settings.max_tasks or sys.maxsize
        """How many more jobs may start."""
        self.changed: dict[QueueSlots, None] = {}
        self._ready: set[str] = set()
        self._prompted: dict[QueueSlots, None] = {}
        self._rotation = Rotation(weights)
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}
        self._loop = asyncio.get_running_loop()
        self._context = Context()  # otherwise each allocation would copy that of some job
        self._allocation_due = False

    @property
    def free(self) -> int:
        free = min(self.concurrency + self.lent - self.running, self.allowance) - self.granted
        return free if free > 0 else 0

    @property
    def has_unused_slot(self) -> bool:
        return self.running - self.lent - self.returning < self.concurrency

    def add_queue(self, queue: str, protocol: ExchangeProtocol[Any]) -> QueueSlots:
        slots = self.queues[queue] = QueueSlots(self, queue, protocol)
        slots.review()
        return slots

    def allocate_soon(self) -> None:
        if not self._allocation_due:
            self._allocation_due = True
            self._loop.call_soon(self._allocate, context=self._context)

    def admit(self, jobs: int) -> None:
        self.running += jobs
        self.allowance -= jobs
        self._rotation.confirm()

    def close(self) -> None:
        self.allowance = 0

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, which is checked after each allocation."""
        while not condition():
            met = self._loop.create_future()
            self._waiters[met] = condition
            try:
                await met
            finally:
                del self._waiters[met]

    def _allocate(self) -> None:
        self._allocation_due = False
        changed, self.changed = self.changed, {}
        for slots in changed:
            protocol = slots.protocol
            if protocol.ready and protocol.problem is None and (not slots.queued or slots.room):
                self._ready.add(slots.queue)
            else:
                self._ready.discard(slots.queue)
            if protocol.prompted:
                self._prompted[slots] = None
            if protocol.urgent or slots.granted:
                slots.wake()
        if self._ready:
            self._grant()
        elif not self.granted:
            self._rotation.rewind()
        if self._prompted and not self.granted:
            # A full worker answers a notification too, so that the store passes it on to another.
            for slots in self._prompted:
                if slots.protocol.prompted:
                    slots.wake()
            self._prompted.clear()
        for met, condition in self._waiters.items():
            if condition() and not met.done():
                met.set_result(None)

    def _grant(self) -> None:
        if free := self.free:
            for queue, share in self._rotation.deal(free, self._ready).items():
                slots = self.queues[queue]
                granted = min(share, slots.room) if slots.queued else share
                slots.granted += granted
                self.granted += granted
                slots.wake()


class QueueSlots:
    """One queue's part of the slots. Its consumer waits here for its turn to exchange."""

    def __init__(self, allocator: SlotAllocator, queue: str, protocol: ExchangeProtocol[Any]):
        self.queue = queue
        self.protocol = protocol
        self.granted = 0
        self.running = 0
        self.queued = 0
        """How many of the running jobs wait for a child process. Other queues may use their slots,
        but this one may not, or it would claim without end."""
        self._allocator = allocator
        self._loop = asyncio.get_running_loop()
        self._turn: asyncio.Future[None] | None = None

    @property
    def room(self) -> int:
        return max(0, self._allocator.concurrency - self.running - self.granted)

    @property
    def is_due(self) -> bool:
        """Whether the queue has a reason to exchange now."""
        protocol = self.protocol
        if self.granted or protocol.urgent:
            return True
        return protocol.prompted and not self._allocator.granted

    def turn(self) -> asyncio.Future[None]:
        """Done after an allocation that may have made the queue due."""
        self._turn = self._loop.create_future()
        return self._turn

    def wake(self) -> None:
        if self._turn is not None and not self._turn.done():
            self._turn.set_result(None)

    def review(self) -> None:
        """The queue's protocol has changed, and the next allocation must look at it."""
        self._allocator.changed[self] = None
        self._allocator.allocate_soon()

    def hurry(self) -> None:
        """Exchange soon, even without a free slot."""
        self.protocol.urgent = True
        self.review()

    def give_back(self, granted: int) -> None:
        self.granted -= granted
        self._allocator.granted -= granted

    def admit(self, jobs: int) -> None:
        """Count jobs that have taken free slots."""
        self.running += jobs
        self._allocator.admit(jobs)

    def admit_borrower(self) -> None:
        """Count a job that runs in a slot which another job has lent to it."""
        self.running += 1
        self._allocator.running += 1

    def release(self, count: int = 1) -> None:
        self.running -= count
        self._allocator.running -= count
        if self not in self._allocator.changed:
            self.review()

    async def wait_without_slot(self, event: asyncio.Future[None]) -> None:
        """Let any job use the caller's slot until `event` is done, and then take the next one."""
        allocator = self._allocator
        allocator.lent += 1
        self.review()
        try:
            await event
        finally:
            allocator.lent -= 1
        allocator.returning += 1
        try:
            # A handler that awaits a result may be waiting for this very job, and so never finish.
            await allocator.until(lambda: allocator.has_unused_slot or allocator.awaiting)
        finally:
            allocator.returning -= 1

    def count_queued(self, change: int) -> None:
        self.queued += change
        self._allocator.lent += change
        self.review()
