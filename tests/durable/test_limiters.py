"""Limiters in a workflow's own code."""

import asyncio
from datetime import timedelta

import pytest

from asyncqueue import Limit
from asyncqueue.durable.runtime import limiters
from asyncqueue.testing import Harness
from asyncqueue.workflows import Signal, sleep, step
from tests.durable.helpers import noting, one_store, suspended, working
from tests.support import eventually
from tests.support.jobs import WAIT

go = Signal[None]("go")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(limiters, "_LEAST_PATIENCE", 50)


async def test_a_workflow_that_waits_for_a_limiter_is_suspended(app):
    limiter, ran = app.limiter("api", Limit(concurrency=1)), []
    call = noting("call", ran)

    @app.workflow
    async def flow() -> None:
        async with limiter.acquire():
            await call()

    async with working(app):
        async with limiter.acquire():
            job = await flow.enqueue()
            assert (await suspended(job, "limiter")).waiting_for.name == "api"
            assert ran == []
        await job.result(WAIT)
        async with limiter.acquire(timeout=WAIT):
            assert ran == ["call"]


async def test_a_replay_pays_no_rate_again(local):
    limiter, call = local.limiter("api", Limit(rate="3/h")), noting("call", [])

    @local.workflow
    async def flow() -> None:
        for number in range(3):
            async with limiter.acquire():
                await call(number)
            await sleep(1)

    with Harness(local, replay=True) as harness:
        began = harness.now
        job = await flow.enqueue()
        await harness.drain()
        assert (await job.result(0), harness.now - began) == (None, timedelta(seconds=3))


@one_store
async def test_a_place_is_taken_back_after_a_suspension_before_any_step_starts(app):
    limiter, ran = app.limiter("api", Limit(concurrency=1)), []
    call = noting("call", ran)

    @app.workflow
    async def flow() -> None:
        async with limiter.acquire():
            await call(1)
            await go.wait()
            await call(2)

    job = await flow.enqueue()
    async with working(app):
        await suspended(job, "signal")
        async with limiter.acquire(timeout=WAIT):
            await go.send(job, None)
            await suspended(job, "limiter")
            assert ran == ["call1"]
        await job.result(WAIT)
    assert ran == ["call1", "call2"]


@one_store
async def test_branches_of_several_workflows_keep_to_the_limit(app):
    limiter, running, peaks = app.limiter("api", Limit(concurrency=2)), set(), []

    @step
    async def call(name: str) -> None:
        running.add(name)
        peaks.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(name)

    async def limited(name):
        async with limiter.acquire():
            await call(name)

    @app.workflow
    async def flow(name: str) -> None:
        await asyncio.gather(*(limited(f"{name}{number}") for number in range(5)))

    async with working(app):
        for job in await app.enqueue_many(map(flow.call, "abc")):
            await job.result(WAIT)
    assert (len(peaks), max(peaks)) == (15, 2)


@one_store
async def test_a_limiters_timeout_is_the_same_on_replay(app):
    limiter = app.limiter("api", Limit(concurrency=1))

    @app.workflow
    async def flow() -> str:
        try:
            async with limiter.acquire(timeout=0.3):
                answer = "acquired"
        except TimeoutError:
            answer = "late"
        await go.wait()
        return answer

    async def waiters():
        return sum(each.waiters for each in await app.limiters())

    async with working(app):
        async with limiter.acquire():
            job = await flow.enqueue()
            await suspended(job, "signal")
            await eventually(waiters, 0)
        await go.send(job, None)
        assert await job.result(WAIT) == "late"
