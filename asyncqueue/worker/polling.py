"""When a queue is next looked at, if no notification comes first."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable
from math import inf

from asyncqueue.stores.contract.records import ExchangeResult

_SAFETY_POLL = 6.0
"""Seconds between looks, in case a notification was lost. Each is also a heartbeat."""
_SHORTEST_POLL = 0.5
_BURST_POLL = 0.25
BUSY_POLL = 0.1
"""The least time between the looks of a worker that has no slot to fill."""
_IDLE_LOOKS = 16
"""A worker with many queues looks at only about this many empty ones in a second."""
_PRESENCE_TTL = 15.0
_TIMER_SLACK = 0.001


class PollPolicy:
    def __init__(self, lease: float, queues: int, *, burst: bool) -> None:
        self._period = min(_SAFETY_POLL, max(lease, _SHORTEST_POLL))
        self._idle_period = queues / _IDLE_LOOKS
        self._burst = burst
        self.heartbeat = self._period / 2
        """An exchange carries a heartbeat if the last one is this many seconds old."""
        self.presence_ttl = max(_PRESENCE_TTL, 2 * self._idle_period)

    def pause_after(self, result: ExchangeResult) -> float:
        """Seconds from this answer to the next look."""
        pause = self._period
        if result.backlog:
            # Hurrying empty queues too would keep one of many always busy, and a burst from ending.
            pause = _BURST_POLL if self._burst else pause
        elif self._idle_period > pause and not result.jobs:
            # The jitter spreads out the looks at queues that were all joined at one moment.
            pause = max(pause, self._idle_period * random.uniform(0.5, 1))
        if result.wait is not None and result.wait < pause * 1000:
            pause = result.wait / 1000
        return BUSY_POLL if result.more and pause < BUSY_POLL else pause


class Alarm:
    """A timer that is cheap to put off, which a busy queue does after each exchange."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._due = inf
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = inf

    def set(self, delay: float) -> None:
        self._due = self._loop.time() + delay
        if self._due < self._timer_due:
            self._start_timer()

    def bring_forward(self, delay: float) -> None:
        if self._loop.time() + delay < self._due:
            self.set(delay)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._due, self._timer_due = None, inf, inf

    def _start_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_due = self._loop.call_at(self._due, self._fire), self._due

    def _fire(self) -> None:
        if self._due - self._loop.time() > _TIMER_SLACK:
            self._start_timer()
        else:
            self.cancel()
            self._ring()
