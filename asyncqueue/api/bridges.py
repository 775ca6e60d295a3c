"""Context managers of the other kind: plain ones for async code, and async ones for a thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar

from asyncqueue.api.side_threads import SideThread

T = TypeVar("T")
Exit = Callable[..., object]
"""A context manager's bound `__exit__`."""

_UNSET = object()


async def enter_in_thread(
    stack: AsyncExitStack, thread: Executor, enter: Callable[[list[Exit]], T]
) -> T:
    """Call `enter` in the thread. The exits that it lists run there too, when `stack` unwinds."""
    exits: list[Exit] = []
    context = copy_context()
    entering = _run_in(thread, partial(context.run, enter, exits))

    def leave(*exc_info: Any) -> None:
        for exit in exits:
            context.run(exit, *exc_info)

    async def close(*exc_info: Any) -> None:
        # After a cancellation the thread may still be opening something, which must be closed.
        if exits or entering.cancelled():
            try:
                await _run_in(thread, partial(leave, *exc_info))
            except asyncio.CancelledError:
                await _run_in(thread, lambda: None)  # which is made once `leave` has ended
                raise

    stack.push_async_exit(close)
    value = await entering
    _adopt(stack, context)
    return value


def _run_in(thread: Executor, call: Callable[[], T]) -> asyncio.Future[T]:
    """The call is made even if the future is cancelled."""
    if isinstance(thread, SideThread):
        return thread.run(call)
    return asyncio.shield(asyncio.wrap_future(thread.submit(call)))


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
