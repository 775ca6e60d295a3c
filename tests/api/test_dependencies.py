"""`Depends`, for async and plain handlers alike."""

import asyncio
import functools
import gc
import threading
import weakref
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Annotated
from unittest.mock import MagicMock

import anyio
import fastapi
import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine

from asyncqueue import (
    App,
    ConfigurationError,
    Depends,
    InvalidArguments,
    JobFailed,
    Retry,
    Worker,
    current_job,
)
from asyncqueue.testing import Harness
from tests.support import eventually
from tests.support.jobs import WAIT, drain

ONCE = Retry(attempts=1)


@pytest.fixture
def app():
    return App("memory://")


@pytest.fixture(params=["async", "plain", "async under a plain decorator"])
def task(request, app):
    """Declares a plain function as a task of each kind."""

    def declare(function, **options):
        @functools.wraps(function)
        async def awaited(*args, **kwargs):
            return function(*args, **kwargs)

        @functools.wraps(awaited)
        def decorated(*args, **kwargs):
            return awaited(*args, **kwargs)

        handler = {"async": awaited, "plain": function}.get(request.param, decorated)
        return app.task(handler, **{"retry": ONCE, **options})

    return declare


async def run(app, job):
    await Worker(app, log_jobs=False).run(burst=True)
    return await job.result(0)


def resources(events):
    """One dependency of each kind that is closed. Each swallows the exception that it sees."""

    def generator():
        events.append("open")
        try:
            yield "value"
        except BaseException as error:
            events.append(type(error).__name__)
        else:
            events.append("close")

    async def async_generator():
        with contextmanager(generator)() as value:
            yield value

    class Manager:
        def __enter__(self):
            self.inner = contextmanager(generator)()
            return self.inner.__enter__()

        def __exit__(self, *exc_info):
            return self.inner.__exit__(*exc_info)

    class AsyncManager:
        inner = Manager()

        async def __aenter__(self):
            return self.inner.__enter__()

        async def __aexit__(self, *exc_info):
            return self.inner.__exit__(*exc_info)

    def annotated() -> AbstractContextManager[str]:
        return Manager()

    return {
        "generator": generator,
        "async generator": async_generator,
        "contextmanager": contextmanager(generator),
        "asynccontextmanager": asynccontextmanager(async_generator),
        "lambda": lambda: asynccontextmanager(async_generator)(),
        "partial": functools.partial(async_generator),
        "class": Manager,
        "async class": AsyncManager,
        "instance": Manager(),
        "async instance": AsyncManager(),
        "annotated": annotated,
    }


@pytest.mark.parametrize("kind", resources([]))
async def test_each_attempt_opens_a_dependency_which_sees_its_exception(app, task, kind):
    events = []
    source = resources(events)[kind]

    def handler(value=Depends(source)):
        if current_job().attempt == 1:
            raise KeyError
        return value

    job = await task(handler, retry=Retry(attempts=2, base=0)).enqueue()
    assert await run(app, job) == "value"
    assert events == ["open", "KeyError", "open", "close"]


async def test_dependencies_nest_are_shared_and_close_in_reverse_before_the_outcome(app, task):
    events = []

    def base():
        events.append("base")
        yield object()
        events.append("base closed")

    async def middle(shared=Depends(base)):
        yield shared
        events.append((await app.queue().job(current_job().id).info()).state)

    class Service:
        def __init__(self, shared: Annotated[object, Depends(middle)], size: int = 3):
            self.shared = shared

    def handler(
        n: int, service: Service = Depends(Service), *, shared=Depends(base)
    ) -> tuple[int, bool]:
        return n, service.shared is shared

    job = await task(handler).enqueue(1)
    assert await run(app, job) == (1, True)
    assert events == ["base", "active", "base closed"]
    assert (await job.info()).arguments == {"n": 1}


@pytest.mark.parametrize("stage", ["opening", "closing"])
async def test_an_error_in_a_dependency_fails_the_attempt_and_closes_the_others(app, task, stage):
    events = []

    async def faulty(_=Depends(resources(events)["generator"])):
        if stage == "closing":
            yield
        raise OSError(stage)

    with pytest.raises(JobFailed, match=f"OSError: {stage}"):
        await run(app, await task(lambda _=Depends(faulty): None, name="t").enqueue())
    assert events == ["open", "OSError"]


async def test_context_variables_and_cancel_scopes_work_across_threads(app, task):
    first, second = ContextVar("first"), ContextVar("second")

    def plain():
        token = first.set(current_job().id)
        yield
        first.reset(token)

    async def awaited(_=Depends(plain)):
        token = second.set(first.get())
        async with anyio.create_task_group():
            yield
        second.reset(token)

    job = await task(lambda _=Depends(awaited): second.get(), name="t").enqueue()
    assert await run(app, job) == job.id


async def test_plain_dependencies_stay_off_the_loop_and_async_ones_on_it(app, task):
    threads = []

    def plain():
        threads.append(threading.get_ident())
        yield
        threads.append(threading.get_ident())

    async def loop():
        return asyncio.get_running_loop()

    ours = asyncio.get_running_loop()
    handler = task(lambda _=Depends(plain), loop=Depends(loop): loop is ours, name="t")
    assert await run(app, await handler.enqueue())
    assert threads[0] == threads[1] != threading.get_ident()


async def test_attempts_never_share_a_side_thread_at_once_and_reuse_one_later(app):
    together, threads = threading.Barrier(3, timeout=WAIT), []

    def blocking():
        threads.append(opened := threading.current_thread())
        together.wait()
        yield
        assert threading.current_thread() is opened

    @app.task
    async def handler(_=Depends(blocking)) -> None: ...

    for _ in range(2):
        jobs = await app.enqueue_many([handler.call()] * 3)
        await drain(app, concurrency=3)
        assert [await job.result(0) for job in jobs] == [None] * 3
    assert len(set(threads)) == 3


async def test_a_shared_client_that_a_function_returns_is_not_closed(app, task):
    class Client(AbstractContextManager):
        def __exit__(self, *exc_info):
            raise AssertionError("closed")

    client = Client()

    def handler(typed: Client = Depends(lambda: client), untyped=Depends(lambda: client)):
        return typed is untyped is client

    assert await run(app, await task(handler).enqueue())


async def test_a_session_factorys_transaction_is_entered(app):
    engine = create_async_engine("sqlite+aiosqlite://")

    @app.task
    async def ask(db: AsyncSession = Depends(async_sessionmaker(engine).begin)) -> int:
        return await db.scalar(text("SELECT 7"))

    assert await run(app, await ask.enqueue()) == 7
    await engine.dispose()


async def test_a_timeout_reaches_the_dependencies_of_a_coroutine_and_of_a_thread(app):
    events = []
    kinds = resources(events)

    @app.task(timeout=0.5, retry=ONCE)
    async def waits(a=Depends(kinds["generator"]), b=Depends(kinds["async generator"])):
        await asyncio.Event().wait()

    @app.task(timeout=0.5, retry=ONCE)
    def polls(a=Depends(kinds["generator"]), b=Depends(kinds["async generator"])):
        while not current_job().interrupted:
            threading.Event().wait(0.01)

    async with Worker(app):
        for job in (await waits.enqueue(), await polls.enqueue()):
            with pytest.raises(JobFailed, match="TimeoutError"):
                await job.result(30)
        await eventually(lambda: events.count("CancelledError") == events.count("open") > 0)
    assert "close" not in events


async def test_what_a_thread_opens_after_a_cancellation_is_still_closed(app):
    events, opening, proceed = [], threading.Event(), threading.Event()

    def slow():
        opening.set()
        proceed.wait(30)
        yield from resources(events)["generator"]()

    @app.task
    async def handler(_=Depends(slow)): ...

    call = asyncio.create_task(handler())
    await eventually(opening.is_set)
    call.cancel()
    await asyncio.sleep(0)
    proceed.set()
    await asyncio.wait([call])
    assert events == ["open", "CancelledError"]


@pytest.mark.parametrize("kind", ["generator", "async generator"])
async def test_a_failed_handlers_variables_are_freed_without_a_collection(app, task, kind):
    held = weakref.WeakSet()

    def handler(_=Depends(resources([])[kind])):
        held.add(large := threading.Event())
        raise KeyError(large.is_set())

    gc.disable()
    try:
        with pytest.raises(JobFailed, match="KeyError"):
            await run(app, await task(handler).enqueue())
        await eventually(lambda: not held, timeout=5)
    finally:
        gc.enable()


async def test_fastapis_own_markers_work(app, task):
    counter = iter(range(9))

    def number():
        return next(counter)

    class Page:
        def __init__(self, size: int = fastapi.Query(20), agent: str = fastapi.Header(None)):
            self.values = [size, agent]

    def handler(
        page: Annotated[Page, fastapi.Depends()],
        a: Annotated[int, fastapi.Depends(number)],
        b: int = fastapi.Depends(number),
        fresh: int = fastapi.Depends(number, use_cache=False),
    ):
        return [*page.values, a, b, fresh]

    assert await run(app, await task(handler).enqueue()) == [20, None, 0, 0, 1]


async def test_a_dependency_that_needs_a_request_stops_the_worker_from_starting(app):
    def user(request: fastapi.Request): ...

    app.task(lambda who=Depends(user): None, name="t")
    with pytest.raises(ConfigurationError, match=r"user\(\) needs 'request'"):
        await Worker(app).start()
    with Harness(app, overrides={user: lambda: "ada"}) as harness:
        await app.enqueue("t")
        assert [job.state for job in await harness.drain()] == ["completed"]


async def test_an_override_replaces_a_nested_dependency_with_any_stand_in(app, task):
    def real() -> str:
        raise AssertionError("not replaced")

    def outer(inner: str = Depends(real)):
        return inner

    mock = MagicMock()
    handler = task(lambda value=Depends(outer): value is mock, name="t")
    with Harness(app, overrides={real: lambda: mock}) as harness:
        await handler.enqueue()
        assert [job.result for job in await harness.drain()] == [True]
    with pytest.raises(JobFailed, match="not replaced"):
        await run(app, await handler.enqueue())


async def test_every_kind_of_parameter_may_be_a_dependency(app, task):
    def handler(
        a, b=Depends(lambda: "b"), /, c=Depends(lambda: "c"), d=4, *rest, e=Depends(str), **k
    ):
        return [a, b, c, d, list(rest), e, k]

    handler = task(handler)
    assert await run(app, await handler.enqueue(1, d=5, z=6)) == [1, "b", "c", 5, [], "", {"z": 6}]
    job = await app.enqueue(handler.name, {"a": 1, "rest": [9]})
    assert await run(app, job) == [1, "b", "c", 4, [9], "", {}]
    for passing in (lambda: handler.call(1, 2), lambda: app.call(handler.name, {"a": 1, "e": 2})):
        with pytest.raises(InvalidArguments, match="is a dependency, which the worker supplies"):
            passing()


async def test_a_dependencys_annotation_need_not_exist_at_run_time(app):
    @app.task
    async def handler(data: "bytes", db: "Missing" = Depends(lambda: 1)) -> "bytes":  # noqa: F821
        return data * db

    assert await run(app, await handler.enqueue(b"\xff")) == b"\xff"


async def test_a_direct_call_makes_the_dependencies_that_it_is_not_given(app):
    events = []
    source = resources(events)["async generator"]

    @app.task
    async def awaited(value=Depends(source)):
        return value

    @app.task
    def plain(value=Depends(source)):
        return value

    assert [await awaited("mine"), plain(value="mine"), events] == ["mine", "mine", []]
    assert [await awaited(), plain(), events] == ["value", "value", ["open", "close"] * 2]


async def test_batches_schedules_and_hooks_take_dependencies(app):
    Factor, heard = Annotated[int, Depends(lambda: 2)], []

    @app.batch(size=2, retry=ONCE)
    def repeat(items: list[bytes], factor: Factor) -> list[bytes | Exception]:
        return [item * factor if item else ValueError() for item in items]

    @app.cron("@daily")
    async def tick(factor: Factor): ...

    @app.on_failure
    async def alert(job, factor: Factor):
        heard.append((job.arguments, factor))

    good, _ = await app.enqueue_many([repeat.call(b"\xff"), repeat.call(b"")])
    assert await run(app, good) == b"\xff\xff"
    assert heard == [({"item": ""}, 2)]


def test_depends_refuses_what_has_been_called_already():
    for source in (contextmanager(lambda: (yield))(), (n for n in ()), "session", None):
        with pytest.raises(ConfigurationError, match="without calling it"):
            Depends(source)
    assert repr(Depends(nullcontext)) == "Depends(nullcontext)"
