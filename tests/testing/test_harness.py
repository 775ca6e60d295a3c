import asyncio
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

from asyncqueue import (
    App,
    ConfigurationError,
    Cron,
    Limit,
    Requeue,
    Retry,
    Snooze,
    Worker,
    current_job,
)
from asyncqueue.testing import Harness

MONDAY = datetime(2030, 1, 7, tzinfo=UTC)


class Order(BaseModel):
    id: int
    placed: datetime


@pytest.fixture
def app():
    return App("memory://")


@pytest.fixture
def harness(app):
    with Harness(app, start=MONDAY) as harness:
        yield harness


@pytest.fixture
def echo(app):
    @app.task(name="echo")
    async def echo(value: int) -> int:
        return value

    return echo


def elapsed(harness):
    return (harness.now - MONDAY).total_seconds()


async def test_the_app_gets_an_empty_store_and_then_its_own_back(app, echo):
    real = await echo.enqueue(1)
    for _ in range(2):
        with Harness(app) as harness:
            assert (await app.queue().counts())["waiting"] == 0
            await echo.enqueue(2)
            assert [job.result for job in await harness.drain()] == [2]
    assert [job.id async for job in app.queue().jobs()] == [real.id]
    assert (await real.info()).state == "waiting"


async def test_a_queue_handle_made_earlier_cannot_touch_the_real_store(app, echo):
    queue = app.queue()
    await echo.enqueue(1)
    with Harness(app):
        assert await queue.purge("waiting") == 0
    assert (await queue.counts())["waiting"] == 1


async def test_the_real_store_is_never_opened(tmp_path):
    app = App(f"sqlite:///{tmp_path}/real.db")
    with Harness(app) as harness:
        assert await harness.drain() == []
    assert list(tmp_path.iterdir()) == []


async def test_a_harness_that_was_left_runs_nothing(app, echo):
    with Harness(app) as harness:
        pass
    job = await echo.enqueue(1)
    with pytest.raises(ConfigurationError, match="inside its `with`"):
        await harness.drain()
    assert (await job.info()).state == "waiting"


async def test_retries_follow_the_real_policy_on_the_virtual_clock(app, harness):
    times = []

    @app.task(retry=Retry(attempts=5, base=240, jitter=False))
    async def flaky() -> None:
        times.append(elapsed(harness))
        raise ConnectionError("down")

    await flaky.enqueue()
    [job] = await harness.drain()
    assert times == [0, 240, 720, 1680, 3600]
    assert (job.state, job.attempts, len(job.errors)) == ("failed", 5, 5)
    assert job.finished_at == harness.now == MONDAY + timedelta(hours=1)


async def test_requeued_jobs_are_drained(app, harness):
    @app.task(retry=Requeue(attempts=3))
    async def shard() -> int:
        assert current_job().attempt == 3
        return 3

    await shard.enqueue()
    assert [job.result for job in await harness.drain()] == [3]


async def test_delayed_jobs_run_in_order_and_results_outlive_their_retention(harness, echo):
    late = await echo.options(delay=timedelta(days=30), queue="other").enqueue(2)
    soon = await echo.options(delay=5).enqueue(1)
    assert [job.id for job in await harness.drain()] == [soon.id, late.id]
    await harness.advance(0)
    assert await soon.result(timeout=0) == 1


async def test_rate_limits_are_kept_without_waiting(app, harness, echo):
    app.queue(limit=Limit(rate="2/hour"))
    await app.enqueue_many(echo.call(n) for n in range(6))
    ran = await harness.drain()
    assert [job.started_at.hour for job in ran] == [0, 0, 1, 1, 2, 2]


async def test_advance_runs_only_what_falls_due(harness, echo):
    await echo.options(delay=60).enqueue(1)
    assert await harness.advance(59.999) == []
    assert [job.result for job in await harness.advance(0.001)] == [1]
    assert elapsed(harness) == 60


async def test_a_time_worked_out_from_the_wall_clock_is_reached_by_the_same_span(app, echo):
    with Harness(app) as harness:
        await asyncio.sleep(0.02)
        await echo.options(at=datetime.now(UTC) + timedelta(hours=1)).enqueue(1)
        assert len(await harness.advance(timedelta(hours=1))) == 1


@pytest.mark.parametrize("catch_up", ["once", "none", "all"])
async def test_advance_fires_every_tick_once(app, harness, catch_up):
    ticks = []

    @app.cron("0 9 * * *", tz="Europe/Paris", catch_up=catch_up)
    async def report() -> None:
        assert current_job().tick == harness.now
        ticks.append(current_job().tick)

    await harness.advance(timedelta(days=2, hours=8))
    await harness.advance(timedelta(days=1))
    assert ticks == [MONDAY + timedelta(days=day, hours=8) for day in range(4)]
    assert len(harness.enqueued(report)) == 4


async def test_a_drain_skips_ticks_and_they_are_not_caught_up_later(app, harness, echo):
    @app.cron(every=1, catch_up="all")
    async def beat() -> None: ...

    await app.schedule("each-minute", Cron("* * * * *"), echo.call(0))
    assert await harness.drain() == []
    assert elapsed(harness) == 0
    await echo.options(delay=timedelta(days=365)).enqueue(1)
    assert [job.result for job in await harness.drain()] == [1]
    assert [job.task for job in await harness.advance(3)] == [beat.name] * 3


@pytest.mark.parametrize("delay", [0, 60])
async def test_a_job_that_snoozes_for_ever_ends_the_drain_by_name(app, harness, delay):
    @app.task(name="poll")
    async def poll() -> None:
        raise Snooze(delay)

    await poll.enqueue()
    with pytest.raises(AssertionError, match="after 20 attempts, most of them of 'poll'"):
        await harness.drain(max_attempts=20)
    assert await app.workers() == []


@pytest.mark.slow
async def test_a_job_that_enqueues_itself_for_ever_ends_an_advance_by_default(app, harness):
    @app.task
    async def again() -> None:
        await again.enqueue()

    await again.enqueue()
    with pytest.raises(AssertionError, match="after 1,010 attempts"):
        await harness.advance(1)


async def test_a_backlog_is_not_mistaken_for_endless_work(app, harness, echo):
    await app.enqueue_many(echo.call(n) for n in range(1500))
    assert sorted(job.result for job in await harness.drain()) == list(range(1500))


async def test_jobs_made_by_jobs_run_too_even_in_a_new_queue(app, harness, echo):
    @app.task
    async def parent() -> None:
        await echo.options(queue="new", delay=10).enqueue(7)

    await parent.enqueue()
    assert [job.result for job in await harness.drain()] == [None, 7]


async def test_a_handler_may_wait_for_a_job_that_is_not_yet_due(app, harness, echo):
    @app.task
    async def parent() -> int:
        return await (await echo.options(delay=86400).enqueue(7)).result()

    await parent.enqueue()
    assert [job.result for job in await harness.drain()] == [7, 7]


async def test_a_slow_handler_does_not_move_the_clock(app, harness, echo):
    @app.task
    async def slow() -> None:
        await asyncio.sleep(0.4)

    await app.enqueue_many([slow.call(), echo.options(delay=60).call(1)])
    assert [job.finished_at for job in await harness.advance(0)] == [MONDAY]


async def test_paused_and_unlisted_queues_are_left_alone(app, echo):
    with Harness(app, queues=["default", "held"], start=MONDAY) as harness:
        await app.queue("held").pause()
        for queue, delay in [("default", 0), ("held", 0), ("held", 9), ("elsewhere", 0)]:
            await echo.options(queue=queue, delay=delay).enqueue(1)
        assert [job.queue for job in await harness.drain()] == ["default"]
        assert elapsed(harness) == 0


async def test_lifespan_and_middleware_are_the_real_ones():
    events = []

    @asynccontextmanager
    async def lifespan():
        events.append("open")
        yield "pool"
        events.append("close")

    async def middleware(job, call_next):
        events.append(f"attempt {job.attempt} with {job.state}")
        return await call_next()

    app = App("memory://", lifespan=lifespan, middleware=[middleware])

    @app.task(retry=Retry(attempts=2))
    def broken() -> None:
        raise OSError

    with Harness(app) as harness:
        await broken.enqueue()
        await harness.drain()
    assert events == ["open", "attempt 1 with pool", "attempt 2 with pool", "close"]


async def test_a_lifespan_that_fails_fails_the_drain():
    @asynccontextmanager
    async def lifespan():
        raise KeyError("DATABASE_URL")
        yield

    with Harness(App("memory://", lifespan=lifespan)) as harness, pytest.raises(KeyError):
        await harness.drain()


async def test_the_clock_waits_for_a_job_in_the_tests_own_worker(app, harness, echo):
    started = asyncio.Event()

    @app.task(queue="own")
    async def slow() -> None:
        started.set()
        await asyncio.sleep(0.1)

    async with Worker(app, queues=["own"]):
        job = await slow.enqueue()
        await started.wait()
        await echo.options(delay=3600).enqueue(1)
        await harness.drain()
    info = await job.info()
    assert (info.state, info.attempts) == ("completed", 1)


def test_a_synchronous_test_can_do_it_all(app, harness, echo):
    @app.task
    def parent() -> None:
        time.sleep(0.01)
        echo.options(delay=60).enqueue_sync(5)

    parent.enqueue_sync()
    assert [job.task for job in harness.advance_sync(1)] == [parent.name]
    harness.assert_enqueued(echo.options(delay=60).call(5), times=1)
    assert [job.result for job in harness.drain_sync()] == [5]


async def test_a_blocking_drain_is_refused_in_an_async_test(harness):
    with pytest.raises(ConfigurationError, match="await drain"):
        harness.drain_sync()


async def test_enqueues_in_a_transaction_are_recorded(harness, echo):
    await echo.options(tx=object()).enqueue(1)
    await asyncio.to_thread(echo.options(tx=object()).enqueue_sync, 2)
    assert [job.arguments for job in harness.enqueued()] == [{"value": 1}, {"value": 2}]


async def test_enqueued_lists_each_job_once_in_order(app, harness, echo):
    await echo.options(id="a", delay=30, priority=5, group="g").enqueue(1)
    await echo.options(id="a").enqueue(2)
    await app.enqueue("theirs", {"x": [1]}, queue="far")
    first, second = harness.enqueued()
    assert (first.id, first.arguments, first.priority, first.group) == ("a", {"value": 1}, 5, "g")
    assert first.run_at == MONDAY + timedelta(seconds=30)
    assert harness.enqueued(echo) == [first]
    assert harness.enqueued("theirs") == harness.enqueued(queue="far") == [second]


async def test_a_sequence_is_compared_and_a_blocked_one_ends_a_drain(app, harness):
    @app.task(retry=Retry(attempts=1))
    async def post() -> None:
        raise OSError

    await app.schedule("hourly", Cron(every=3600), post.call())
    await app.enqueue_many([post.options(sequence="a").call()] * 2)
    harness.assert_enqueued(post.options(sequence="a").call(), times=2)
    harness.assert_enqueued(post.options(sequence="b").call(), times=0)

    await post.options(delay=60).enqueue()
    assert [job.state for job in await harness.drain()] == ["failed"] * 2
    assert harness.now == MONDAY + timedelta(seconds=60)


async def test_assert_enqueued_compares_typed_arguments_and_options(app, harness):
    @app.task(name="ship")
    async def ship(order: Order) -> None: ...

    order = Order(id=1, placed=MONDAY)
    await ship.options(id="o1", delay=60, group="eu").enqueue(order)
    harness.assert_enqueued(ship.call(order=order))
    harness.assert_enqueued(ship.options(id="o1", group="eu", delay=60).call(order), times=1)
    harness.assert_enqueued(ship.options(at=MONDAY + timedelta(minutes=1)).call(order))
    for wrong in ({"id": "o2"}, {"delay": 61}, {"group": "us"}, {"queue": "q"}, {"priority": 1}):
        harness.assert_enqueued(ship.options(**wrong).call(order), times=0)
    with pytest.raises(AssertionError, match=r"(?s)'id': 2.*ship \{'order': \{'id': 1.*delay=60"):
        harness.assert_enqueued(ship.call(Order(id=2, placed=MONDAY)))
    with pytest.raises(AssertionError, match="2 time"):
        harness.assert_enqueued(ship.call(order), times=2)
    with pytest.raises(ConfigurationError, match="expected a call"):
        harness.assert_enqueued(ship)
