"""A worker's slots, and their fair division among its queues."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Mapping
from typing import Protocol

from asyncqueue.worker.rotation import Rotation
from asyncqueue.worker.settings import Settings


class SlotConsumer(Protocol):
    """A queue, as the allocator sees it."""

    @property
    def wants_slots(self) -> bool: ...

    def offer(self, slots: int) -> None:
        """Take these slots, perhaps none, and get on with whatever there is to send."""


class SlotAllocator:
    """Each slot is free, granted to a queue for a claim, or running a job.

    Deals happen once for each turn of the event loop, after the handlers that could finish in it
    have, and that is what makes batches.
    """

    def __init__(
        self, weights: Mapping[str, int], settings: Settings, after_allocation: Callable[[], None]
    ) -> None:
        self.consumers: dict[str, SlotConsumer] = {}
        self.granted = 0
        self.running = 0
        self.allowance = settings.max_tasks or sys.maxsize
        """How many more jobs may start."""
        self._concurrency = settings.concurrency
        self._rotation = Rotation(weights)
        self._after_allocation = after_allocation
        self._loop = asyncio.get_running_loop()
        self._allocation_due = False

    def allocate_soon(self) -> None:
        """Something changed: deal soon."""
        if not self._allocation_due:
            self._allocation_due = True
            self._loop.call_soon(self._allocate)

    def take_back(self, slots: int) -> None:
        self.granted -= slots
        self.allocate_soon()

    def admit(self, jobs: int, slots: int) -> int:
        """Trade granted slots for as many of these jobs as there is room for; return how many.

        The caller stirs once it has started them, so that the deal doesn't hold them up.
        """
        self.granted -= slots
        seated = min(jobs, self._free())
        if seated:
            self.running += seated
            self.allowance -= seated
            self._rotation.confirm()
        return seated

    def release(self) -> None:
        self.running -= 1
        self.allocate_soon()

    def close(self) -> None:
        self.allowance = 0

    def _free(self) -> int:
        return max(0, min(self._concurrency - self.running, self.allowance) - self.granted)

    def _allocate(self) -> None:
        self._allocation_due = False
        ready = {queue for queue, consumer in self.consumers.items() if consumer.wants_slots}
        if not ready and not self.granted:
            self._rotation.rewind()
        shares = self._rotation.deal(self._free(), ready)
        self.granted += sum(shares.values())
        for queue, consumer in self.consumers.items():
            consumer.offer(shares.get(queue, 0))
        self._after_allocation()
