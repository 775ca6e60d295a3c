"""The event loop that a workflow's own code runs on. It has a recorded clock, and no I/O.

It runs only when asked to, inside the worker's loop, and until nothing is ready. Every branch of
the code is then waiting. This is the one file that uses asyncio's hooks for custom loops, and the
one that knows some of asyncio's and anyio's functions by name.
"""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import Context, copy_context
from itertools import count
from types import FrameType
from typing import Any, NoReturn

from asyncqueue.durable.control.current import NotDurable
from asyncqueue.durable.history.identity import describe_values

_MOST_THROWS = 100
_AS_COMPLETED = ("as_completed", "_AsCompletedIterator")
_GROUP_CHILD_ENDED = "TaskGroup._on_task_done"
_AWAITS_A_THREAD = frozenset({"wrap_future", "run_sync_in_worker_thread"})
_THREAD_DEPTH = 3
"""How many calls below one of those functions its future is made, at most."""

_stubborn: list[Coroutine[Any, Any, Any]] = []
"""Code that kept catching `Unloaded`. Freeing it would run it again, outside any workflow."""


INLINE = Executor()
"""For a library that would hand plain functions to threads. This loop calls them at once."""


class Unloaded(BaseException):
    """Unwinds a workflow's code when it leaves memory. No call that the code then makes is run."""


class Handle:
    """A callback that is ready, or a timer."""

    __slots__ = ("args", "callback", "context", "due")

    def __init__(
        self, callback: Callable[..., object], args: tuple[Any, ...], context: Context | None
    ) -> None:
        self.callback: Callable[..., object] | None = callback
        self.args = args
        self.context = copy_context() if context is None else context
        self.due = 0.0

    def cancel(self) -> None:
        self.callback, self.args = None, ()

    def cancelled(self) -> bool:
        return self.callback is None

    def when(self) -> float:
        return self.due

    @property
    def is_sleep(self) -> bool:
        """Whether it ends an `asyncio.sleep`, rather than a timeout."""
        return getattr(self.callback, "__name__", "") == "_set_result_unless_cancelled"


class _Task(asyncio.Task[Any]):
    """asyncio keeps tasks in sets. A hash that isn't an address gives those sets one order."""

    def __init__(self, number: int, code: Coroutine[Any, Any, Any], **options: Any) -> None:
        self._number = number
        super().__init__(code, **options)

    def __hash__(self) -> int:
        return self._number

    if sys.version_info < (3, 13):

        def cancel(self, msg: Any = None) -> bool:
            """A `TaskGroup` whose child fails during its exit cancels its parent, and never takes
            that back. The parent would then pass for cancelled for good: its timeouts would raise
            `CancelledError`, and the workflow's own cancel would leave it out."""
            caller, cancelled = sys._getframe(1), super().cancel(msg)
            by_group = caller.f_code.co_qualname == _GROUP_CHILD_ENDED
            if cancelled and by_group and caller.f_locals["self"]._exiting:
                self.uncancel()
            return cancelled


def _refusing(what: str) -> Any:
    def refuse(loop: WorkflowLoop, *args: object, **kwargs: object) -> NoReturn:
        loop.refuse(what)

    return refuse


class WorkflowLoop(asyncio.AbstractEventLoop):
    def __init__(
        self,
        now: float,
        on_timer: Callable[[Handle, float], None],
        on_fault: Callable[[BaseException], None],
        on_context: Callable[[], None],
    ) -> None:
        """`on_context` is called in each context that the code supplies for a new task."""
        self.now = now
        self._on_timer = on_timer
        self._on_fault = on_fault
        self._on_context = on_context
        self._ready: deque[Handle] = deque()
        self._tasks: dict[asyncio.Task[Any], Context] = {}
        self._prune_at = 64
        self._numbers = count(1)
        self._unordered: dict[Handle, str] = {}
        self._running = self._closed = self._is_own_future = False
        self._outer = asyncio.get_running_loop()
        self._reports_errors = True

    # What the scheduler calls.

    def post(self, callback: Callable[..., object], *args: Any) -> None:
        self._ready.append(Handle(callback, args, Context()))

    def create_own_future(self) -> asyncio.Future[None]:
        self._is_own_future = True
        return asyncio.Future(loop=self)

    def resolve(self, futures: Sequence[asyncio.Future[None]]) -> None:
        self._running = True
        for future in futures:
            future.set_result(None)
        self._running = False

    def fire(self, timer: Handle) -> None:
        self.now = max(self.now, timer.due)
        self._ready.append(timer)

    def run(self, limit: int) -> bool:
        """Run at most `limit` callbacks, and say whether any are still ready."""
        self._inside(self._run, limit)
        return bool(self._ready)

    def unfinished(self) -> list[asyncio.Task[Any]]:
        self._tasks = {task: context for task, context in self._tasks.items() if not task.done()}
        self._prune_at = 2 * len(self._tasks) + 64
        return list(self._tasks)

    def unload(self, *, for_good: bool) -> None:
        """Unwind the code that hasn't finished. Python can't free a coroutine without running its
        `finally` blocks, so they run now, where each `await` in them raises `Unloaded` again."""
        self._closed, self._reports_errors = True, for_good
        if self.unfinished():
            self._inside(self._unwind)
        self._ready.clear()
        self._on_timer = self._on_fault = self._on_context = _ignore  # they refer back to the loop

    def refuse(self, what: str) -> NoReturn:
        raise NotDurable(what)

    # What asyncio calls.

    def time(self) -> float:
        return self.now

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> Handle:
        if not self._running:
            return self.call_soon_threadsafe(callback)
        handle = Handle(callback, args, context)
        # A task's first step has no arguments, and any task may have been made without this loop.
        task = None if args else getattr(callback, "__self__", None)
        if isinstance(task, asyncio.Task) and task not in self._tasks:
            if len(self._tasks) >= self._prune_at:
                self.unfinished()
            self._tasks[task] = handle.context
        self._ready.append(handle)
        return handle

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> Handle:
        if not self._closed:
            self._on_fault(NotDurable("waiting for a thread, or for another job's lock or event,"))
        return Handle(callback, args, context)

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> Handle:
        return self.call_at(self.now + delay, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> Handle:
        timer = Handle(callback, args, context)
        timer.due = when
        if when <= self.now:
            self._ready.append(timer)
        else:
            self._on_timer(timer, self.now)
        return timer

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(
        self, coro: Any, *, name: str | None = None, context: Context | None = None, **_: object
    ) -> asyncio.Task[Any]:
        if context is not None:
            with suppress(RuntimeError):  # it is the running context, which needs nothing
                context.run(self._on_context)
        task = _Task(next(self._numbers), coro, loop=self, name=name, context=context)
        if _called_by_as_completed() and (frame := getattr(coro, "cr_frame", None)):
            self._unordered[self._ready[-1]] = coro.__qualname__ + describe_values(frame.f_locals)
        return task

    def get_debug(self) -> bool:
        """Each new future asks this, and so does one that a thread is about to resolve."""
        if self._is_own_future:
            self._is_own_future = False
            return False
        frame: FrameType | None = sys._getframe(1)
        for _ in range(_THREAD_DEPTH):
            if frame is not None and frame.f_code.co_name in _AWAITS_A_THREAD:
                self.refuse("awaiting a thread")
            frame = frame and frame.f_back
        return False

    def get_task_factory(self) -> None:
        return None

    def is_running(self) -> bool:
        return not self._closed

    def is_closed(self) -> bool:
        return self._closed

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Pass on the error of a task that nothing awaited, unless the code may yet await it when
        it resumes. A task that was dropped unfinished is no news: every suspended one is."""
        if self._reports_errors and "exception" in context:
            self._outer.call_exception_handler(context)

    def run_in_executor(  # type: ignore[override]
        self, executor: object, function: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        if executor is not INLINE:
            self.refuse("awaiting a thread")
        future = self.create_future()
        future.set_result(function(*args))
        return future

    subprocess_exec = subprocess_shell = _refusing("a subprocess")
    connect_read_pipe = connect_write_pipe = _refusing("a pipe")
    add_signal_handler = _refusing("a signal handler")
    run_forever = run_until_complete = stop = _refusing("running or stopping the event loop")
    getaddrinfo = getnameinfo = add_reader = add_writer = start_tls = _refusing("a socket")
    create_connection = create_unix_connection = create_datagram_endpoint = _refusing("a socket")
    create_server = create_unix_server = connect_accepted_socket = _refusing("a socket")
    sock_accept = sock_connect = sock_recv = sock_recv_into = _refusing("a socket")
    sock_recvfrom = sock_recvfrom_into = sock_sendall = sock_sendto = _refusing("a socket")
    sock_sendfile = sendfile = remove_reader = remove_writer = _refusing("a socket")

    def _inside(self, work: Callable[..., None], *args: Any) -> None:
        """Call `work` with this as the running loop, and outside the worker's task."""
        outer = self._outer
        task = asyncio.current_task(outer)
        assert task is not None
        hooks = sys.get_asyncgen_hooks()
        asyncio._leave_task(outer, task)
        asyncio._set_running_loop(self)
        sys.set_asyncgen_hooks(None, self._finalize_generator)
        self._running = True
        try:
            work(*args)
        finally:
            self._running = False
            sys.set_asyncgen_hooks(*hooks)
            asyncio._set_running_loop(outer)
            asyncio._enter_task(outer, task)

    def _run(self, limit: int) -> None:
        ready = self._ready
        while ready and limit:
            limit -= 1
            handle = ready.popleft()
            if handle.callback is not None:
                try:
                    handle.context.run(handle.callback, *handle.args)
                except BaseException as error:  # a task passes on SystemExit
                    self._on_fault(error)
            if self._unordered:
                self._order_tasks()

    def _order_tasks(self) -> None:
        """`as_completed` starts its coroutines in the order of their addresses. Start them in the
        order of their arguments instead."""
        keys, self._unordered = self._unordered, {}
        starts = sorted(keys, key=keys.__getitem__)
        for handle in starts:  # the order in which they are cancelled, or unwound
            task = handle.callback.__self__  # type: ignore[union-attr]
            self._tasks[task] = self._tasks.pop(task)
        ordered = iter(starts)
        handles = [next(ordered) if handle in keys else handle for handle in self._ready]
        self._ready.clear()
        self._ready.extend(handles)

    def _finalize_generator(self, generator: AsyncGenerator[Any]) -> None:
        if self._running and not self._closed:
            self.create_task(generator.aclose())

    def _unwind(self) -> None:
        for _ in range(_MOST_THROWS):  # unwinding may make new tasks
            self.unfinished()
            tasks, self._tasks = self._tasks, {}
            if not (tasks := {t: each for t, each in tasks.items() if _is_suspended(t)}):
                break
            for task, context in reversed(tasks.items()):
                asyncio._enter_task(self, task)
                try:
                    context.run(_throw_until_finished, task.get_coro())
                finally:
                    asyncio._leave_task(self, task)


def _ignore(*args: object) -> None:
    pass


def _is_suspended(task: asyncio.Task[Any]) -> bool:
    code = task.get_coro()
    return getattr(code, "cr_frame", None) is not None and code not in _stubborn


def _throw_until_finished(code: Any) -> None:
    with suppress(BaseException):
        for _ in range(_MOST_THROWS):
            code.throw(Unloaded())
        _stubborn.append(code)


def _called_by_as_completed() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "asyncio.tasks":
        if frame.f_code.co_qualname.startswith(_AS_COMPLETED):
            return True
        frame = frame.f_back
    return False
