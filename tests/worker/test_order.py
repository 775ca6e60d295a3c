"""When a job runs: priorities, delays, wake-ups, and turns among queues."""

import asyncio
import random
import time
from datetime import UTC, datetime, timedelta

import pytest

from asyncqueue import ConfigurationError, Requeue, Retry, Worker, current_job
from tests.support.jobs import (
    HOUR,
    WAIT,
    Gate,
    counts,
    drain,
    live_workers,
    recorder,
    shared_stores,
)


async def fill(app, record, **depths):
    await app.enqueue_many(
        record.options(queue=queue).call(queue) for queue in depths for _ in range(depths[queue])
    )


async def test_higher_priority_runs_first_then_first_in_first_out(app):
    record, ran = recorder(app)
    priorities = [0, -100, 100, 0, 9, -9, 10, 100, -100, 0]
    for number, priority in enumerate(priorities):
        await record.options(priority=priority).enqueue(number)
    await drain(app)
    assert ran == sorted(range(10), key=lambda number: -priorities[number])


@pytest.mark.slow
async def test_enqueue_many_keeps_its_order_across_batches(app):
    record, ran = recorder(app)
    jobs = await app.enqueue_many(record.call(number) for number in range(1100))
    await drain(app, concurrency=100)
    assert ran == list(range(1100))
    assert await jobs[-1].result(0) == 1099


@pytest.mark.parametrize("policy", [Retry(base=0), Requeue(offset=0)], ids=["retry", "requeue"])
async def test_a_retried_job_keeps_its_priority(app, policy):
    record, ran = recorder(app)

    @app.task(retry=policy, priority=5)
    async def flaky() -> None:
        ran.append("flaky")
        assert current_job().attempt == 2

    await record.enqueue("ordinary")
    await flaky.enqueue()
    await record.options(priority=5).enqueue("urgent")
    await drain(app)
    assert ran == ["flaky", "urgent", "flaky", "ordinary"]


async def test_jobs_handed_back_at_shutdown_go_to_the_front_with_their_attempts(app):
    gate = Gate(app)
    await app.enqueue_many(gate.task.call(number) for number in range(6))
    async with Worker(app, concurrency=3, grace=0):
        await gate.holds(3)

    waiting = [info async for info in app.queue().jobs("waiting")]
    assert [(info.attempts, info.errors) for info in waiting] == [(0, ())] * 6
    gate.open()
    await drain(app)
    assert gate.started == [0, 1, 2, 0, 1, 2, 3, 4, 5]


async def test_a_worker_claims_no_more_than_its_free_slots(app):
    gate = Gate(app)
    await app.enqueue_many(gate.task.call(number) for number in range(10))
    async with Worker(app, concurrency=4):
        await gate.holds(4)
        assert await app.queue().counts() == counts(active=4, waiting=6)
        gate.open()
    assert gate.peak == 4


async def test_a_delayed_job_is_scheduled_and_never_starts_early(app):
    record, ran = recorder(app)
    distant = await record.options(delay=timedelta(hours=1)).enqueue("distant")
    async with Worker(app):
        await live_workers(app.queue(), 1)
        job = await record.options(delay=0.25).enqueue("soon")
        await job.result(WAIT)

    info = await job.info()
    assert info.run_at - info.enqueued_at == timedelta(seconds=0.25)
    # Well before a safety poll would have found it.
    assert info.run_at <= info.started_at < info.run_at + timedelta(seconds=3)
    assert ((await distant.info()).state, ran) == ("scheduled", ["soon"])


async def test_at_names_the_due_time_and_a_past_one_means_now(app):
    record, ran = recorder(app)
    future = datetime(2300, 1, 2, 3, 4, 5, 678_000, tzinfo=UTC)
    later = await record.options(at=future).enqueue("later")
    await record.enqueue("first")
    await record.options(at=datetime(1999, 1, 1, tzinfo=UTC)).enqueue("past")
    await drain(app)
    assert ((await later.info()).run_at, ran) == (future, ["first", "past"])


@pytest.mark.stores("memory")
async def test_a_naive_time_a_wild_priority_and_no_queues_are_refused(app):
    record, _ = recorder(app)
    for bad in [{"at": datetime.now(UTC).replace(tzinfo=None)}, {"priority": 101}, {"delay": -1}]:
        with pytest.raises(ConfigurationError):
            record.options(**bad)
    for queues in [[], {}, {"a": 0}]:
        with pytest.raises(ConfigurationError):
            Worker(app, queues=queues)


@shared_stores
async def test_an_idle_worker_and_a_waiting_caller_are_woken_without_a_safety_poll(make_app):
    consumer, producer = make_app(), make_app()
    recorder(consumer)
    async with Worker(consumer):
        await live_workers(producer.queue(), 1)
        began = time.monotonic()
        for number in range(4):
            job = await producer.enqueue("record", {"value": number})
            assert await job.result(WAIT) == number
        # Each trip would take three seconds or more if either side had to poll for it.
        assert time.monotonic() - began < 8


async def test_a_busy_worker_does_not_strand_a_job_that_another_could_run(app):
    gate = Gate(app)
    async with Worker(app, concurrency=1), Worker(app, concurrency=1), Worker(app, concurrency=1):
        await live_workers(app.queue(), 3)
        began = time.monotonic()
        await app.enqueue_many(gate.task.call(number) for number in range(3))
        await gate.holds(3)
        gate.open()
        assert time.monotonic() - began < 4


async def test_queues_take_turns_however_deep_they_are(app):
    record, ran = recorder(app)
    await fill(app, record, deep=30, middle=4, shallow=2)
    await drain(app, queues=["deep", "empty", "middle", "shallow"])
    assert set(ran[:3]) == {"deep", "middle", "shallow"}
    assert ran[3:6] == ran[:3]
    assert sorted(ran[6:10]) == ["deep", "deep", "middle", "middle"]
    assert len(ran) == 36


async def test_a_ready_job_waits_for_one_job_of_each_other_queue_under_constant_feed(app):
    record, ran = recorder(app, queue="quiet")

    @app.task
    async def feed(queue: str) -> None:
        ran.append(queue)
        if len(ran) % 10 == 1 and len(ran) < 40:
            await record.enqueue("quiet")
            marks.append(len(ran))
        if len(ran) < 50:
            await feed.options(queue=queue).enqueue(queue)

    marks = []
    await app.enqueue_many(feed.options(queue=queue).call(queue) for queue in "ab" * 5)
    await drain(app, queues=["a", "b", "quiet"])

    assert len(marks) == 4
    assert all("quiet" in ran[mark : mark + 3] for mark in marks), ran


async def test_the_free_slots_of_one_batch_are_dealt_across_the_queues(app):
    gate = Gate(app)
    await app.enqueue_many(
        gate.task.options(queue=queue).call(f"{queue}{n}") for queue in "abc" for n in range(20)
    )
    async with Worker(app, queues=["a", "b", "c"], concurrency=9, grace=0):
        await gate.holds(9)
        assert sorted(value[0] for value in gate.running) == list("aaabbbccc")


async def test_one_queue_gets_every_slot_when_the_others_are_empty(app):
    gate = Gate(app)
    await app.enqueue_many(gate.task.options(queue="b").call(n) for n in range(20))
    async with Worker(app, queues={"a": 5, "b": 1, "c": 5}, concurrency=9, grace=0):
        await gate.holds(9)
        assert await app.queue("b").counts() == counts(active=9, waiting=11)


async def test_weights_share_turns_smoothly(app):
    record, ran = recorder(app)
    await fill(app, record, mail=30, bulk=30)
    await drain(app, queues={"mail": 3, "bulk": 1})
    assert all(ran[start : start + 4].count("bulk") == 1 for start in range(36)), ran


async def test_a_high_priority_in_one_queue_does_not_starve_another(app):
    record, ran = recorder(app)
    await app.enqueue_many(record.options(queue="a", priority=100).call("a") for _ in range(9))
    await record.options(queue="b", priority=-100).enqueue("b")
    await drain(app, queues=["a", "b"])
    assert "b" in ran[:2]


@pytest.mark.slow
async def test_twenty_workers_of_one_job_each_starve_neither_queue(app, monkeypatch):
    monkeypatch.setattr("asyncqueue.worker.rotation.random", random.Random(1))
    record, ran = recorder(app)
    await fill(app, record, first=25, second=25)
    async with app, asyncio.timeout(3 * WAIT):
        for _ in range(20):
            await Worker(app, queues=["first", "second"], max_tasks=1).run()

    assert len(ran) == 20
    assert set(ran) == {"first", "second"}
    assert [info.attempts async for info in app.queue("first").jobs("waiting")] == [0] * (
        25 - ran.count("first")
    )


async def test_a_worker_leaves_other_queues_and_distant_jobs_alone(app):
    record, ran = recorder(app, queue="mine")
    await record.enqueue("mine")
    await record.options(queue="theirs").enqueue("theirs")
    await record.options(delay=HOUR).enqueue("distant")
    await drain(app)
    assert ran == ["mine"]
