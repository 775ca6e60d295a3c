"""An attempt ends when its code does: this waits for the code that outlives a cancellation."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from asyncqueue.api.context import flush_writers
from asyncqueue.logs import log
from asyncqueue.worker.attempt import Attempt


async def wait_for(attempt: Attempt) -> None:
    """Wait for the attempt's threads and unwinding handlers, for `max_stall` at most."""
    with suppress(TimeoutError):
        async with asyncio.timeout(attempt.max_stall):
            # A handler that is still unwinding may leave more behind.
            while running := attempt.running_leftovers:
                await asyncio.wait(running)
            with suppress(Exception):  # the attempt already has its outcome
                await flush_writers(attempt)
    if attempt.running_leftovers:
        log.warning(
            "handler still running past max_stall; it no longer holds back other jobs",
            advice="poll current_job().interrupted, or give the task isolate=True",
            **attempt.jobs[0].log_fields(),
        )
        for cleanup in attempt.cleanups.copy().values():
            cleanup()
