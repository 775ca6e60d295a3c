"""Results, progress and cancellation."""

import asyncio
import math
import re
import time

import pytest

from asyncqueue import App, JobCancelled, JobNotFound, Progress, Retry, Worker, current_job
from tests.support import Proxy, RedisServer, eventually
from tests.support.jobs import (
    HOUR,
    WAIT,
    Gate,
    counts,
    drain,
    reaches,
    recorder,
    shared_stores,
)


async def test_a_wait_that_times_out_leaves_the_job_alone(app):
    record, _ = recorder(app)
    job = await record.enqueue(1)
    for timeout in [0, 0.05]:
        with pytest.raises(TimeoutError):
            await job.result(timeout)
    await drain(app)
    assert await job.result(WAIT) == 1


@pytest.mark.slow
async def test_a_thousand_waiters_all_return_and_a_deleted_job_is_not_found(app):
    record, _ = recorder(app)
    jobs = await app.enqueue_many(record.call(number) for number in range(1000))
    doomed = await record.options(delay=HOUR).enqueue(0)
    waiters = [asyncio.create_task(job.result(3 * WAIT)) for job in [doomed, *jobs]]

    async with Worker(app, concurrency=100):
        assert await asyncio.gather(*waiters[1:]) == list(range(1000))
    await doomed.delete()

    with pytest.raises(JobNotFound):
        await waiters[0]


@pytest.mark.slow
async def test_a_thousand_waiters_on_many_queues_share_one_subscription():
    with RedisServer() as server:
        async with App(server.url) as app:
            record, _ = recorder(app)
            queues = [f"q{number}" for number in range(10)]
            calls = [record.options(queue=queues[n % 10]).call(n) for n in range(1000)]
            results = asyncio.gather(*(job.result(WAIT) for job in await app.enqueue_many(calls)))

            def subscribers():
                return len(server.command("CLIENT", "LIST", "TYPE", "pubsub").splitlines())

            await eventually(subscribers)
            async with Worker(app, queues=queues, concurrency=100):
                assert subscribers() == 1
                assert await results == list(range(1000))
                assert subscribers() == 1


@pytest.mark.slow
async def test_a_waiter_survives_the_loss_of_its_message(redis_server, prefix):
    with Proxy(redis_server) as proxy:
        async with App(proxy.url, prefix=prefix) as caller:
            app = App(redis_server.url, prefix=prefix)
            recorder(app)
            job = await caller.enqueue("record", {"value": 1})
            # The server never hears of the subscription, so it sends the caller no message.
            lost = proxy.answer(re.compile(rb"SUBSCRIBE", re.I), b"", times=math.inf)
            changes = job.watch()
            assert (await anext(changes)).state == "waiting"
            waiter = asyncio.create_task(job.result(WAIT))
            await eventually(lambda: lost.hits)

            await drain(app)

            assert await waiter == 1
            await changes.aclose()


@pytest.mark.parametrize("delay", [0, HOUR], ids=["waiting", "scheduled"])
async def test_a_cancelled_job_never_runs_until_it_is_retried(app, delay):
    record, ran = recorder(app)
    await record.enqueue("before")
    job = await record.options(delay=delay).enqueue("cancelled")
    await record.enqueue("after")
    waiter = asyncio.create_task(job.result(WAIT))

    assert [await job.cancel(), await job.cancel()] == [True, False]

    with pytest.raises(JobCancelled):
        await waiter
    assert await app.queue().counts() == counts(waiting=2, cancelled=1)
    await drain(app)
    assert ran == ["before", "after"]
    assert await job.retry()
    await drain(app)
    assert ran == ["before", "after", "cancelled"]


@shared_stores
@pytest.mark.parametrize("action", ["cancel", "delete"])
async def test_a_running_job_is_stopped_from_elsewhere_and_its_finally_can_await(make_app, action):
    app, operator = make_app(), make_app()
    bystander, steps = Gate(app), []

    @app.task(retry=Retry(base=0))
    async def endless() -> None:
        steps.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            steps.append("cleaned up")

    job, other = await endless.enqueue(), await bystander.task.enqueue()
    # With this lease, no lock refresh will come to the rescue.
    async with Worker(app, lease=HOUR), Worker(app, lease=HOUR):
        await eventually(lambda: steps and bystander.running)
        began = time.monotonic()
        assert await getattr(operator.queue().job(job.id), action)()
        await eventually(lambda: steps, ["started", "cleaned up"])
        assert time.monotonic() - began < 4
        bystander.open()
        await other.result(WAIT)

    assert await app.queue().counts() == counts(completed=1, cancelled=int(action == "cancel"))
    assert bystander.cancelled == []


async def test_a_handler_that_swallows_its_cancellation_changes_nothing(app):
    reports = []

    @app.task
    async def stubborn() -> str:
        try:
            reports.append(await current_job().progress(0.1))
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            reports.append(await current_job().progress(0.9))
        return "done anyway"

    job = await stubborn.enqueue()
    async with Worker(app):
        await eventually(lambda: reports)
        await job.cancel()
        await eventually(lambda: reports, [True, False])
    await reaches(job, "cancelled", result=None)


async def test_a_job_cancelled_and_retried_at_once_ends_its_old_run_and_keeps_the_new(app):
    gate = Gate(app)
    job = await gate.task.enqueue(1)
    async with Worker(app, lease=HOUR):
        await gate.holds(1)
        await job.cancel()
        await job.retry()
        await eventually(lambda: (gate.started, gate.cancelled), ([1, 1], [1]))
        gate.open()
        assert await job.result(WAIT) == 1
    assert gate.cancelled == [1]


async def test_watch_yields_each_state_and_report_and_ends_with_the_job(app):
    seen = []

    @app.task
    async def export() -> str:
        await eventually(lambda: len(seen), 2)
        for step, (fraction, message) in enumerate([(0.25, "é read"), (1, "written")]):
            await current_job().progress(fraction, message)
            await eventually(lambda: len(seen), 3 + step)
        return "done"

    job = await export.enqueue()
    changes = job.watch()
    seen.append(await anext(changes))
    async with Worker(app), asyncio.timeout(WAIT):
        async for info in changes:
            seen.append(info)

    assert [(info.state, info.progress) for info in seen[:4]] == [
        ("waiting", None),
        ("active", None),
        ("active", Progress(fraction=0.25, message="é read")),
        ("active", Progress(fraction=1, message="written")),
    ]
    assert [(info.state, info.result) for info in seen[4:]] == [("completed", "done")]
    assert [info async for info in job.watch()] == seen[4:]


async def test_synchronous_code_enqueues_runs_reports_and_waits(app):
    @app.task
    def double(number: int) -> int:
        assert current_job().progress_sync(0.5)
        return 2 * number

    async with Worker(app):
        assert await asyncio.to_thread(lambda: double.enqueue_sync(21).result_sync(WAIT)) == 42


async def test_a_plain_handler_reports_from_an_event_loop_of_its_own(app):
    async def report():
        return await asyncio.gather(*(current_job().progress(n / 4) for n in range(5)))

    @app.task
    def convert() -> list[bool]:
        return asyncio.run(report())

    job = await convert.enqueue()
    await drain(app)
    assert await job.result(0) == [True] * 5
