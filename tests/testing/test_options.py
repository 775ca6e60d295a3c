"""Transactions, direct calls, and the features that follow the harness's clock."""

import asyncio
import os
import sqlite3
from datetime import timedelta

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from asyncqueue import (
    App,
    ConfigurationError,
    JobNotFound,
    Limit,
    NoCurrentJob,
    Progress,
    current_job,
)
from asyncqueue.testing import Harness, as_job
from asyncqueue.workflows import Signal, step

app = App("memory://")
provider = app.limiter("provider", Limit(rate="1/min"))
number = Signal[int]("number")


@app.task
async def echo(value: int) -> int:
    return value


@app.task
async def limited() -> None:
    async with provider.acquire():
        pass


@app.task
def limited_in_a_thread() -> None:
    with provider.acquire_sync():
        pass


@app.workflow
async def listen() -> int:
    return await number.wait()


def values(harness):
    return [job.arguments["value"] for job in harness.enqueued(echo)]


def test_a_job_waits_for_its_sessions_commit_and_goes_with_a_rollback():
    with Harness(app, transactions=True) as harness, Session(create_engine("sqlite://")) as session:
        enqueue = echo.options(tx=session).enqueue_sync
        enqueue(1)
        assert harness.drain_sync() == []
        session.rollback()

        enqueue(2)
        with session.begin_nested() as savepoint:
            enqueue(3)
            savepoint.rollback()
        with session.begin_nested():
            enqueue(4)
        assert values(harness) == []
        session.commit()

        enqueue(5)
        session.close()
        assert [job.result for job in harness.drain_sync()] == [2, 4]


async def test_an_asynchronous_session_carries_jobs_and_signals():
    engine = create_async_engine("sqlite+aiosqlite://")
    with Harness(app, transactions=True) as harness:
        async with AsyncSession(engine) as session:
            job = await listen.options(tx=session).enqueue()
            assert await number.send(job, 7, tx=session)
            assert await harness.drain() == []
            await session.commit()
        await harness.drain()
        assert await job.result(0) == 7
        assert [each.id for each in harness.enqueued()] == [job.id]
    await engine.dispose()


def test_a_drivers_own_connection_is_committed_through_the_harness():
    connection = sqlite3.connect(":memory:")
    with Harness(app, transactions=True) as harness:
        for value, end in [(1, harness.rollback), (2, harness.commit)]:
            echo.options(tx=connection).enqueue_sync(value)
            assert values(harness) == []
            end(connection)
        assert values(harness) == [2]
    with Harness(app) as harness, pytest.raises(ConfigurationError, match="transactions=True"):
        harness.commit(connection)
    connection.close()


async def test_a_handler_that_uses_its_job_can_be_called_directly():
    async def handler():
        job = current_job()
        await job.progress(0.5, "half")
        return job.id, job.attempt, job.last_attempt, job.state, dict(job.headers)

    with as_job(id="a", attempt=3, last_attempt=True, state=7, headers={"user": "b"}) as reports:
        assert await handler() == ("a", 3, True, 7, {"user": "b"})
    assert reports == [Progress(fraction=0.5, message="half")]
    with pytest.raises(NoCurrentJob):
        current_job()


@pytest.mark.parametrize("task", [limited, limited_in_a_thread])
async def test_a_limiter_follows_the_clock(task):
    with Harness(app) as harness:
        began, jobs = harness.now, [await task.enqueue() for _ in range(5)]
        await harness.advance(90)
        if task is limited:  # threads can't be handed back, so the clock runs on for them
            assert (await app.queue().counts())["completed"] == 2
            assert harness.now - began == timedelta(seconds=90)
        await harness.drain()
        minutes = sorted([((await job.info()).finished_at - began).seconds // 60 for job in jobs])
        assert minutes == [0, 1, 2, 3, 4]


async def test_keys_expiry_and_timed_pauses_follow_the_clock():
    with Harness(app) as harness:
        began, debounced = harness.now, echo.options(key="a", debounce=60)
        for value in (1, 2):
            job = await debounced.enqueue(value)
            await harness.advance(30)
        harness.assert_enqueued(debounced.call(1), times=1)
        harness.assert_enqueued(echo.options(key="b").call(1), times=0)

        await app.queue().pause(duration=600)
        late = await echo.options(expires=300).enqueue(3)
        [ran] = await harness.drain()
        assert (ran.id, ran.result, ran.started_at) == (job.id, 2, began + timedelta(seconds=660))
        assert (await late.info()).error.type == "Expired"


async def test_a_workflow_that_waits_for_a_signal_does_not_move_the_clock():
    local = App("memory://")
    local.cron(every=3600, name="tick")(lambda: None)
    waiter = local.workflow(listen.__wrapped__)
    with Harness(local) as harness:
        began = harness.now
        await waiter.enqueue()
        [info] = await harness.drain()
        assert (info.waiting_for.name, harness.now) == ("number", began)


def test_overrides_must_be_functions():
    with pytest.raises(ConfigurationError, match="maps each dependency to a function"):
        Harness(app, overrides={os.getpid: 7})


@pytest.mark.parametrize("commits", [False, True])
async def test_a_signal_in_a_transaction_waits_for_the_commit(commits):
    app, go, tx = App("memory://"), Signal[int]("go"), object()

    @app.workflow
    async def flow() -> int:
        return await go.wait(timeout=60)

    with Harness(app, transactions=True) as harness:
        with pytest.raises(JobNotFound):
            await go.send(flow.job("missing"), 1, tx=tx)
        job = await flow.enqueue()
        other = await flow.options(tx=tx).enqueue()
        assert await go.send(job, 1, tx=tx) and await go.send(other, 2, tx=tx)
        assert await asyncio.to_thread(go.send_sync, flow.options(id="new").call(), 3, tx=tx)
        (harness.commit if commits else harness.rollback)(tx)
        ran = await harness.drain()
        assert [each.result for each in ran] == ([1, 2, 3] if commits else [None])
        assert not await go.send(job, 1, tx=tx)


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("within", ["task", "step"])
async def test_a_completion_in_a_transaction_stands_if_that_commits(commits, within):
    app = App("memory://")

    async def post() -> str:
        if current_job().attempt > 1:
            return "again"
        await current_job().complete("committed", tx=(tx := object()))
        (harness.commit if commits else harness.rollback)(tx)
        raise ConnectionError

    @app.workflow
    async def flow() -> str:
        return await step(post)()

    with Harness(app, transactions=True) as harness:
        job = await (flow if within == "step" else app.task(post)).enqueue()
        await harness.drain()
        assert await job.result(0) == ("committed" if commits else "again")
