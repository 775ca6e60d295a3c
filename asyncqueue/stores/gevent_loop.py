"""An event loop for a thread in which the other "threads" are gevent's greenlets."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

import gevent
from gevent.selectors import GeventSelector

P = ParamSpec("P")
T = TypeVar("T")


class GeventLoop(asyncio.SelectorEventLoop):
    """It must be made by the greenlet that will run it."""

    def __init__(self) -> None:
        self._greenlet = gevent.getcurrent()
        super().__init__(GeventSelector())

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> asyncio.Handle:
        """To asyncio, another greenlet of this thread is the running loop, which needs no waking.
        Python 3.14 relies on that when an executor's call ends."""
        if gevent.getcurrent() is self._greenlet:
            return super().call_soon(callback, *args, context=context)
        return self.call_soon_threadsafe(callback, *args, context=context)

    def run_in_executor(  # type: ignore[override]
        self, executor: Executor | None, function: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        return super().run_in_executor(executor or _Greenlets(), function, *args)


class _Greenlets(Executor):
    """A greenlet for each call. At exit, the main thread would try to join a thread pool's
    greenlets, and from Python 3.13 it can't join those of another thread."""

    def submit(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        gevent.spawn(run)
        return future
