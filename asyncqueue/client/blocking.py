"""One background event loop for each process, on which synchronous callers' requests run.

Under gevent a `threading.Thread` is a greenlet, and a loop in one would count as running in every
greenlet of the process. So there the loop gets a real thread, and callers wait as greenlets do.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

# By process id, since a forked child inherits its parent's loop but not the thread that runs it;
# and by whether gevent has patched the process, since a loop made before that can't run greenlets.
_loops: dict[tuple[int, bool], asyncio.AbstractEventLoop] = {}


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    if _under_gevent():
        return _run_for_greenlet(coroutine)
    future = asyncio.run_coroutine_threadsafe(coroutine, background_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # for Ctrl-C


def background_loop() -> asyncio.AbstractEventLoop:
    green = _under_gevent()
    key = os.getpid(), green
    if key not in _loops:
        # No lock, which a fork could copy while held: threads race, and the losers clean up.
        if green:
            _start_under_gevent(key)
        elif _loops.setdefault(key, loop := asyncio.new_event_loop()) is loop:
            threading.Thread(target=loop.run_forever, name="asyncqueue-sync", daemon=True).start()
        else:
            loop.close()
    return _loops[key]


def _under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_anything_patched())


def _start_under_gevent(key: tuple[int, bool]) -> None:
    from gevent.monkey import get_original
    from gevent.selectors import GeventSelector

    start_thread, allocate_lock = get_original("_thread", ["start_new_thread", "allocate_lock"])
    starting = allocate_lock()

    def serve() -> None:
        try:
            # The threads that the loop starts, for SQLite or to look up a host, are greenlets of
            # this thread. They run while the loop waits in this selector, which must be made here.
            loop = asyncio.SelectorEventLoop(GeventSelector())
            chosen = _loops.setdefault(key, loop)
        finally:
            starting.release()
        if chosen is loop:
            loop.run_forever()
        loop.close()

    starting.acquire()
    start_thread(serve, ())
    starting.acquire()


def _run_for_greenlet(coroutine: Coroutine[Any, Any, T]) -> T:
    """gevent's locks are slow to wake a greenlet of another thread, so none is shared here."""
    from gevent import get_hub
    from gevent.event import Event

    loop, hub, done = background_loop(), get_hub(), Event()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(lambda _: hub.loop.run_callback_threadsafe(done.set))

    # With no active watcher, gevent would decide that the wait can never end.
    with hub.loop.async_() as watcher:
        watcher.start(lambda: None)
        loop.call_soon_threadsafe(start)
        try:
            done.wait()
        except BaseException:  # the greenlet was killed, or a gevent.Timeout expired
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            raise
    return tasks[0].result()


@atexit.register
def _close_stores() -> None:
    if loop := _loops.get((os.getpid(), _under_gevent())):
        with suppress(Exception):
            asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(2)
