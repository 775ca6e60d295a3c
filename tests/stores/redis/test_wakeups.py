"""A new job wakes one idle worker of many, and that one may be unable to take it."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from asyncqueue import Worker
from tests.support import eventually
from tests.support.faults import PROMPT, TARGET, calls, echo, idle_workers, key
from tests.support.jobs import WAIT, Gate, reaches

pytestmark = pytest.mark.slow


def wake_first(redis, prefix, workers):
    """Put these workers at the head of the line to be woken."""
    for rank, worker in enumerate(reversed(workers)):
        redis.command("ZADD", key(prefix, "idle"), 1e15 + rank, worker)


async def wait_of(job):
    info = await reaches(job, "completed", attempts=1)
    return (info.started_at - info.enqueued_at).total_seconds()


@pytest.fixture
async def app(redis, connect):
    app = connect(redis.url)
    echo(app)
    return app


async def crowd(stack, app, redis, prefix, number, *, total):
    """Start workers, whose first poll is then a whole interval away."""
    for _ in range(number):
        await stack.enter_async_context(Worker(app, queues=["default"]))
    await idle_workers(redis, prefix, total)
    await asyncio.sleep(0.5)


async def test_one_job_does_not_wake_the_whole_crowd(app, redis, prefix):
    async with AsyncExitStack() as stack:
        await crowd(stack, app, redis, prefix, 20, total=20)
        before = calls(redis, "publish")

        await wait_of(await app.enqueue("echo"))

        assert calls(redis, "publish") - before <= 6


@pytest.mark.parametrize(
    ("fault", "number", "limit"), [("freeze", 1, PROMPT), ("kill", 2, PROMPT), ("freeze", 2, 10)]
)
async def test_a_job_passes_workers_that_are_frozen_or_dead(
    app, redis, prefix, spawn_worker, fault, number, limit
):
    victims = [spawn_worker(TARGET, url=redis.url) for _ in range(number)]
    ids = await idle_workers(redis, prefix, number)
    async with AsyncExitStack() as stack:
        await crowd(stack, app, redis, prefix, 5, total=number + 5)
        for victim in victims:
            getattr(victim, fault)()
        wake_first(redis, prefix, ids)

        assert await wait_of(await app.enqueue("echo")) < limit


async def test_a_job_passes_any_number_of_workers_that_died_long_ago(app, redis, prefix):
    async with AsyncExitStack() as stack:
        await crowd(stack, app, redis, prefix, 1, total=1)
        wake_first(redis, prefix, [f"dead{number}" for number in range(20)])

        assert await wait_of(await app.enqueue("echo")) < PROMPT


async def test_a_job_passes_workers_that_other_queues_have_filled(app, redis, prefix):
    gate = Gate(app, queue="other")
    async with AsyncExitStack() as stack:
        stack.callback(gate.open)
        full = [Worker(app, concurrency=1, grace=0) for _ in range(4)]
        for worker in full:
            await stack.enter_async_context(worker)
        await crowd(stack, app, redis, prefix, 1, total=5)
        await app.enqueue_many(gate.task.call(value) for value in range(4))
        await gate.holds(4)
        wake_first(redis, prefix, [worker.id for worker in full])

        assert await wait_of(await app.enqueue("echo")) < PROMPT


async def test_a_job_handed_back_wakes_another_worker(app, redis, prefix):
    gate = Gate(app)
    leaver = Worker(app, grace=0)
    await leaver.start()
    job = await gate.task.enqueue()
    await gate.holds(1)
    async with AsyncExitStack() as stack:
        await crowd(stack, app, redis, prefix, 3, total=4)

        await leaver.stop()

        await eventually(lambda: len(gate.started), 2, timeout=PROMPT)
        gate.open()
        await job.result(timeout=WAIT)
