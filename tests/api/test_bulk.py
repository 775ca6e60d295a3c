"""Choosing jobs, and cancelling, retrying, purging, moving and copying them."""

import asyncio
from dataclasses import replace

import pytest
from pydantic import BaseModel

from asyncqueue import STATES, App, ConfigurationError, Cron, Fail, Limit, Worker, current_job
from asyncqueue.api.app import state_of
from asyncqueue.api.selection import Selection, Selector
from asyncqueue.workflows import Signal, step
from tests.support import eventually
from tests.support.jobs import HOUR, WAIT, Gate, counts, drain, live_workers, recorder


class Order(BaseModel):
    id: int
    paid: bool = False


def shop(app):
    @app.task(name="ship")
    async def ship(order: Order, note: str = "") -> int:
        await current_job().progress(0.5)
        if note:
            raise Fail(note)
        return order.id

    return ship


async def ids(queue, *state, **filters):
    return [job.id async for job in queue.jobs(*state, **filters)]


async def test_jobs_are_chosen_by_group_argument_and_error(app):
    ship, queue = shop(app), app.queue()
    for n, note in enumerate(["No such Address", "timeout", ""]):
        await ship.options(id=f"old{n}", group="a").enqueue(Order(id=n), note)
    await drain(app)
    for n in range(4):
        await ship.options(id=f"new{n}", group="ab"[n % 2]).enqueue(Order(id=n, paid=n == 1))

    assert await ids(queue, "waiting", group="b") == ["new1", "new3"]
    assert await ids(queue, where={"order.id": 1}) == ["new1", "old1"]
    assert await ids(queue, where={"order": Order(id=1, paid=True)}) == ["new1"]
    assert await ids(queue, where={"order.paid": 1}) == []
    assert await ids(queue, where={"nothing": None}) == []
    assert await ids(queue, error="fail: no such a") == ["old0"]
    assert await ids(queue, task="ship", group="a", where={"note": "timeout"}) == ["old1"]
    assert [job.id for job in (await queue.page("waiting", group="a")).jobs] == ["new0", "new2"]

    assert await queue.retry_failed(group="b") == 0
    assert await queue.retry_failed(error="timeout") == 1
    assert await queue.purge("waiting", where={"order.id": 1}) == 2
    assert await queue.counts() == counts(waiting=3, completed=1, failed=1)


async def test_cancelling_a_group_takes_its_jobs_in_every_unfinished_state_and_no_others(app):
    gate = Gate(app)
    async with Worker(app, concurrency=1):
        await gate.task.options(group="a").enqueue("running")
        await gate.holds(1)
        await app.queue().pause()
        await app.enqueue_many(gate.task.options(group="aab"[n % 3]).call(n) for n in range(330))
        await gate.task.options(group="a", delay=HOUR).enqueue()
        groups = [(g.name, g.waiting, g.active) for g in await app.queue().groups()]

        assert await app.queue().cancel_jobs(group="a") == 222
        await eventually(lambda: gate.cancelled, ["running"])
    assert groups == [("a", 220, 1), ("b", 110, 0)]
    assert await app.queue().counts() == counts(waiting=110, cancelled=222)


async def test_a_bulk_action_leaves_alone_the_jobs_that_came_after_it_was_asked_for(app):
    record, _ = recorder(app)
    await app.enqueue_many(record.call(n) for n in range(3))
    seen = await app.queue().info()
    await eventually(lambda: is_after(app, seen.at))
    await app.enqueue_many(record.options(priority=9).call(n) for n in range(50))

    selection = Selection(
        state_of(app).client, "default", Selector(states=("waiting",), before=seen.at)
    )
    assert (await selection.count()).jobs == await selection.apply("delete") == 3
    assert {job.priority async for job in app.queue().jobs()} == {9}


async def is_after(app, moment):
    return (await app.queue().info()).at > moment


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    "filters", [{"grop": "a"}, {"group": ""}, {"error": ""}, {"where": [1]}, {"where": {"a": ...}}]
)
async def test_a_filter_that_cannot_be_meant_changes_nothing(app, filters):
    await recorder(app)[0].enqueue(1)
    with pytest.raises(ConfigurationError):
        await app.queue().cancel_jobs(**filters)
    assert await app.queue().counts() == counts(waiting=1)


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
    return [replace(info, queue="") for info in infos]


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


@pytest.mark.parametrize("verb", ["hand_over", "restore", "acknowledge"])
async def test_a_move_that_dies_half_way_loses_and_doubles_nothing(app, monkeypatch, verb):
    await populate(app, waiting=120)
    before = await snapshot(app.queue())
    die_after(monkeypatch, app, verb, 2)

    with pytest.raises(Died):
        await app.queue().move("slow")
    assert not {*await ids(app.queue())} & {*await ids(app.queue("slow"))}
    await app.queue().move("slow")

    assert await snapshot(app.queue("slow")) == before
    assert await app.queue().counts() == counts()


async def test_a_worker_finishes_a_move_that_died(app, monkeypatch):
    record, _ = recorder(app)
    await record.options(delay=HOUR).enqueue(1)
    die_after(monkeypatch, app, "hand_over", 1)
    with pytest.raises(Died):
        await app.queue().move("slow")

    async with Worker(app):
        await eventually(app.queue("slow").counts, counts(scheduled=1))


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


async def test_only_an_empty_queue_can_be_removed(app):
    job = await app.enqueue("anything", queue="old")
    assert not await app.queue("old").remove()
    await job.delete()
    assert await app.queue("old").remove()
    assert await app.queues() == []
