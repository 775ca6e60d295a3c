"""How an attempt waits in its slot: for a running step, or for news that may spare it a replay."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import Context
from time import monotonic

from asyncqueue.durable.runtime.runner import Runner

_SHORT_WAIT = 0.1
"""Seconds. A wait that ends sooner isn't worth a suspension."""
_SLOW_STEP = 0.25
_REPLAY_COST = 100e-6
"""About how many seconds a replay takes for each call. A workflow lingers for that long before it
suspends, or one that waits very often would spend its time replaying."""
_SHORTEST_LINGER = 0.002
_LINGER_BUDGET = 2.0
"""The most seconds that one attempt lingers, in all."""


class Resting:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._journal = journal = runner.journal
        self._virtual = journal.host.app.workflows.clock
        self._loop = asyncio.get_running_loop()
        self._watcher: asyncio.Task[None] | None = None
        self._slow_timer: asyncio.TimerHandle | None = None
        self._rests = 0
        self._budget = min(_LINGER_BUDGET, (journal.host.timeout or math.inf) / 10)
        self._idle: tuple[int, float] = -1, 0.0
        """The history's length when the workflow last fell idle, and when it stops lingering."""
        self._awaited: tuple[int | None, float] = None, 0.0
        """A deadline on a virtual clock, and since when it has been waited for."""

    def while_running(self, deadline: int | None) -> Awaitable[None]:
        """Until a call's work has news, the store has, or the deadline comes."""
        self._rests += 1
        if self._runner.waits.on_store:
            self._watch()
        elif self._slow_timer is None:
            self._watch_if_slow(-1)
        if deadline is None:
            return self._runner.sleep()
        backend = self._journal.host.app.client.backend
        cancels = [backend.call_later(self._seconds_to(deadline), self._runner.wake)]
        if self._virtual:
            cancels.append(self._move_virtual_clock(deadline))
        return self._rest(cancels)

    async def linger(self, deadline: int | None) -> bool:
        """Wait a little with no step running. False once it is time to suspend."""
        runner, journal, now = self._runner, self._journal, monotonic()
        if self._virtual or runner.hold:
            return False
        left = math.inf if deadline is None else self._seconds_to(deadline)
        if self._idle[0] != journal.total:
            linger = len(journal.history.records) * _REPLAY_COST
            if left < max(linger, _SHORT_WAIT):
                linger = left + _SHORT_WAIT
            elif linger < _SHORTEST_LINGER or not runner.waits.on_store:
                linger = 0
            self._idle = journal.total, now + min(linger, self._budget)
        if now >= self._idle[1]:
            return False
        if runner.waits.on_store:
            self._watch()
        timer = self._loop.call_later(min(left, self._idle[1] - now), runner.wake)
        await self._rest([timer.cancel])
        self._budget -= monotonic() - now
        return True

    def close(self) -> None:
        if self._slow_timer is not None:
            self._slow_timer.cancel()
        if self._watcher is not None:
            self._watcher.cancel()

    def _watch_if_slow(self, rests_before: int) -> None:
        """Quick steps hear of a cancel with their writes. A slow one needs a subscription."""
        if rests_before == self._rests:
            self._watch()
        else:
            self._slow_timer = self._loop.call_later(_SLOW_STEP, self._watch_if_slow, self._rests)

    def _seconds_to(self, deadline: int) -> float:
        return max(deadline - self._journal.now(), 1) / 1000

    def _move_virtual_clock(self, deadline: int) -> Callable[[], None]:
        """A harness's clock stands still while a step runs, and a timeout must still end a step
        that hangs. So the clock moves to a deadline once that much real time has passed."""
        clock = self._virtual
        assert clock is not None
        if self._awaited[0] != deadline:
            self._awaited = deadline, monotonic()
        left = self._seconds_to(deadline) - (monotonic() - self._awaited[1])
        return self._loop.call_later(
            left, lambda: clock.advance(max(0, deadline - clock.now))
        ).cancel

    async def _rest(self, cancels: list[Callable[[], None]]) -> None:
        try:
            await self._runner.sleep()
        finally:
            for cancel in cancels:
                cancel()

    def _watch(self) -> None:
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._relay(), context=Context())

    async def _relay(self) -> None:
        """Have the journal polled whenever the store says that it may have changed."""
        runner, host, clock = self._runner, self._journal.host, self._virtual
        with self._journal.session.watchers.watch(host.queue, host.claimed.id) as changed:
            runner.waits.watched = True
            changed.set()
            if clock:
                clock.watching += 1
            try:
                while await changed.wait():
                    changed.clear()
                    runner.waits.notified = True
                    runner.wake()
            finally:
                if clock:
                    clock.watching -= 1
