"""A fleet's job. `sleep` is how long it takes, and `gate` a file that starts the run."""

import asyncio
import os

from scripts.benchmarks.contenders.probe import ORDERS, handle, report

_started = not ORDERS.gate
_has_reported = False


async def work(due, *, fails=False):
    global _started, _has_reported
    while not _started:
        # Workers come up one by one, and the first would otherwise have the backlog to itself.
        if not _has_reported:
            _has_reported = True
            report(ready=True)
        await asyncio.sleep(0.1)
        _started = os.path.exists(ORDERS.gate)
    if ORDERS.sleep:
        await asyncio.sleep(ORDERS.sleep)
    if fails:
        raise RuntimeError("the first attempt fails")
    return handle(due)
