"""Ends a worker's process, with every thread's stack, once its event loop has stopped turning.

faulthandler's timer runs in a thread of C's, so it fires even while native code holds the GIL.
"""

from __future__ import annotations

import asyncio
import faulthandler
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

_STALL_REPORT = "Timeout ("
"""How faulthandler begins what it writes when its timer fires."""


def is_stall(report: str) -> bool:
    """Whether the stacks that a process left are those of a stall, and not of a fatal signal."""
    return report.startswith(_STALL_REPORT)


@asynccontextmanager
async def guarded(
    lifespan: AbstractAsyncContextManager[Any], *, max_stall: float, lease: float, report: int
) -> AsyncIterator[Any]:
    """The lifespan, with the guard on inside it: its own start and end may take what they need.

    The stacks go to the file descriptor `report`, as do those of a segmentation fault.
    """
    loop = asyncio.get_running_loop()
    period = min(lease / 8, 1.0)
    # The margin lets the worker's watchdog, where it can run at all, first name the job.
    patience = (max_stall or lease) + 4 * period
    timer: asyncio.TimerHandle

    def postpone() -> None:
        nonlocal timer
        faulthandler.dump_traceback_later(patience, exit=True, file=report)
        timer = loop.call_later(period, postpone)

    async with lifespan as state:
        faulthandler.enable(report)
        if hasattr(os, "register_at_fork"):
            # A forked process would wait at its exit for the timer's thread, which it lacks.
            os.register_at_fork(before=faulthandler.cancel_dump_traceback_later)
        postpone()
        try:
            yield state
        finally:
            timer.cancel()
            faulthandler.cancel_dump_traceback_later()
