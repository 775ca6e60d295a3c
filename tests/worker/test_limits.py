"""Limits across workers, and turns among groups."""

import asyncio
from datetime import timedelta

import pytest

from asyncqueue import Limit, Retry, Worker, current_job
from tests.support import eventually
from tests.support.jobs import (
    HOUR,
    WAIT,
    Gate,
    counts,
    drain,
    live_workers,
    reaches,
    recorder,
    shared_stores,
)


async def test_a_queue_limit_holds_across_workers_and_blocked_jobs_pay_nothing(app):
    gate, queue = Gate(app), app.queue(limit=Limit(concurrency=3))
    jobs = await app.enqueue_many(gate.task.call(number) for number in range(20))
    async with Worker(app, concurrency=2), Worker(app, concurrency=2), Worker(app, concurrency=2):
        await live_workers(queue, 3)
        await gate.holds(3)
        assert await queue.counts() == counts(active=3, waiting=17)
        gate.open()
        await asyncio.gather(*(job.result(WAIT) for job in jobs))
    assert gate.peak == 3
    assert {info.attempts async for info in queue.jobs()} == {1}


async def test_a_group_limit_binds_each_group_and_spares_jobs_in_none(app):
    gate = Gate(app)
    app.queue(group_limit=Limit(concurrency=2))
    await app.enqueue_many(
        gate.task.options(group=group).call(f"{group}{number}")
        for group in ["a", "A", None]
        for number in range(4)
    )
    async with Worker(app, concurrency=20, grace=0):
        await gate.holds(8)
        assert await app.queue().counts() == counts(active=8, waiting=4)
        assert {"a0", "a1", "A0", "A1", "None3"} <= gate.running


async def test_a_group_limit_spans_priorities(app):
    gate = Gate(app)
    app.queue(group_limit=Limit(concurrency=1))
    await app.enqueue_many(gate.task.options(group="g", priority=p).call(p) for p in (0, 5, -5))
    await gate.task.options(group="other", priority=-9).enqueue("other")
    async with Worker(app, grace=0):
        await gate.holds(2)
        assert gate.running == {5, "other"}
        assert await app.queue().counts() == counts(active=2, waiting=2)


async def test_a_tenant_with_a_backlog_does_not_delay_one_with_a_single_job(app):
    record, ran = recorder(app)
    await app.enqueue_many(record.options(group="big").call("big") for _ in range(600))
    await record.options(group="small").enqueue("small")
    await drain(app, max_tasks=2)
    assert ran == ["big", "small"]


async def test_a_group_of_one_at_a_time_runs_in_order_across_workers(app):
    app.queue(group_limit=Limit(concurrency=1))
    events = {"a": [], "b": []}

    @app.task
    async def step(number: int) -> None:
        events[current_job().group].append(number)
        await asyncio.sleep(0.002)
        events[current_job().group].append(number)

    jobs = await app.enqueue_many(step.options(group=g).call(n) for n in range(10) for g in "ab")
    async with Worker(app), Worker(app):
        await asyncio.gather(*(job.result(WAIT) for job in jobs))
    assert events["a"] == events["b"] == sorted([*range(10)] * 2)


async def test_a_retry_lets_the_rest_of_its_group_go_ahead(app):
    app.queue(group_limit=Limit(concurrency=1))
    record, ran = recorder(app)

    @app.task(retry=Retry(base=HOUR))
    async def broken() -> None:
        raise OSError

    job = await broken.options(group="g").enqueue()
    await record.options(group="g").enqueue("next")
    await drain(app)
    assert ((await job.info()).state, ran) == ("scheduled", ["next"])


async def test_a_slot_freed_by_a_departing_worker_goes_to_another(app):
    gate = Gate(app)
    record, _ = recorder(app)
    app.queue(limit=Limit(concurrency=1))
    await gate.task.enqueue()
    second = await record.enqueue(0)
    async with Worker(app, max_tasks=1, lease=HOUR):
        await gate.holds(1)
        async with Worker(app):
            await live_workers(app.queue(), 2)
            assert (await second.info()).state == "waiting"
            gate.open()
            await second.result(WAIT)


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["limit", "group_limit"])
async def test_workers_sleep_until_a_rate_frees_a_start_and_never_exceed_it(app, scope):
    record, _ = recorder(app)
    queue = app.queue(**{scope: Limit(rate="4/200ms")})
    jobs = await app.enqueue_many(record.options(group="g").call(n) for n in range(16))
    async with Worker(app), Worker(app):
        await asyncio.gather(*(job.result(WAIT) for job in jobs))

    done = [info async for info in queue.jobs()]
    starts = sorted(info.started_at for info in done)
    gaps = [later - start for start, later in zip(starts, starts[4:], strict=False)]
    assert timedelta(milliseconds=200) <= min(gaps) <= max(gaps) < timedelta(seconds=4)
    assert {info.attempts for info in done} == {1}


async def test_a_throttled_job_takes_no_slot_from_other_groups_or_queues(app):
    record, ran = recorder(app)
    app.queue(group_limit=Limit(rate="1/h"))
    app.queue("slow", limit=Limit(rate="1/h"))
    for options in [{"group": "a"}, {"group": "b"}, {"queue": "slow"}, {}]:
        await app.enqueue_many(record.options(**options).call(str(options)) for _ in range(3))

    async with Worker(app, queues=["default", "slow"], concurrency=1):
        await eventually(app.queue().counts, counts(completed=5, waiting=4))
        await eventually(app.queue("slow").counts, counts(completed=1, waiting=2))
    assert ran.count("{}") == 3


async def test_limits_set_at_run_time_win_over_the_code_until_they_are_reset(app):
    gate, queue = Gate(app), app.queue(limit=Limit(concurrency=1))
    await app.enqueue_many(gate.task.call(number) for number in range(9))
    async with Worker(app, grace=0):
        await gate.holds(1)
        await queue.set_limits(limit=Limit(concurrency=4))
        await gate.holds(4)

    async with Worker(app, grace=0):
        await gate.holds(4)
        info = await queue.info()
        assert (info.limit, info.limits_overridden) == (Limit(concurrency=4), True)
        await queue.reset_limits()

    async with Worker(app, grace=0):
        await gate.holds(1)
        assert await queue.counts() == counts(active=1, waiting=8)


@shared_stores
async def test_a_limit_removed_from_the_code_is_lifted_by_the_next_deploy(make_app):
    old, new = make_app(), make_app()
    recorder(old)
    old.queue(limit=Limit(concurrency=1))
    await drain(old)
    assert (await new.queue().info()).limit == Limit(concurrency=1)

    gate = Gate(new)
    await new.enqueue_many(gate.task.call(number) for number in range(3))
    async with Worker(new, grace=0):
        await gate.holds(3)


async def test_cancelling_a_running_job_frees_its_slot(app):
    gate = Gate(app)
    app.queue(limit=Limit(concurrency=1), group_limit=Limit(concurrency=1))
    first, second = await app.enqueue_many(gate.task.options(group="g").call(n) for n in (1, 2))
    async with Worker(app, lease=HOUR, grace=0):
        await gate.holds(1)
        await first.cancel()
        await reaches(second, "active")
