"""Batch handlers: many jobs in one call."""

import asyncio
from itertools import pairwise

import pytest

from asyncqueue import App, Fail, Limit, Retry, Snooze, Worker, current_job
from asyncqueue.api.app import state_of
from asyncqueue.testing import Harness
from tests.support import eventually
from tests.support.jobs import HOUR, WAIT, counts, drain, reaches, recorder

one_store = pytest.mark.stores("memory")
AT_ONCE = Retry(base=0)


def doubler(app, **options):
    calls = []

    @app.batch(**{"name": "double", "size": 8, **options})
    async def double(numbers: list[int]) -> list[int]:
        calls.append(numbers)
        return [2 * number for number in numbers]

    return double, calls


async def enqueue(app, task, count, **options):
    return await app.enqueue_many(task.options(**options).call(n) for n in range(count))


async def filling(app, number):
    await eventually(app.queue().counts, counts(active=number))


@pytest.mark.parametrize("concurrency", [1, 50])
async def test_a_backlog_goes_in_full_batches_and_each_job_gets_its_result(app, concurrency):
    double, calls = doubler(app, size=16)
    jobs = await enqueue(app, double, 100)

    await drain(app, concurrency=concurrency)

    assert sorted(map(len, calls)) == [4, *[16] * 6]
    assert await asyncio.gather(*(job.result() for job in jobs)) == [2 * n for n in range(100)]


async def test_items_that_come_one_by_one_join_the_batch_that_is_filling(app):
    double, calls = doubler(app, size=3, wait=HOUR)
    async with Worker(app, concurrency=1):
        for number in range(2):
            await double.enqueue(number)
            await filling(app, number + 1)
        assert await (await double.enqueue(2)).result(timeout=WAIT) == 4
    assert calls == [[0, 1, 2]]


async def test_a_short_batch_runs_after_its_wait_and_keeps_its_locks_meanwhile(app):
    double, calls = doubler(app, wait=1.2)
    async with Worker(app, lease=1):
        jobs = await enqueue(app, double, 3)
        infos = [await reaches(job, "completed", attempts=1, errors=()) for job in jobs]
    assert calls == [[0, 1, 2]]
    assert (infos[0].finished_at - infos[0].enqueued_at).total_seconds() >= 1.2


@one_store
async def test_a_stopping_worker_hands_back_a_batch_that_is_filling(app):
    double, calls = doubler(app, wait=HOUR)
    jobs = await enqueue(app, double, 3)
    async with Worker(app):
        await filling(app, 3)
    for job in jobs:
        await reaches(job, "waiting", attempts=0)
    assert calls == []


async def test_a_batch_never_mixes_groups_or_tasks(app):
    (double, calls), (other, others) = doubler(app), doubler(app, name="other")
    record, ran = recorder(app)
    await app.enqueue_many(
        task.options(group=f"g{n % 2}").call(n)
        for n in range(8)
        for task in (double, other, record)
    )
    await drain(app, concurrency=4)
    for made in (calls, others):
        assert sorted(map(sorted, made)) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert sorted(ran) == list(range(8))


async def test_limits_count_batches_and_a_batch_takes_one_slot(app):
    app.queue(limit=Limit(concurrency=2, rate="3/h"))
    started, proceed = [], asyncio.Event()

    @app.batch(size=10)
    async def hold(numbers: list[int]) -> None:
        started.append(len(numbers))
        await proceed.wait()

    await enqueue(app, hold, 50)
    async with Worker(app, concurrency=3):
        await eventually(app.queue().counts, counts(active=20, waiting=30))
        proceed.set()
        await eventually(app.queue().counts, counts(completed=30, waiting=20))
    assert started == [10, 10, 10]


@pytest.mark.parametrize("error", [OSError, Fail, KeyError])
@one_store
async def test_one_bad_item_does_not_fail_its_batch_for_good(app, error):
    sizes = []

    @app.batch(size=32, retry=Retry(base=0, on=OSError))
    async def store(numbers: list[int]) -> None:
        if 13 in numbers:
            sizes.append(len(numbers))
            raise error("thirteen")

    jobs = await enqueue(app, store, 32)
    await drain(app, concurrency=10)

    assert await app.queue().counts() == counts(completed=31, failed=1)
    assert (await jobs[13].info()).error.type == error.__name__
    assert (sizes[0], sizes[-1]) == (32, 1)
    assert all(later < size or later == 1 for size, later in pairwise(sizes))


async def test_an_exception_in_an_items_place_is_that_jobs_alone(app):
    @app.batch(size=8, retry=AT_ONCE)
    def judge(numbers: list[int]) -> list[int | Exception]:
        verdicts = {1: Fail("bad"), 2: Snooze(HOUR), 3: OSError()}
        return [verdicts.get(n, n) if current_job().attempt == 1 else n for n in numbers]

    jobs = await enqueue(app, judge, 4)
    await drain(app)

    infos = [await job.info() for job in jobs]
    assert [(info.state, info.attempts) for info in infos] == [
        ("completed", 1),
        ("failed", 1),
        ("scheduled", 0),
        ("completed", 2),
    ]


@one_store
async def test_an_item_that_does_not_fit_fails_without_the_others(app):
    double, calls = doubler(app)
    misfit = await App(state_of(app).client.backend).enqueue("double", {"item": "x"})
    await enqueue(app, double, 2)
    await drain(app)
    assert ((await misfit.info()).error.type, calls) == ("InvalidArguments", [[0, 1]])


@one_store
async def test_results_that_do_not_match_the_items_are_never_handed_out(app):
    @app.batch(size=4, retry=AT_ONCE)
    async def sloppy(numbers: list[int]) -> list[int]:
        return [number for number in numbers if number != 1]

    jobs = await enqueue(app, sloppy, 4)
    await drain(app)

    assert "one result for each item" in (await jobs.pop(1).info()).error.message
    assert [await job.result() for job in jobs] == [0, 2, 3]


@one_store
async def test_a_timeout_costs_each_item_an_attempt_and_middleware_sees_the_first(make_app):
    seen = []

    async def middleware(job, call_next):
        seen.append((job.id, current_job().id))
        return await call_next()

    app = make_app(middleware=[middleware])

    @app.batch(size=4, timeout=0.02, retry=Retry(base=HOUR))
    async def hang(numbers: list[int]) -> None:
        await asyncio.Event().wait()

    jobs = await enqueue(app, hang, 3)
    await drain(app)

    assert seen == [(jobs[0].id, jobs[0].id)]
    for job in jobs:
        assert (await reaches(job, "scheduled", attempts=1)).error.type == "TimeoutError"


@one_store
async def test_cancelling_an_item_spares_its_batch_and_cancelling_all_stops_it(app):
    started, stopped, proceed = [], [], asyncio.Event()

    @app.batch(size=2)
    async def hold(numbers: list[int]) -> list[int]:
        started.append(numbers)
        try:
            await proceed.wait()
        except asyncio.CancelledError:
            stopped.append(numbers)
            raise
        return numbers

    jobs = await enqueue(app, hold, 4)
    async with Worker(app):
        await eventually(lambda: len(started), 2)
        spared = started[0][1]
        for number in [started[0][0], *started[1]]:
            assert await jobs[number].cancel()
        await eventually(lambda: stopped, [started[1]])
        proceed.set()
        assert await jobs[spared].result(timeout=WAIT) == spared
    assert await app.queue().counts() == counts(completed=1, cancelled=3)


async def test_the_wait_follows_a_harnesss_clock():
    app = App()
    double, calls = doubler(app, wait=600)
    with Harness(app) as harness:
        began = harness.now
        await double.enqueue(1)
        await harness.advance(400)
        await double.enqueue(2)
        await harness.advance(199)
        assert calls == []
        await harness.advance(1)
        assert calls == [[1, 2]]

        job = await double.enqueue(3)
        await harness.drain()
        assert await job.result() == 6
        assert (harness.now - began).total_seconds() == 1200
