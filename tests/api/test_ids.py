"""Ids, queue names and de-duplication."""

import asyncio
import sqlite3
from contextlib import closing
from functools import partial

import pytest

from asyncqueue import App, ConfigurationError, Fail, IdConflict, JobNotFound, Worker, current_job
from asyncqueue.durable.control import access
from asyncqueue.testing import Harness
from asyncqueue.workflows import Signal, gather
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
    async def broken(value: str = "") -> None:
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
            task = app.tasks[before.task].options(id=job.id, queue=job.queue, priority=9)
            again = await task.enqueue("second")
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


async def test_another_task_cannot_be_enqueued_under_an_id_that_is_in_use(app):
    charge, _ = recorder(app, name="charge")
    ship, shipped = recorder(app, name="ship")
    job = await charge.options(id="order-7").enqueue("charged")
    ways = [
        lambda: ship.options(id="order-7").enqueue(1),
        lambda: asyncio.to_thread(ship.options(id="order-7").enqueue_sync, 1),
        lambda: app.enqueue("unknown", id="order-7"),
        lambda: app.enqueue_many([ship.options(id="order-7").call(1)]),
    ]
    for _ in ("waiting", "completed"):
        for enqueue in ways:
            with pytest.raises(IdConflict, match=r"'order-7'.*a job of charge\(\)"):
                await enqueue()
        await drain(app)
    assert (await job.result(0), shipped) == ("charged", [])

    await job.delete()
    assert (await ship.options(id="order-7").enqueue(1)).created


@pytest.mark.stores("memory", "redis")
async def test_a_conflict_among_concurrent_enqueues_refuses_only_its_own(app):
    await app.enqueue("charge", id="2")
    enqueues = [app.enqueue("ship", id=str(n)) for n in range(4)]
    answers = await asyncio.gather(*enqueues, return_exceptions=True)
    assert [isinstance(answer, IdConflict) for answer in answers] == [False, False, True, False]


@pytest.mark.stores("memory", "redis")
async def test_enqueue_many_adds_the_other_jobs_and_then_reports_a_conflict(app):
    await app.enqueue("charge", id="1")
    with pytest.raises(IdConflict, match="1 refused for this reason, 599 enqueued"):
        await app.enqueue_many(app.call("ship", id=str(n)) for n in range(600))
    assert await app.queue().counts() == counts(waiting=600)


@pytest.mark.stores("memory")
async def test_enqueue_many_adds_nothing_if_two_of_its_tasks_share_an_id(app):
    with pytest.raises(IdConflict):
        await app.enqueue_many(app.call(task, id="7") for task in ("charge", "ship"))
    assert await app.queues() == []


@pytest.mark.stores("sqlite")
async def test_a_conflict_in_a_transaction_is_raised_there(app, tmp_path):
    await app.enqueue("charge", id="7")
    with closing(sqlite3.connect(tmp_path / "jobs.db", isolation_level=None)) as tx:
        tx.execute("BEGIN IMMEDIATE")
        with pytest.raises(IdConflict):
            app.enqueue_sync("ship", id="7", tx=tx)


@pytest.mark.parametrize("origin", ["job()", "an enqueue before the id was taken again"])
@pytest.mark.stores("memory", "redis")
async def test_a_tasks_handle_never_reaches_another_tasks_job(app, origin):
    greet, _ = recorder(app, name="greet")
    handle = greet.job("7")
    if origin != "job()":
        handle = await greet.options(id="7").enqueue(1)
        await handle.delete()
    theirs = await app.enqueue("charge", id="7", delay=HOUR)

    for call in (
        handle.info,
        handle.result,
        lambda: handle.result(0),
        lambda: asyncio.to_thread(handle.result_sync, WAIT),
        lambda: anext(handle.watch()),
        handle.steps,
        handle.replay,
        handle.cancel,
        handle.retry,
        handle.skip,
    ):
        with pytest.raises(JobNotFound, match=r"belongs to a job of charge\(\)"):
            await call()
    assert not await handle.delete()
    assert (await theirs.info()).state == (await app.queue().job("7").info()).state == "scheduled"


@pytest.mark.parametrize("action", ["cancel", "delete", "retry", "cancel_jobs"])
async def test_an_id_that_another_task_takes_during_an_action_is_spared(action, monkeypatch):
    app, change = App(), access.change
    greet, _ = recorder(app, name="greet")

    async def take_the_id_first(client, queue, asked):
        if asked.ids:
            monkeypatch.undo()
            await handle.delete()
            await app.enqueue("charge", id="7", delay=HOUR)
        return await change(client, queue, asked)

    with Harness(app):  # whose clock stands still, so that times don't tell the two jobs apart
        handle = await greet.options(id="7", delay=HOUR).enqueue(1)
        monkeypatch.setattr(access, "change", take_the_id_first)
        bulk = partial(app.queue().cancel_jobs, task="greet")
        assert not await getattr(handle, action, bulk)()
        assert (await app.queue().job("7").info()).state == "scheduled"


@pytest.mark.stores("memory")
async def test_ids_belong_to_one_task_in_workflows_and_signals_too(app):
    charge, _ = recorder(app, name="charge")
    ship, shipped = recorder(app, name="ship")

    @app.workflow
    async def fulfil() -> None:
        with pytest.raises(IdConflict):
            await ship.options(id="7").enqueue(1)
        with pytest.raises(IdConflict):
            await gather([ship.options(id="7").call(1)])
        with pytest.raises(JobNotFound):
            await ship.job("7").result()

    @app.workflow
    async def other() -> None: ...

    await other.options(id="8", delay=HOUR).enqueue()
    with pytest.raises(JobNotFound):
        await Signal[int]("paid").send(fulfil.job("8"), 1)
    with pytest.raises(IdConflict):
        await Signal[int]("paid").send(fulfil.options(id="8").call(), 1)

    await charge.options(id="7").enqueue("charged")
    async with Worker(app):
        await (await fulfil.enqueue()).result(WAIT)
    assert shipped == []
