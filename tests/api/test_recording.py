"""What a workflow's own code asks of the library is recorded, or refused."""

import inspect

import pytest

from asyncqueue import App, ConfigurationError, Cron, Job, JobNotFound, Limit, Queue, Worker
from asyncqueue.workflows import Signal
from tests.support.jobs import HOUR, ONCE, WAIT, drain, reaches, recorder

pytestmark = pytest.mark.stores("memory")
go = Signal[None]("go")


async def test_a_replay_gets_the_first_answers_and_repeats_no_change(app):
    record, _ = recorder(app, queue="idle")
    idle, answers = app.queue("idle"), []
    await record.options(id="7").enqueue(1)
    await record.options(id="8", sequence="s").enqueue(1)
    await app.schedule("nightly", Cron("0 3 * * *", tz="Asia/Tokyo"), record.call(1))
    await idle.set_limits(limit=Limit(concurrency=2, rate="5/s"))

    @app.workflow
    async def inspector() -> None:
        job = record.job("7")
        seen = [
            await job.info(),
            await job.steps(),
            await idle.counts(),
            await idle.info(),
            await idle.sequence("s"),
            [each async for each in idle.jobs("waiting")],
            [each.name for each in await app.queues()],
            await app.schedules(),
            await app.workers(),
            await job.cancel(),
            (moved := await idle.move("other")),
            moved.skipped,
            await app.unschedule("nightly"),
            await idle.pause(duration=HOUR),
        ]
        with pytest.raises(JobNotFound) as missing:
            await record.job("later").info()
        answers.append([*seen, str(missing.value)])
        await go.wait()

    job = await inspector.enqueue()
    async with Worker(app, queues=["default"]):
        await reaches(job, "scheduled")
        await idle.resume()
        await record.options(id="later").enqueue(1)
        await go.send(job, None)
        await job.result(WAIT)

    first, replayed = answers
    assert first == replayed
    assert (first[0].state, first[7][0].cron) == ("waiting", Cron("0 3 * * *", tz="Asia/Tokyo"))
    assert first[9:13] == [True, 1, {"in a sequence": 1}, True]
    assert not (await idle.info()).paused


@pytest.mark.parametrize("name", ["watch", "replay", "result_sync", "enqueue_sync"])
async def test_a_call_that_cannot_be_recorded_is_refused(app, name):
    record, _ = recorder(app)
    calls = {
        "watch": lambda job: anext(job.watch()),
        "replay": Job.replay,
        "result_sync": Job.result_sync,
        "enqueue_sync": lambda job: record.enqueue_sync(1),
    }

    @app.workflow(retry=ONCE)
    async def careless() -> None:
        await calls[name](record.job("7"))

    job = await careless.enqueue()
    await drain(app)
    error = (await job.info()).error
    assert (error.type, f"{name}()" in error.message) == ("NotDurable", True)


def test_every_awaited_method_of_a_handle_is_recorded_or_has_its_own_way():
    own_way = {"enqueue", "enqueue_many", "queues", "result", "replay"}
    unrecorded = [
        method.__qualname__
        for handle in (App, Queue, Job)
        for name, method in inspect.getmembers(handle, inspect.iscoroutinefunction)
        if not name.startswith("_") and name not in own_way and not hasattr(method, "__wrapped__")
    ]
    assert unrecorded == []


async def test_a_blocking_wait_on_a_workers_event_loop_is_refused(app):
    record, _ = recorder(app)
    async with Worker(app):
        done, later = await record.enqueue(1), await record.options(delay=HOUR).enqueue(2)
        await done.result(WAIT)
        assert done.result_sync() == 1
        with pytest.raises(ConfigurationError, match=r"await job\.result"):
            later.result_sync(WAIT)
