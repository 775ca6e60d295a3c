"""Notices the threads that an async handler has awaited, as with `asyncio.to_thread`.

Cancelling such a wait leaves the thread running. asyncio has no hook for that, and doesn't tell
whether a loop has been given a default executor. So the loop's `run_in_executor` is wrapped, and
every executor stays as the program set it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any

from asyncqueue.api.context import CURRENT
from asyncqueue.worker.attempt import Attempt


def watch(loop: asyncio.AbstractEventLoop) -> None:
    """From now on, a call that an interrupted attempt leaves running is one of its leftovers."""
    if not isinstance(loop.run_in_executor, _RunInExecutor):
        with suppress(AttributeError):  # a loop that is written in C may take no attributes
            loop.run_in_executor = _RunInExecutor(loop)  # type: ignore[method-assign, assignment]


class _RunInExecutor:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._original = loop.run_in_executor

    def __call__(
        self, executor: Executor | None, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        attempt = CURRENT.get(None)
        if not isinstance(attempt, Attempt) or attempt.loop is not self._loop:
            return self._original(executor, func, *args)
        work: Future[Any]
        if executor is None:
            work = Future()
            awaited = self._original(None, _call, work, func, args)
        else:
            work = executor.submit(func, *args)
            awaited = asyncio.wrap_future(work, loop=self._loop)

        def notice(awaited: asyncio.Future[Any]) -> None:
            # A call that hasn't begun can still be cancelled, and then never runs.
            if awaited.cancelled() and attempt.interruption and not work.cancel():
                ended = asyncio.wrap_future(work, loop=self._loop)
                attempt.outlived_by(asyncio.gather(ended, return_exceptions=True))

        awaited.add_done_callback(notice)
        return awaited


def _call(work: Future[None], function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Make a call in the default executor, whose own future for it is out of reach."""
    if not work.set_running_or_notify_cancel():
        return None
    try:
        return function(*args)
    finally:
        work.set_result(None)
