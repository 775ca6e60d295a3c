"""Choosing jobs, and cancelling, retrying and purging them."""

import asyncio
from functools import partial

import pytest
from pydantic import BaseModel

from asyncqueue import ConfigurationError, Fail, Snooze, Worker, current_job
from asyncqueue.api.app import state_of
from asyncqueue.api.options import Options
from asyncqueue.api.selection import Selection
from asyncqueue.api.selector import Selector
from asyncqueue.api.spec import JobSpec
from asyncqueue.stores.contract.changes import Change
from asyncqueue.workflows import sleep, step
from tests.support import eventually
from tests.support.jobs import HOUR, Gate, counts, drain, reaches, recorder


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

    selection = Selection(state_of(app), "default", Selector(states=("waiting",), before=seen.at))
    assert (await selection.count()).jobs == await selection.apply("delete") == 3
    assert {job.priority async for job in app.queue().jobs()} == {9}


async def counted(app, state):
    """An action on one state's jobs as counted now. The store's clock then moves on."""
    count = await Selection(state_of(app), "default", Selector(states=(state,))).count()
    await eventually(lambda: is_after(app, count.at))
    selection = Selection(state_of(app), "default", Selector(states=(state,), before=count.at))
    return partial(selection.apply, most=count.jobs)


@pytest.mark.stores("memory", "redis")
async def test_cancelling_the_counted_active_jobs_spares_those_that_started_later(app):
    gate = Gate(app)
    first, second = [await gate.task.enqueue(n) for n in range(2)]
    async with Worker(app, concurrency=1, grace=0):
        await reaches(first, "active")
        act = await counted(app, "active")
        await first.cancel()
        await reaches(second, "active")

        assert await act("cancel") == 0
        assert (await second.info()).state == "active"


async def test_deleting_the_counted_scheduled_jobs_spares_a_later_retry_and_a_job_moved_in(app):
    @app.task
    async def later() -> None:
        raise Snooze(HOUR)

    await later.options(id="retry").enqueue()
    await later.options(id="moved", queue="other", delay=HOUR).enqueue()
    for id in "abc":
        await later.options(id=id, delay=2 * HOUR).enqueue()
    act = await counted(app, "scheduled")
    await drain(app, queues=["default"])
    await app.queue("other").move("default")

    assert await act("delete") == 3
    assert sorted(await ids(app.queue())) == ["moved", "retry"]


async def test_a_job_that_changes_between_being_listed_and_being_deleted_is_spared(
    app, monkeypatch
):
    job = await app.enqueue("anything")
    act = await counted(app, "waiting")
    store = state_of(app).client.session().store
    change = store.change

    async def too_late(*args, **kwargs):
        await change("default", Change("cancel", [job.id]))
        await change("default", Change("retry", [job.id]))
        return await change(*args, **kwargs)

    monkeypatch.setattr(store, "change", too_late)
    assert await act("delete") == 0
    assert await app.queue().counts() == counts(waiting=1)


@pytest.mark.stores("memory")
async def test_a_job_that_left_out_an_argument_is_chosen_by_its_default(app):
    @app.task
    async def notify(order: Order, channel: str = "email") -> None: ...

    await notify.options(id="default").enqueue(Order(id=1))
    await notify.options(id="given").enqueue(Order(id=2, paid=True), "email")
    await notify.options(id="other").enqueue(Order(id=3), "sms")
    await app.enqueue(notify.name, {"order": {"id": 4}}, id="by name")

    assert await ids(app.queue(), where={"order.paid": False}) == ["default", "other", "by name"]
    assert await app.queue().cancel_jobs(where={"channel": "email"}) == 3
    assert await ids(app.queue(), "waiting") == ["other"]


@pytest.mark.stores("memory")
async def test_a_selector_that_depends_on_an_unknown_default_is_refused_before_any_change(app):
    await app.enqueue_many(app.call("notify", {"to": 1, "channel": "email"}) for _ in range(150))
    await app.enqueue("notify", {"to": 2})

    with pytest.raises(ConfigurationError, match=r"no argument 'channel'.*notify\(\)"):
        await app.queue().cancel_jobs(where={"channel": "email"})
    assert await app.queue().counts() == counts(waiting=151)
    assert await app.queue().cancel_jobs(where={"channel": "email", "to": 1}) == 150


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


async def test_only_an_empty_queue_can_be_removed(app):
    job = await app.enqueue("anything", queue="old")
    assert not await app.queue("old").remove()
    await job.delete()
    assert await app.queue("old").remove()
    assert await app.queues() == []


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.stores("memory", "redis")
async def test_a_bulk_cancel_counts_each_workflow_once_and_lets_it_clean_up(app, force):
    released, finish = [], asyncio.Event()

    @step
    async def release(n: int) -> None:
        await finish.wait()
        released.append(n)

    @app.workflow(name="trip")
    async def trip(n: int) -> None:
        try:
            await sleep(HOUR)
        finally:
            await release(n)

    jobs = [await trip.enqueue(n) for n in range(2)]
    by_name = JobSpec("trip", b'{"n":2}', Options(), bytes)  # as from a process without the code
    jobs.append(trip.job((await state_of(app).producer.send_one(by_name)).id))
    async with Worker(app):
        for job in jobs:
            await reaches(job, "scheduled")
        await trip.options(delay=HOUR).enqueue(3)

        assert await app.queue().cancel_jobs(force=force) == 4
        finish.set()
        await eventually(app.queue().counts, counts(cancelled=4))
    assert sorted(released) == ([] if force else [0, 1, 2])
