"""An attempt ends when its code does: what waits for a job also waits for its cancelled code."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from asyncqueue import Depends, Limit, Retry, Worker, current_job
from asyncqueue.worker import attempt
from asyncqueue.workflows import step
from tests.support import eventually
from tests.support.jobs import HOUR, ONCE, WAIT, reaches, recorder

one_store = pytest.mark.stores("memory")


class Lingering:
    """A task whose first call runs on after it is interrupted, until the test lets it end."""

    def __init__(self, app, kind, **options):
        self.events, self._may_end = [], threading.Event()

        def thread(number: int) -> None:
            if self._begin(number):
                while not self._may_end.wait(0.005):
                    if current_job().interrupted and "interrupted" not in self.events:
                        self.events.append("interrupted")
                self.events.append("ended")

        async def unwinding(number: int) -> None:
            if self._begin(number):
                try:
                    await asyncio.sleep(HOUR)
                finally:
                    self.events.append("interrupted")
                    await eventually(self._may_end.is_set)
                    self.events.append("ended")

        def batch(numbers: list[int]) -> None:
            thread(numbers[0])

        async def to_thread(number: int) -> None:
            await asyncio.to_thread(thread, number)

        async def own_pool(number: int) -> None:
            pool, loop = ThreadPoolExecutor(), asyncio.get_running_loop()
            running = loop.run_in_executor(pool, copy_context().run, thread, number)
            pool.shutdown(wait=False)
            await running

        def slow_to_close():
            yield (numbers := [])
            thread(*numbers)

        async def with_dependency(number: int, numbers=Depends(slow_to_close)) -> None:
            numbers.append(number)

        as_step = step(thread, name=f"thread {id(self)}")

        async def workflow(number: int) -> None:
            await as_step(number)

        self.task = {
            "thread": lambda: app.task(thread, **options),
            "finally": lambda: app.task(unwinding, **options),
            "to_thread": lambda: app.task(to_thread, **options),
            "executor": lambda: app.task(own_pool, **options),
            "dependency": lambda: app.task(with_dependency, **options),
            "batch": lambda: app.batch(size=1, **options)(batch),
            "step": lambda: app.workflow(workflow, **options),
        }[kind]()
        self._probe = recorder(app, queue="other")[0]

    def _begin(self, number):
        self.events.append(number)
        return len(self.events) == 1

    async def holds_back_the_next(self):
        """Returns once the first call has ended, and a second has begun only then."""
        await eventually(lambda: "interrupted" in self.events)
        for number in range(3):  # its slot is free, and the worker has had time to claim
            await (await self._probe.enqueue(number)).result(WAIT)
        self.end()
        await eventually(lambda: len(self.events), 4)
        assert self.events[1:3] == ["interrupted", "ended"]

    def end(self):
        self._may_end.set()


@pytest.fixture
def lingering(app, monkeypatch):
    monkeypatch.setattr(attempt, "_CLEANUP_TIME", 0.01)
    made = []
    yield lambda *args, **options: made.append(Lingering(app, *args, **options)) or made[-1]
    for each in made:
        each.end()


async def cancel_before_a_successor(app, code, action="cancel", **options):
    first = await code.task.options(**options).enqueue(1)
    async with Worker(app, concurrency=2):
        await eventually(lambda: code.events, [1])
        await code.task.options(**options).enqueue(2)
        assert await getattr(first, action)()
        await code.holds_back_the_next()


async def test_a_keys_next_job_waits_for_a_cancelled_thread(app, lingering):
    await cancel_before_a_successor(app, lingering("thread"), key="doc")


@one_store
@pytest.mark.parametrize("kind", ["thread", "finally", "step", "to_thread", "dependency"])
@pytest.mark.parametrize("tie", ["key", "sequence"])
async def test_a_key_or_a_sequence_waits_for_the_code_of_a_deleted_job(app, lingering, kind, tie):
    await cancel_before_a_successor(app, lingering(kind), "delete", **{tie: "doc"})


@one_store
@pytest.mark.parametrize("kind", ["thread", "finally", "batch"])
async def test_cancelled_code_keeps_its_place_under_a_limit(app, lingering, kind):
    app.queue(limit=Limit(concurrency=1))
    await cancel_before_a_successor(app, lingering(kind))


async def test_a_job_fails_at_its_timeout_but_keeps_its_key_until_its_thread_ends(app, lingering):
    code = lingering("thread", timeout=0.2, retry=ONCE)
    first = await code.task.options(key="doc").enqueue(1)
    async with Worker(app):
        await reaches(first, "failed")
        await code.task.options(key="doc").enqueue(2)
        await code.holds_back_the_next()
    assert (await reaches(first, "failed", attempts=1)).error.type == "TimeoutError"


@one_store
@pytest.mark.parametrize("kind", ["finally", "batch", "step", "to_thread", "executor"])
async def test_a_retry_waits_for_the_code_that_timed_out(app, lingering, kind):
    code = lingering(kind, timeout=0.2, retry=Retry(base=0))
    await code.task.enqueue(1)
    async with Worker(app):
        await code.holds_back_the_next()


@one_store
async def test_a_thread_that_a_handler_itself_gives_up_on_holds_nothing_back(app):
    began, may_end = threading.Event(), threading.Event()

    @app.task
    async def impatient() -> None:
        call = asyncio.create_task(asyncio.to_thread(lambda: began.set() or may_end.wait(2 * WAIT)))
        await eventually(began.is_set)
        call.cancel()
        await asyncio.wait([call])

    try:
        async with Worker(app):
            await (await impatient.enqueue()).result(WAIT)
    finally:
        may_end.set()


@one_store
async def test_a_job_that_is_cancelled_and_retried_does_not_run_beside_itself(app, lingering):
    code = lingering("thread")
    job = await code.task.enqueue(1)
    async with Worker(app):
        await eventually(lambda: code.events, [1])
        await job.cancel()
        assert (await job.info()).state == "cancelled"
        await job.retry()
        await code.holds_back_the_next()


@pytest.mark.stores("memory", "redis")
async def test_a_revoked_lock_outlasts_its_lease_but_not_max_stall(app, lingering):
    code, clock = lingering("thread"), asyncio.get_running_loop().time
    first = await code.task.options(key="doc").enqueue(1)
    async with Worker(app, lease=0.4, max_stall=1):
        await eventually(lambda: code.events, [1])
        second = await code.task.options(key="doc").enqueue(2)
        cancelled_at = clock()
        await first.cancel()
        await second.result(WAIT)
        assert clock() - cancelled_at >= 1
    assert code.events == [1, "interrupted", 2]


@one_store
async def test_a_thread_keeps_its_place_in_a_limiter_for_max_stall_at_most(app):
    limiter, may_end = app.limiter("provider", Limit(concurrency=1)), threading.Event()

    @app.task(timeout=0.3, retry=Retry(base=0))
    def hang() -> None:
        with limiter.acquire_sync():
            if current_job().attempt == 1:
                may_end.wait(2 * WAIT)

    try:
        async with Worker(app, max_stall=0.1):
            await (await hang.enqueue()).result(WAIT)
    finally:
        may_end.set()
    async with limiter.acquire(timeout=WAIT):
        assert [each.holders for each in await app.limiters()] == [1]
