"""Context managers of the other kind: plain ones for async code, and async ones for a thread."""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from contextvars import Context, copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Exit = Callable[..., object]
"""A context manager's bound `__exit__`."""

_UNSET = object()


class SideThread(Executor):
    """Runs an async attempt's blocking calls in order, in one thread that starts on first use.

    Unlike a ThreadPoolExecutor's, the thread is a daemon: a call that hangs doesn't hold up exit.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.started = False

    def submit(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if not self.started:
            self.started = True
            threading.Thread(target=self._work, name="asyncqueue-side", daemon=True).start()
        future: Future[T] = Future()
        self._calls.put(partial(_fulfil, future, partial(call, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the thread after the calls that it has been given. This never waits."""
        self._calls.put(None)

    def _work(self) -> None:
        for call in iter(self._calls.get, None):
            call()


def _fulfil(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except StopIteration as error:  # an asyncio future refuses one, and would never finish
            future.set_exception(RuntimeError(f"a dependency raised {error!r}"))
        except BaseException as error:
            future.set_exception(error)


async def enter_in_thread(
    stack: AsyncExitStack, thread: Executor, enter: Callable[[list[Exit]], T]
) -> T:
    """Call `enter` in the thread. The exits that it lists run there too, when `stack` unwinds."""
    exits: list[Exit] = []
    context = copy_context()
    entering = thread.submit(context.run, enter, exits)

    def leave(*exc_info: Any) -> None:
        for exit in exits:
            context.run(exit, *exc_info)

    async def close(*exc_info: Any) -> None:
        # After a cancellation the thread may still be opening something, which must be closed.
        if not entering.done() or exits:
            await asyncio.shield(asyncio.wrap_future(thread.submit(leave, *exc_info)))

    stack.push_async_exit(close)
    value = await asyncio.wrap_future(entering)
    _adopt(stack, context)
    return value


def enter_on_loop(
    stack: ExitStack, loop: asyncio.AbstractEventLoop, manager: AbstractAsyncContextManager[T]
) -> T:
    """Enter and leave `manager` in one task on the loop, as cancel scopes and task groups need."""
    entered: Future[tuple[T, Context]] = Future()
    ended: Future[tuple[Any, ...]] = Future()

    async def hold() -> None:
        try:
            entered.set_result((await manager.__aenter__(), copy_context()))
        except BaseException as error:
            entered.set_exception(error)
            return
        try:
            exc_info = await asyncio.shield(asyncio.wrap_future(ended))
        except asyncio.CancelledError as error:
            await manager.__aexit__(type(error), error, error.__traceback__)
            raise
        await manager.__aexit__(*exc_info)

    def close(*exc_info: Any) -> None:
        ended.set_result(exc_info)
        holding.result()

    holding = asyncio.run_coroutine_threadsafe(hold(), loop)
    value, context = entered.result()
    stack.push(close)
    _adopt(stack, context)
    return value


def _adopt(stack: ExitStack | AsyncExitStack, context: Context) -> None:
    """Until `stack` unwinds, show the context variables that were set elsewhere."""
    for variable, value in context.items():
        if variable.get(_UNSET) is not value:
            stack.callback(variable.reset, variable.set(value))
