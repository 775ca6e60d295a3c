"""One background event loop for each process, on which synchronous callers' requests run."""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

# By process id: a forked child inherits its parent's loop, but not the thread that runs it.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(coroutine, background_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # for Ctrl-C


def background_loop() -> asyncio.AbstractEventLoop:
    pid = os.getpid()
    if pid not in _loops:
        # No lock, which a fork could copy while held: threads race, and the losers clean up.
        loop = asyncio.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="asyncqueue-sync", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


@atexit.register
def _close_stores() -> None:
    if loop := _loops.get(os.getpid()):
        with suppress(Exception):
            asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(2)
