"""What a worker records of each task, and of itself."""

import asyncio

import pytest

from asyncqueue import Retry, Snooze, Worker, current_job
from asyncqueue.api.app import state_of
from asyncqueue.worker import run
from tests.support import eventually
from tests.support.jobs import HOUR, drain, recorder


async def totals(app, task):
    history = await state_of(app).client.ask(lambda store: store.task_stats("default", task, 5))
    fields = ["completed", "retried", "failed", "ran", "longest"]
    return {field: sum(getattr(minute, field) for minute in history) for field in fields}


async def test_a_worker_that_stops_has_recorded_each_tasks_attempts(app):
    @app.task(name="work", retry=Retry(attempts=2, base=0))
    async def work(way: str) -> None:
        if way == "snooze":
            raise Snooze(HOUR)
        if way == "fail" or (way == "flaky" and current_job().attempt == 1):
            raise OSError
        await asyncio.sleep(0.01)

    await app.enqueue_many(work.call(way) for way in ["good", "flaky", "fail", "snooze"])
    await app.enqueue("stranger")
    await drain(app)

    counted = await totals(app, "work")
    assert (counted["completed"], counted["retried"], counted["failed"]) == (2, 2, 1)
    assert counted["ran"] > counted["longest"] >= 10_000
    assert await state_of(app).client.ask(lambda store: store.tasks_with_stats("default")) == [
        "work"
    ]


@pytest.mark.stores("memory")
async def test_a_running_worker_records_each_attempt_once(app, monkeypatch):
    monkeypatch.setattr(run, "FLUSH_PERIOD", 0.02)
    record, _ = recorder(app)

    async def completed():
        return (await totals(app, "record"))["completed"]

    async with Worker(app):
        for number in (1, 2):
            await record.enqueue(number)
            await eventually(completed, number)
    assert await completed() == 2


@pytest.mark.stores("memory")
async def test_heartbeats_do_not_grow_with_the_queues_yet_each_queue_lists_them_all(app):
    names = [f"queue-{number:03}" for number in range(100)]
    async with Worker(app, queues=names):
        state = await state_of(app).client.ask(lambda store: store.inspect(names[-1]))
        [listed] = (await app.queue(names[-1]).info()).workers
        [worker] = await app.workers()
    assert len(state.workers[0].info) < 500
    assert listed.queues == worker.queues == tuple(names)
