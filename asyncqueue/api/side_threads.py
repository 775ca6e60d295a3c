"""The thread in which an async attempt makes its blocking calls, such as plain dependencies'."""

from __future__ import annotations

import asyncio
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

P = ParamSpec("P")
T = TypeVar("T")
_Calls = queue.SimpleQueue[Callable[[], None] | None]

_IDLE_TIME = 10.0
"""Seconds that a thread waits for another attempt. Starting one costs several short jobs' time."""

_idle: dict[_Calls, None] = {}
"""The queues of the threads that wait for an attempt, most recently used last."""
_inboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, _Inbox] = WeakKeyDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


class SideThread(Executor):
    """Runs calls in order, in one thread that it takes on first use and has to itself.

    Unlike a ThreadPoolExecutor's, the thread is a daemon: a call that hangs doesn't hold up exit.
    """

    def __init__(self) -> None:
        self._calls: _Calls | None = None
        self._unfinished: deque[None] = deque()  # a count that two threads can change safely
        self._closed = False

    @property
    def started(self) -> bool:
        return self._calls is not None

    def submit(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._put(partial(self._fulfil, future, partial(call, *args, **kwargs)))
        return future

    def run(self, call: Callable[[], T]) -> asyncio.Future[T]:
        """`submit`, for the event loop. The call is made even if the future is cancelled."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        inbox = _inboxes.get(loop) or _inboxes.setdefault(loop, _Inbox())
        self._put(partial(self._answer, future, inbox, call))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Give up the thread, once it has made the calls that it was given. This never waits."""
        calls, closed, self._closed = self._calls, self._closed, True
        if calls is None or closed:
            return
        # Django keeps connections by thread, in a state that the next attempt must not inherit.
        if self._unfinished or "django.db" in sys.modules:
            calls.put(None)
        else:
            _idle[calls] = None

    def _put(self, call: Callable[[], None]) -> None:
        if self._closed:
            raise RuntimeError("the attempt that this thread belonged to has ended")
        if self._calls is None:
            self._calls = _take_thread()
        self._unfinished.append(None)
        self._calls.put(call)

    def _outcome(self, call: Callable[[], Any]) -> tuple[Any, BaseException | None]:
        try:
            return call(), None
        except StopIteration as error:  # an asyncio future refuses one, and would never finish
            return None, RuntimeError(f"a dependency raised {error!r}")
        except BaseException as error:
            return None, error
        finally:
            self._unfinished.pop()

    def _fulfil(self, future: Future[T], call: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            _resolve(future, *self._outcome(call))

    def _answer(self, future: asyncio.Future[T], inbox: _Inbox, call: Callable[[], T]) -> None:
        inbox.post(future, *self._outcome(call))


class _Inbox:
    """Threads' answers to one event loop. Waking it is a system call, which many answers share."""

    def __init__(self) -> None:
        self._answers: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._woken = False

    def post(self, future: asyncio.Future[Any], value: Any, error: BaseException | None) -> None:
        if future.get_loop().is_closed():
            return
        self._answers.append((future, value, error))
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # the loop has just closed
                future.get_loop().call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False  # first, so that an answer which comes too late wakes the loop again
        while self._answers:
            _resolve(*self._answers.popleft())


def _resolve(future: Future[T] | asyncio.Future[T], value: T, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)


def _take_thread() -> _Calls:
    with suppress(KeyError):
        return _idle.popitem()[0]
    calls: _Calls = queue.SimpleQueue()
    threading.Thread(target=_work, args=(calls,), name="asyncqueue-side", daemon=True).start()
    return calls


def _work(calls: _Calls) -> None:
    while True:
        try:
            call = calls.get(timeout=_IDLE_TIME)
        except queue.Empty:
            with suppress(KeyError):  # an attempt has this thread, and will call again
                del _idle[calls]
                return
            continue
        if call is None:
            return
        call()
        del call  # it refers to the attempt's values
