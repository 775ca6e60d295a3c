"""A task's function as an attempt calls it: with its dependencies, and with Django's connections.

Django is imported here only once the program has imported it.
"""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from asyncqueue.api.context import CURRENT, JobContext, Middleware
from asyncqueue.api.dependencies import Function, Injector, Overrides, injector_for
from asyncqueue.api.side_threads import SideThread
from asyncqueue.values import signatures


def prepare(function: Function, overrides: Overrides) -> Function:
    """What to call in place of `function`: async if that is, and plain if not.

    A function that has no dependencies, in a process without Django, is returned as it is. A plain
    function's async dependencies run on the event loop that is running now, if there is one.
    """
    injector = injector_for(function, overrides)
    django = _django_is_set_up()
    if injector is None and not django:
        return function
    return _wrap(function, injector, django=django)


def _wrap(function: Function, injector: Injector | None, *, django: bool) -> Function:
    loop = None
    with suppress(RuntimeError):
        loop = asyncio.get_running_loop()

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if injector is not None and not django:
            return await injector.call_async(None, args, kwargs)

        def call(thread: Executor | None) -> Any:
            if injector is None:
                return function(*args, **kwargs)
            return injector.call_async(thread, args, kwargs)

        return await _as_async_request(call)

    def call_plain(*args: Any, **kwargs: Any) -> Any:
        if injector is None:
            call = partial(function, *args, **kwargs)
        elif injector.wraps_async:  # a plain decorator around an async function
            return call_async(*args, **kwargs)
        else:
            call = partial(injector.call, loop, args, kwargs)
        if not django:
            return call()
        result = _as_request(loop, call)
        return _as_async_request(lambda _: result) if inspect.iscoroutine(result) else result

    is_async = injector.is_async if injector else signatures.is_async(function)
    return call_async if is_async else call_plain


def prepare_middleware(middleware: Middleware) -> Middleware:
    """Middleware may use Django's async ORM too, so it gets connections of its own."""
    if not _django_is_set_up():
        return middleware

    async def run(job: JobContext, call_next: Callable[[], Awaitable[Any]]) -> Any:
        async def close_first(thread: Executor) -> Any:
            # Otherwise the middleware of a few jobs could hold a pool that their handlers wait for.
            if isinstance(thread, SideThread) and thread.started:
                await thread.run(_close_idle_connections)
            return await call_next()

        return await _as_async_request(lambda thread: middleware(job, partial(close_first, thread)))

    return run


def in_django_transaction() -> bool:
    """Whether this thread is inside Django's `atomic()`, as a TestCase's is. A worker that it runs
    through `async_to_sync` lets handlers see its rows."""
    return _django_is_set_up() and _in_transaction()


def under_django_tests() -> bool:
    """Django has no flag for a test run, but its `setup_test_environment` leaves these traces."""
    return (
        "django.test.utils" in sys.modules
        and hasattr(sys.modules.get("django.core.mail"), "outbox")
        and "testserver" in sys.modules["django.conf"].settings.ALLOWED_HOSTS
    )


def _django_is_set_up() -> bool:
    if "django.db" not in sys.modules:
        return False
    from django.conf import settings

    return bool(settings.configured)


def _as_request(loop: asyncio.AbstractEventLoop | None, call: Callable[[], Any]) -> Any:
    """Call in this thread, and close the connections that the call opened."""
    if (waiting := _waiting_thread(loop)) and waiting.submit(_in_transaction).result():
        return waiting.submit(copy_context().run, call).result()
    if _in_transaction():  # the connections are the caller's
        return call()
    # A handler's async dependencies may use the async ORM.
    with SideThread() as thread, _async_orm_in(thread):
        try:
            return call()
        finally:
            _close_connections()
            if thread.started:
                thread.submit(_close_connections).result()


async def _as_async_request(call: Callable[[Executor], Awaitable[Any]]) -> Any:
    """As under ASGI, the async ORM gets a thread, and so connections, for this attempt alone."""
    waiting = _waiting_thread(asyncio.get_running_loop())
    if waiting is not None and await asyncio.wrap_future(waiting.submit(_in_transaction)):
        with _async_orm_in(waiting):
            return await call(waiting)
    with SideThread() as thread, _async_orm_in(thread):
        try:
            return await call(thread)
        finally:
            if thread.started:
                closing = thread.run(_close_connections)
                if not isinstance(sys.exception(), asyncio.CancelledError):
                    await closing
                # After a cancellation the thread may be stuck in a query. It closes when it can,
                # and until then the job keeps its key and its places, and isn't retried.
                elif outlived_by := getattr(CURRENT.get(None), "outlived_by", None):
                    outlived_by(closing)


def _waiting_thread(loop: asyncio.AbstractEventLoop | None) -> Executor | None:
    """The thread that runs this loop through `async_to_sync`, as Django runs an async test.

    If that thread is in a transaction, as a TestCase is, only its connection can see its rows. So
    handlers then run their queries there, and nothing is closed.
    """
    from asgiref.sync import AsyncToSync

    return None if loop is None else AsyncToSync.loop_thread_executors.get(loop)


@contextmanager
def _async_orm_in(thread: Executor) -> Iterator[None]:
    # Not `async with ThreadSensitiveContext()`: before asgiref took an executor there, it gave way
    # to any outer context, and blocked the event loop until its thread had finished.
    from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext

    context, outer = ThreadSensitiveContext(), getattr(AsyncToSync.executors, "current", None)
    token = SyncToAsync.thread_sensitive_context.set(context)
    SyncToAsync.context_to_thread_executor[context] = thread
    AsyncToSync.executors.current = None
    try:
        yield
    finally:
        AsyncToSync.executors.current = outer
        del SyncToAsync.context_to_thread_executor[context]
        SyncToAsync.thread_sensitive_context.reset(token)


def _in_transaction() -> bool:
    from django.db import connections

    return any(each.in_atomic_block for each in connections.all(initialized_only=True))


def _close_idle_connections() -> None:
    if not _in_transaction():
        _close_connections()


def _close_connections() -> None:
    """All of them, whatever CONN_MAX_AGE says: they belong to a thread that is about to end."""
    from django.db import Error, connections

    for connection in connections.all(initialized_only=True):
        with suppress(Error):
            connection.close()
