"""One background event loop for each process, on which synchronous callers' requests run."""

from __future__ import annotations

import asyncio
import atexit
import os
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.loop_thread import LoopThread, under_gevent

T = TypeVar("T")

# By process id, since a forked child inherits its parent's loop but not the thread that runs it;
# and by whether gevent has patched the process, since a loop made before that can't run greenlets.
_loops: dict[tuple[int, bool], asyncio.AbstractEventLoop] = {}


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run one of this library's coroutines, such as `job.info()`, from synchronous code."""
    try:
        refuse_workflow_loop("a blocking call")
    except ConfigurationError:
        coroutine.close()
        raise
    if under_gevent():
        return _run_for_greenlet(coroutine)
    future = asyncio.run_coroutine_threadsafe(coroutine, background_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # for Ctrl-C


def refuse_workflow_loop(what: str) -> None:
    """A workflow's own code runs on a loop whose `refuse` raises, as it can't replay any I/O."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return
    if refuse := getattr(loop, "refuse", None):
        refuse(what)


def background_loop() -> asyncio.AbstractEventLoop:
    key = os.getpid(), under_gevent()
    if key not in _loops:
        # No lock, which a fork could copy while held: threads race, and the losers clean up.
        thread = LoopThread("asyncqueue-sync", asyncio.new_event_loop)
        loop = thread.loop
        thread.start(loop.run_forever if _loops.setdefault(key, loop) is loop else loop.close)
    return _loops[key]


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
    if loop := _loops.get((os.getpid(), under_gevent())):
        with suppress(Exception):
            asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(2)
