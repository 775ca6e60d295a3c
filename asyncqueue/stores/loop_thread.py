"""An event loop with a thread of its own, even under gevent.

There a `threading.Thread` is a greenlet, and a loop in one would count as running in every greenlet
of the process: Django's ORM would refuse to work, and no second loop could start.
"""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Callable


def under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_anything_patched())


class LoopThread:
    """Makes `loop`. Then `start` calls the function that runs it, in a daemon thread."""

    def __init__(self, name: str, new_loop: Callable[[], asyncio.AbstractEventLoop]) -> None:
        self._name = name
        self._ended = False
        self._thread: threading.Thread | None = None
        self._hand_over: Callable[[Callable[[], None]], None] | None = None
        self.loop = self._new_gevent_loop() if under_gevent() else new_loop()

    def start(self, main: Callable[[], object]) -> None:
        def run() -> None:
            try:
                main()
            finally:
                self._ended = True

        if self._hand_over is None:
            self._thread = threading.Thread(target=run, name=self._name, daemon=True)
            self._thread.start()
        else:
            self._hand_over(run)

    def join(self, timeout: float) -> None:
        """Wait for the thread to end. Under gevent there is no handle to wait on."""
        if self._thread is not None:
            self._thread.join(timeout)

    def is_alive(self) -> bool:
        return not self._ended

    def _new_gevent_loop(self) -> asyncio.AbstractEventLoop:
        """The threads that the loop starts, for SQLite or to look up a host, are greenlets of its
        thread. They run while it waits in gevent's selector, which that thread must make."""
        from gevent.monkey import get_original

        from asyncqueue.stores.gevent_loop import GeventLoop

        made, orders = (get_original("queue", "SimpleQueue")() for _ in range(2))

        def serve() -> None:
            try:
                made.put(GeventLoop())
            except Exception as error:
                made.put(error)
            else:
                orders.get()()

        get_original("_thread", "start_new_thread")(serve, ())
        loop: asyncio.AbstractEventLoop | Exception = made.get()
        if isinstance(loop, Exception):
            raise loop
        self._hand_over = orders.put
        return loop
