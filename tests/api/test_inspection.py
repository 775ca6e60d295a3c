"""Dead letters, listings, pausing, and who is running what."""

import os

import pytest

from asyncqueue import ConfigurationError, Fail, JobNotFound, Retry, Worker, current_job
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


class Deploy:
    """Two tasks that fail until `fixed` is set."""

    def __init__(self, app):
        self.fixed = False

        async def handle(number: int) -> int:
            if not self.fixed:
                raise Fail("bad deploy")
            return current_job().attempt

        self.mail, self.bill = app.task(handle, name="mail"), app.task(handle, name="bill")


async def test_info_follows_a_job_through_its_life(app):
    gate = Gate(app, queue="hooks")
    job = await gate.task.options(id="job", priority=3, group="tenant").enqueue(7)

    info = await job.info()
    assert (info.id, info.queue, info.task, info.state) == ("job", "hooks", "gate", "waiting")
    assert (info.priority, info.group, info.arguments) == (3, "tenant", {"value": 7})
    assert (info.attempts, info.started_at, info.finished_at, info.worker) == (0, None, None, None)

    async with Worker(app):
        assert (await reaches(job, "active", attempts=1, finished_at=None)).worker
        gate.open()
        info = await reaches(app.queue("hooks").job("job"), "completed", result=7, worker=None)
    assert info.enqueued_at == info.run_at <= info.started_at <= info.finished_at


async def test_an_unknown_job_is_not_found(app):
    job = app.queue().job("nobody")
    for action in [job.info, job.result, job.cancel, job.retry]:
        with pytest.raises(JobNotFound, match="nobody"):
            await action()
    assert not await job.delete()


async def test_a_retried_dead_letter_gets_fresh_attempts_and_keeps_its_history(app):
    @app.task(retry=Retry(attempts=2, base=0))
    async def broken() -> None:
        raise OSError

    job = await broken.enqueue()
    await drain(app)

    assert [await job.retry(), await job.retry()] == [True, False]
    await reaches(job, "waiting", attempts=0, finished_at=None)
    await drain(app)
    assert [error.attempt for error in (await job.info()).errors] == [1, 2, 1, 2]


async def test_a_completed_job_is_neither_retried_nor_cancelled(app):
    record, _ = recorder(app)
    job = await record.enqueue(1)
    await drain(app)
    assert [await job.retry(), await job.cancel(), await job.result(0)] == [False, False, 1]


@pytest.mark.slow
async def test_dead_letters_are_listed_and_replayed_by_task_or_all_at_once(app):
    deploy, queue = Deploy(app), app.queue()
    jobs = await app.enqueue_many(
        (deploy.mail if n % 10 else deploy.bill).call(n) for n in range(600)
    )
    await drain(app, concurrency=100)

    failed = [info async for info in queue.jobs("failed")]
    assert sorted(info.id for info in failed) == sorted(job.id for job in jobs)
    assert {info.error.message for info in failed} == {"bad deploy"}
    assert [info.task async for info in queue.jobs("failed", task="bill")] == ["bill"] * 60

    deploy.fixed = True
    assert await queue.retry_failed(task="bill") == 60
    assert await queue.retry_failed() == 540
    await drain(app, concurrency=100)
    assert await queue.counts() == counts(completed=600)
    assert await jobs[-1].result(0) == 1


@pytest.mark.slow
async def test_replaying_dead_letters_that_fail_again_at_once_comes_to_an_end(app):
    deploy = Deploy(app)
    await app.enqueue_many(deploy.mail.call(n) for n in range(520))
    await drain(app, concurrency=100)
    async with Worker(app, concurrency=100):
        assert await app.queue().retry_failed() == 520


async def test_pages_follow_one_another(app):
    record, _ = recorder(app)
    jobs = await app.enqueue_many(record.call(number) for number in range(7))

    pages = [await app.queue().page("waiting", limit=3)]
    while pages[-1].cursor:
        pages.append(await app.queue().page("waiting", limit=3, cursor=pages[-1].cursor))

    assert [len(page.jobs) for page in pages[:3]] == [3, 3, 1]
    assert [info.id for page in pages for info in page.jobs] == [job.id for job in jobs]


async def test_purge_empties_one_state_of_one_queue(app):
    deploy, queue = Deploy(app), app.queue()
    await deploy.mail.enqueue(0)
    await drain(app)
    await deploy.mail.options(delay=HOUR).enqueue(0)
    await deploy.mail.options(queue="other").enqueue(0)
    await deploy.bill.enqueue(0)
    await app.enqueue_many(deploy.mail.options(priority=n % 3).call(n) for n in range(600))
    assert len([info async for info in queue.jobs()]) == 603

    assert await queue.purge("waiting", task="bill") == 1
    assert await queue.purge("waiting") == 600
    assert await queue.counts() == counts(failed=1, scheduled=1)
    assert [await queue.purge("failed"), await queue.purge("scheduled")] == [1, 1]
    assert await queue.counts() == counts()
    assert await app.queue("other").counts() == counts(waiting=1)
    for state in ["active", "dead"]:
        with pytest.raises(ConfigurationError, match=state):
            await queue.purge(state)


async def test_pausing_stops_every_worker_and_lets_running_jobs_finish(app):
    gate, queue = Gate(app), app.queue()
    record, _ = recorder(app, queue="other")
    running = await gate.task.enqueue("running")
    async with Worker(app), Worker(app):
        await gate.holds(1)
        await queue.pause()
        held = await gate.task.enqueue("held")
        gate.open()
        await running.result(WAIT)
        await (await record.enqueue(0)).result(WAIT)
        await drain(app)
        assert ((await queue.info()).paused, gate.started) == (True, ["running"])

        await queue.resume()
        assert await held.result(WAIT) == "held"


@shared_stores
async def test_live_workers_are_listed_with_what_they_run(make_app):
    app, observer = make_app(), make_app()
    gate = Gate(app)
    job = await gate.task.options(queue="b").enqueue()

    async with Worker(app, queues=["a", "b"], concurrency=7), Worker(app, queues=["a"]):
        await live_workers(observer.queue("a"), 2)
        await gate.holds(1)
        idle, busy = sorted(await observer.workers(), key=lambda worker: len(worker.running))
        gate.open()

    assert (busy.queues, busy.concurrency, busy.pid) == (("a", "b"), 7, os.getpid())
    assert [(info.id, info.worker) for info in busy.running] == [(job.id, busy.id)]
    assert (idle.queues, idle.running) == (("a",), ())
    assert await observer.workers() == []


async def test_an_empty_cursor_starts_a_listing_and_one_that_is_not_text_is_refused(app):
    job = await app.enqueue("any")
    assert [info.id for info in (await app.queue().page("waiting", cursor="")).jobs] == [job.id]
    with pytest.raises(ConfigurationError, match="cursor"):
        await app.queue().page("waiting", cursor=5)
