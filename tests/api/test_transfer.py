"""Moving jobs to another queue, and copying them to another store."""

import asyncio
from dataclasses import replace

import pytest

from asyncqueue import (
    STATES,
    App,
    ConfigurationError,
    Cron,
    JobNotFound,
    Limit,
    Worker,
)
from asyncqueue.api.app import state_of
from asyncqueue.stores.contract.journal import Append, JournalRead, Trim
from asyncqueue.workflows import Signal, step
from tests.api.test_bulk import Order, ids, shop
from tests.support import eventually
from tests.support.jobs import HOUR, WAIT, Gate, counts, drain, live_workers, recorder


async def populate(app, waiting=3):
    """Jobs in every state but active."""
    ship = shop(app)
    await ship.options(id="completed").enqueue(Order(id=1))
    await ship.options(id="failed").enqueue(Order(id=2), "on purpose")
    await drain(app)
    await (await ship.options(id="cancelled").enqueue(Order(id=3))).cancel()
    await ship.options(id="scheduled", delay=HOUR, headers={"a": "b"}).enqueue(Order(id=4))
    await app.enqueue_many(
        ship.options(group="g" if n % 2 else None, priority=n % 3).call(
            Order(id=n), "é" * 900 * (n % 3)
        )
        for n in range(waiting)
    )
    return ship


async def snapshot(queue):
    """Every job whole, in the order of its state."""
    listed = [job async for job in queue.jobs()]
    infos = await asyncio.gather(*(queue.job(job.id).info() for job in listed))
    return [replace(info, queue="", since=None) for info in infos]


async def test_a_move_keeps_everything_about_a_job(app):
    await populate(app, waiting=12)
    before = await snapshot(app.queue())

    moved = await app.queue().move("slow")

    assert (moved, moved.skipped) == (16, {})
    assert await snapshot(app.queue("slow")) == before
    assert await app.queue().counts() == counts()


async def test_a_move_skips_and_reports_jobs_whose_address_matters(app):
    gate = Gate(app)

    @app.workflow
    async def workflow() -> None: ...

    async with Worker(app, concurrency=1, queues=["default"], grace=0):
        await gate.task.enqueue()
        await gate.holds(1)
        await gate.task.options(key="k").enqueue()
        await workflow.enqueue()
        await gate.task.options(id="taken").enqueue(1)
        await gate.task.options(id="taken", queue="slow").enqueue(2)
        await gate.task.enqueue()

        moved = await app.queue().move(app.queue("slow"))

        assert await app.queue().counts() == counts(waiting=3, active=1)
    assert moved == 1
    assert sorted(moved.skipped) == [
        "a workflow or its child",
        "active",
        "keyed",
        "the id is taken",
    ]
    assert (await app.queue("slow").job("taken").info()).arguments == {"value": 2}


class Died(BaseException):
    pass


def die_after(monkeypatch, app, verb, calls):
    """The process dies just after the store has carried out this verb for the n-th time."""
    store = state_of(app).client.session().store
    real, made = getattr(store, verb), []

    async def dying(*args, **kwargs):
        made.append(await real(*args, **kwargs))
        if len(made) == calls:
            raise Died
        return made[-1]

    monkeypatch.setattr(store, verb, dying)


async def test_a_move_that_dies_half_way_loses_and_doubles_nothing(app, monkeypatch):
    await populate(app, waiting=120)
    before = await snapshot(app.queue())
    die_after(monkeypatch, app, "move", 3)

    with pytest.raises(Died):
        await app.queue().move("slow")
    assert not {*await ids(app.queue())} & {*await ids(app.queue("slow"))}
    await app.queue().move("slow")

    assert await snapshot(app.queue("slow")) == before
    assert await app.queue().counts() == counts()


@pytest.mark.stores("memory", "redis")
async def test_a_move_that_is_run_again_after_its_jobs_are_gone_brings_none_back(app, monkeypatch):
    record, ran = recorder(app, keep=0)
    await app.enqueue_many(record.call(n) for n in range(150))
    die_after(monkeypatch, app, "move", 2)
    with pytest.raises(Died):
        await app.queue().move("slow")
    await drain(app, queues=["slow"], concurrency=50)
    await app.prune()

    await app.queue().move("slow")
    await drain(app, queues=["slow", "default"], concurrency=50)
    assert sorted(ran) == list(range(150))


async def test_a_move_beside_a_producer_of_the_same_ids_loses_no_job(app):
    def calls(queue, origin):
        return [app.call("job", {"origin": origin}, id=str(n), queue=queue) for n in range(300)]

    async def produce():
        rivals = zip(calls("b", "rival"), calls("default", "rival"), strict=True)
        both = [call for pair in rivals for call in pair]
        for start in range(0, len(both), 50):
            await app.enqueue_many(both[start : start + 50])

    await app.enqueue_many(calls("default", "first"))
    moved, _ = await asyncio.gather(app.queue().move("b"), produce())

    arrived = await ids(app.queue("b"), where={"origin": "first"})
    stayed = await ids(app.queue(), where={"origin": "first"})
    assert sorted(map(int, arrived + stayed)) == list(range(300))
    assert (moved, sum(moved.skipped.values())) == (len(arrived), len(stayed))


async def test_jobs_that_are_moved_twice_beside_workers_are_in_one_queue(app):
    await app.queue().pause()
    async with Worker(app, queues=["default"]), Worker(app, queues=["default"]):
        for _ in range(5):
            await app.enqueue_many(app.call("job") for _ in range(20))
            assert await app.queue().move("b") == await app.queue("b").move("c") == 20
    assert [(await app.queue(name).counts())["waiting"] for name in ("default", "b", "c")] == [
        0,
        0,
        100,
    ]


async def test_a_handle_follows_its_job_to_another_queue(app):
    record, _ = recorder(app)
    generated, chosen = await record.enqueue(1), await record.options(id="7").enqueue(2)
    await record.options(id="7", queue="another").enqueue("another job")
    waiting = asyncio.create_task(generated.result(WAIT))
    await eventually(lambda: state_of(app).client.session().watchers.count)

    await app.queue().move("slow")
    await drain(app, queues=["slow", "another"])

    assert (await waiting, await chosen.result(0), chosen.queue) == (1, 2, "slow")
    assert await record.job(generated.id).result(0) == 1
    for unseen in (record.job("7"), app.queue().job(generated.id)):
        with pytest.raises(JobNotFound):
            await unseen.info()


@pytest.mark.parametrize("inward", [True, False], ids=["from-sqlite", "to-sqlite"])
async def test_a_copy_that_dies_half_way_and_is_run_again_keeps_everything(
    app, tmp_path, monkeypatch, inward
):
    other = App(f"sqlite:///{tmp_path}/other.db")
    source, target = (other, app) if inward else (app, other)
    async with other, app:
        ship = await populate(source, waiting=12)
        await ship.options(key="k", debounce=HOUR, expires=2 * HOUR).enqueue(Order(id=5))
        await source.schedule("nightly", Cron("0 3 * * *"), ship.call(Order(id=6)))
        await source.queue().set_limits(group_limit=Limit(concurrency=2))
        await source.queue().pause()
        die_after(monkeypatch, target, "restore", 2)

        with pytest.raises(Died):
            await source.copy_to(target)
        assert await source.copy_to(target) == 17

        assert await snapshot(target.queue()) == await snapshot(source.queue())
        assert await target.schedules() == await source.schedules()
        info = await target.queue().info()
        assert (info.paused, info.group_limit) == (True, Limit(concurrency=2))
        assert not (await shop(target).options(key="k").enqueue(Order(id=7))).created


async def test_a_copied_workflow_carries_on_where_it_was(app):
    approved, charges = Signal[int]("approved"), []

    @step
    async def charge() -> int:
        charges.append(1)
        return 40

    async def fulfil() -> int:
        return await charge() + await approved.wait()

    async with App("memory://") as source:
        job = await source.workflow(fulfil).enqueue()
        await drain(source)
        copied = app.workflow(fulfil).job(job.id)
        await source.copy_to(app)
        assert await copied.steps() == await job.steps()

    await approved.send(copied, 2)
    async with Worker(app):
        assert (await copied.result(WAIT), charges) == (42, [1])


@pytest.mark.parametrize("inward", [True, False], ids=["from-memory", "to-memory"])
async def test_a_copy_keeps_the_positions_and_the_order_of_a_trimmed_journal(app, inward):
    async def journal(app):
        reads = [JournalRead("job", topic) for topic in ("a", "b", "emptied")]
        return (await state_of(app).client.session().store.read_journal("default", reads))[1]

    async with App("memory://") as other, app:
        source, target = (other, app) if inward else (app, other)
        await source.enqueue("anything", id="job")
        topics = ["emptied", *"babab"]
        writes = [Append("job", topic, str(n), b"%d" % n) for n, topic in enumerate(topics)]
        trims = [Trim("job", "b", 2), Trim("job", "emptied", 1)]
        await state_of(source).client.session().store.append("default", [*writes, *trims])

        for _ in range(2):
            await source.copy_to(target)
        assert [(page.first, page.total) for page in await journal(target)] == [
            (0, 2),
            (2, 3),
            (1, 1),
        ]
        assert await journal(target) == await journal(source)


async def test_a_copy_is_refused_beside_a_live_worker_and_onto_itself(app):
    await recorder(app)[0].options(delay=HOUR).enqueue(1)
    async with App("memory://") as other, Worker(app):
        await live_workers(app.queue(), 1)
        for source, target in [(app, other), (other, app)]:
            with pytest.raises(ConfigurationError, match="live workers"):
                await source.copy_to(target)
        with pytest.raises(ConfigurationError, match="another store"):
            await app.copy_to(app)
        assert await other.queue().counts() == dict.fromkeys(STATES, 0)
