"""`on_failure` hooks, and what the log says of final failures."""

import asyncio

import pytest
from structlog.testing import capture_logs

from asyncqueue import App, Fail, JobInfo, Retry, Worker, current_job
from asyncqueue.api.app import state_of
from tests.support.jobs import ONCE, Gate, counts, crash_with, drain, reaches, skip_ahead

one_store = pytest.mark.stores("memory")


def listen(app):
    heard = []

    @app.on_failure
    async def alert(job: JobInfo) -> None:
        heard.append(job)

    return heard


async def test_the_hook_runs_once_for_every_way_of_failing(app):
    heard = listen(app)

    @app.task(name="work", retry=ONCE, timeout=0.05)
    async def work(way: str) -> int:
        if way == "timeout":
            await asyncio.Event().wait()
        if way in ("error", "fail"):
            raise {"error": OSError, "fail": Fail}[way]("no")
        return object() if way == "result" else 1

    expired = await work.enqueue("crash")
    await crash_with(app, expired)
    jobs = {way: await work.enqueue(way) for way in ["error", "fail", "timeout", "result", "good"]}
    stranger = App(state_of(app).client.backend)
    misfit = await stranger.enqueue("work", {"way": 1})

    with capture_logs() as lines:
        await drain(app)

    expected = {
        expired.id: "LockExpired",
        jobs["error"].id: "OSError",
        jobs["fail"].id: "Fail",
        jobs["timeout"].id: "TimeoutError",
        jobs["result"].id: "InvalidResult",
        misfit.id: "InvalidArguments",
    }
    assert sorted((info.id, info.error.type) for info in heard) == sorted(expected.items())
    failures = [line for line in lines if line["log_level"] == "error"]
    assert sorted(line["job_id"] for line in failures) == sorted(expected)
    assert await app.queue().counts() == counts(failed=6, completed=7)


@one_store
async def test_the_hook_runs_for_a_task_that_no_worker_has(app):
    heard = listen(app)
    job = await app.enqueue("gone")
    await drain(app, queues=["default"])
    skip_ahead(app, 3601)
    await drain(app, queues=["default"])
    assert [(info.id, info.error.type) for info in heard] == [(job.id, "UnknownTask")]


async def test_the_hook_gets_a_snapshot_that_outlasts_the_job(app):
    heard = listen(app)

    @app.task(retry=Retry(attempts=2, base=0), queue="mail")
    async def send(to: str) -> None:
        await current_job().progress(0.5, "half")
        raise OSError(f"try {current_job().attempt}")

    job = await send.options(group="g", headers={"user": "7"}).enqueue("ann")
    await drain(app, max_tasks=2)
    stored = await job.info()
    [pending] = [info async for info in app.queue("mail").jobs("waiting")]
    assert await job.delete()

    await drain(app)

    [info] = heard
    assert (pending.group, pending.headers) == (None, {"user": "7"})
    for field in ["id", "queue", "task", "state", "group", "attempts", "arguments", "progress"]:
        assert getattr(info, field) == getattr(stored, field)
    assert [(e.attempt, e.message, e.traceback) for e in info.errors] == [
        (e.attempt, e.message, e.traceback) for e in stored.errors
    ]


@one_store
async def test_a_tasks_hook_hears_only_of_that_task_and_a_failing_hook_calls_none(app):
    heard, tries = listen(app), []

    @app.task(retry=ONCE)
    async def mine() -> None:
        raise OSError

    @app.task(retry=ONCE)
    async def other() -> None:
        raise OSError

    @mine.on_failure
    def broken(job: JobInfo) -> None:
        tries.append(job.task)
        raise ConnectionError

    await app.enqueue_many([mine.call(), other.call()])
    for _ in range(6):
        await drain(app)
        skip_ahead(app, 60)

    assert tries == [mine.name] * 5
    assert sorted(info.task for info in heard) == [mine.name, other.name]
    assert (await app.queue().counts())["failed"] == 3


async def test_no_hook_runs_for_a_failure_that_the_store_rejects(app):
    heard = listen(app)

    @app.task(retry=ONCE)
    async def late() -> None:
        await job.cancel()
        raise OSError

    job = await late.enqueue()
    await drain(app)
    assert (heard, await app.queue().counts()) == ([], counts(cancelled=1))


@one_store
async def test_no_hook_runs_for_a_job_that_is_handed_back(app):
    heard, gate = listen(app), Gate(app, retry=ONCE)
    job = await gate.task.enqueue()
    async with Worker(app, grace=0):
        await gate.holds(1)
    await reaches(job, "waiting")
    assert (heard, await app.queue().counts()) == ([], counts(waiting=1))
