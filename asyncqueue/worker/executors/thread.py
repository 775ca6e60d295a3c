"""Runs a plain `def` handler in a daemon thread of its own.

A thread can't be stopped, so one that overruns must hold up neither a pool nor the program's exit.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any


async def in_thread(
    function: Callable[[], Any], outlived: Callable[[asyncio.Future[Any]], None]
) -> Any:
    """Call `function` in a thread. If this is cancelled, `outlived` gets the thread's end."""
    call = _ThreadCall(function)
    try:
        await call.ended
    except asyncio.CancelledError:
        if not call.finished:
            call.ended = call.ended.get_loop().create_future()
            outlived(call.ended)
        raise
    value = call.take()
    # A plain wrapper around an async function looks synchronous, and returns its coroutine.
    return await value if inspect.iscoroutine(value) else value


class _JobThread(threading.Thread):
    """`Thread.start` waits until the new thread runs, which blocks the event loop for two context
    switches and costs more than the rest of a short job. This one doesn't wait."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(target=work, name="asyncqueue-job", daemon=True)
        self._started = _Unawaited()


class _Unawaited(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        return True


class _ThreadCall:
    """An error's traceback refers to the frames that it passed through. If one of them referred
    to the error in turn, the handler's variables would live on until a garbage collection."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._loop = asyncio.get_running_loop()
        self._value: Any = None
        self._errors: list[BaseException] = []
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.finished = False
        _JobThread(partial(copy_context().run, self._work, function)).start()

    def take(self) -> Any:
        if self._errors:
            raise self._errors.pop()
        return self._value

    def _work(self, function: Callable[[], Any]) -> None:
        try:
            self._value = function()
        except BaseException as error:
            self._errors.append(error)
        with suppress(RuntimeError):  # the loop may be closed by now
            self._loop.call_soon_threadsafe(self._finish)

    def _finish(self) -> None:
        self.finished = True
        if self.ended.done():  # cancelled, so nobody will take the error
            self._errors.clear()
        else:
            self.ended.set_result(None)
