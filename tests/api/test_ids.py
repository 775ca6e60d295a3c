"""Ids, queue names and de-duplication."""

import asyncio

import pytest

from asyncqueue import ConfigurationError, Fail, JobNotFound, Worker, current_job
from tests.support.jobs import HOUR, WAIT, Gate, counts, drain, recorder, shared_stores

AWKWARD = [
    *("1", "007", "7", "1.0", "a:b", "{x}", "{}", "a}b", "A", "a", "a ", " a", " "),
    *("é", "e", "e\u0301", "ß", "ss", "😀", "😁", "%", "_", "*", "\\", "'", '"', "a,b", "null"),
    *("😀" * 255, "😀" * 254 + "😁"),
]


async def test_awkward_ids_stay_distinct_and_intact(app):
    @app.task
    async def own_id(number: int) -> tuple[str, int]:
        return current_job().id, number

    calls = [own_id.options(id=id).call(number) for number, id in enumerate(AWKWARD)]
    assert all(job.created for job in await app.enqueue_many(calls))
    assert [info.id async for info in app.queue().jobs("waiting")] == AWKWARD

    await drain(app, concurrency=10)

    for number, id in enumerate(AWKWARD):
        assert await own_id.job(id).result(0) == (id, number)


async def test_awkward_queue_names_stay_distinct_and_intact(app):
    @app.task
    async def own_queue() -> str:
        return current_job().queue

    jobs = [await own_queue.options(queue=name, id="job").enqueue() for name in AWKWARD]
    assert all(job.created for job in jobs)
    assert [queue.name for queue in await app.queues()] == sorted([*AWKWARD, "default"])

    await drain(app, queues=AWKWARD, concurrency=50)

    assert [await job.result(0) for job in jobs] == AWKWARD


async def test_awkward_groups_and_task_names_stay_intact(app):
    for name in AWKWARD:
        await app.enqueue(name, group=name)
    listed = [(info.task, info.group) async for info in app.queue().jobs("waiting")]
    assert sorted(listed) == sorted((name, name) for name in AWKWARD)
    assert [info.task async for info in app.queue().jobs("waiting", task="a")] == ["a"]


async def test_a_colon_cannot_move_between_a_queue_and_an_id(app):
    record, _ = recorder(app)
    first = await record.options(queue="a:b", id="c").enqueue(1)
    second = await record.options(queue="a", id="b:c").enqueue(2)
    await drain(app, queues=["a:b", "a"])
    assert (await first.result(0), await second.result(0)) == (1, 2)


@pytest.mark.parametrize("bad", ["", "x" * 256, "a\nb", "a\0b", 7], ids=range(5))
@pytest.mark.stores("memory")
async def test_a_name_that_is_not_short_printable_text_is_refused(app, bad):
    for option in ["id", "queue", "group"]:
        with pytest.raises(ConfigurationError, match="printable text"):
            await app.enqueue("task", **{option: bad})
    assert await app.queues() == []


async def test_enqueueing_an_existing_id_changes_nothing_in_any_state(app):
    record, ran = recorder(app)
    gate = Gate(app, queue="held")

    @app.task
    async def broken() -> None:
        raise Fail("no")

    jobs = {
        "completed": await record.options(id="1").enqueue("first"),
        "failed": await broken.options(id="2").enqueue(),
        "cancelled": await record.options(id="3").enqueue(0),
        "scheduled": await record.options(id="4", delay=HOUR).enqueue(0),
        "active": await gate.task.options(id="5").enqueue(),
    }
    await jobs["cancelled"].cancel()
    await drain(app, queues=["default"])
    jobs["waiting"] = await record.options(id="6").enqueue(0)

    async with Worker(app, queues=["held"], grace=0):
        await gate.holds(1)
        for state, job in jobs.items():
            before = await job.info()
            again = await record.options(id=job.id, queue=job.queue, priority=9).enqueue("second")
            assert (job.created, again.created, before.state) == (True, False, state)
            assert await job.info() == before

    assert await record.job("1").result(0) == "first"
    assert ran == ["first"]


async def test_the_first_of_two_equal_ids_in_a_batch_wins(app):
    record, ran = recorder(app)
    call = record.options(id="same").call(1)
    jobs = await app.enqueue_many([call, record.options(id="same").call(2), call])
    await drain(app)
    assert ([job.created for job in jobs], ran) == ([True, False, False], [1])


async def test_a_deleted_id_can_be_used_again_and_runs_once(app):
    record, ran = recorder(app)
    old = await record.options(id="job").enqueue("old")
    await record.enqueue("between")
    await old.delete()
    assert (await record.options(id="job").enqueue("new")).created
    await drain(app)
    assert ran == ["between", "new"]


async def test_a_hundred_tasks_racing_one_id_make_one_job(app):
    record, _ = recorder(app)
    jobs = await asyncio.gather(*(record.options(id="race").enqueue(n) for n in range(100)))
    (winner,) = [number for number, job in enumerate(jobs) if job.created]
    assert await app.queue().counts() == counts(waiting=1)
    assert (await jobs[0].info()).arguments == {"value": winner}


@shared_stores
async def test_producers_with_their_own_connections_racing_ids_make_one_job_each(make_app):
    apps = [make_app(store_timeout=WAIT) for _ in range(10)]
    await asyncio.gather(*(app.queue().counts() for app in apps))
    for id in "abc":
        jobs = await asyncio.gather(*(app.enqueue("t", id=id) for app in apps * 10))
        assert sum(job.created for job in jobs) == 1
    assert await apps[0].queue().counts() == counts(waiting=3)


@shared_stores
@pytest.mark.parametrize("ends", [("", ":q"), ("-a", "_a"), ("a", "A")], ids=" ".join)
async def test_prefixes_keep_apps_apart(make_app, prefix, ends):
    mine, theirs = (make_app(prefix=prefix + end) for end in ends)
    await mine.enqueue("t", id="job", queue="q")
    assert await theirs.queues() == []
    with pytest.raises(JobNotFound):
        await theirs.queue("q").job("job").info()
    assert (await theirs.enqueue("t", id="job", queue="q")).created
