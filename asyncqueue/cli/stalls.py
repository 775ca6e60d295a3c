"""Ends a worker's process, with every thread's stack, once its event loop has stopped turning.

faulthandler's timer runs in a thread of C's, so it fires even while native code holds the GIL.
"""

from __future__ import annotations

import asyncio
import faulthandler
import os
import threading
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

_STALL_REPORT = "Timeout ("
"""How faulthandler begins what it writes when its timer fires."""


def is_stall(report: str) -> bool:
    """Whether the stacks that a process left are those of a stall, and not of a fatal signal."""
    return report.startswith(_STALL_REPORT)


class _ExitTimer:
    """faulthandler's timer, kept running across a fork.

    A forked child would wait at its exit for the timer's thread, which it doesn't have. So the
    timer is stopped for each fork, and the parent starts it again with the time that was left.
    """

    def __init__(self, report: int) -> None:
        self._report = report
        self._due: float | None = None
        self._lock = threading.RLock()  # keeps the loop from starting the timer during a fork
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=self._after_fork,
                after_in_child=self._forget,
            )

    def set(self, seconds: float | None) -> None:
        """End the process after this long, instead of at any earlier setting. None never does."""
        with self._lock:
            self._due = None if seconds is None else time.monotonic() + seconds
            self._apply()

    def _apply(self) -> None:
        if self._due is None:
            faulthandler.cancel_dump_traceback_later()
        else:
            left = max(self._due - time.monotonic(), 0.001)
            faulthandler.dump_traceback_later(left, exit=True, file=self._report)

    def _before_fork(self) -> None:
        self._lock.acquire()
        faulthandler.cancel_dump_traceback_later()

    def _after_fork(self) -> None:
        try:
            self._apply()
        finally:
            self._lock.release()

    def _forget(self) -> None:
        self._due, self._lock = None, threading.RLock()


@asynccontextmanager
async def guarded(
    lifespan: AbstractAsyncContextManager[Any], *, max_stall: float, lease: float, report: int
) -> AsyncIterator[Any]:
    """Enter the lifespan, and watch for stalls inside it. Its own start and end have no limit.

    The stacks go to the file descriptor `report`, as do those of a segmentation fault.
    """
    loop = asyncio.get_running_loop()
    period = min(lease / 8, 1.0)
    # The margin lets the worker's watchdog, where it can run at all, first name the job.
    patience = (max_stall or lease) + 4 * period
    timer = _ExitTimer(report)
    next_turn: asyncio.TimerHandle

    def postpone() -> None:
        nonlocal next_turn
        timer.set(patience)
        next_turn = loop.call_later(period, postpone)

    async with lifespan as state:
        faulthandler.enable(report)
        postpone()
        try:
            yield state
        finally:
            next_turn.cancel()
            timer.set(None)
