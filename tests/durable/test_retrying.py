import asyncio
from collections import Counter
from contextvars import Context

import pytest

from asyncqueue import ConfigurationError, Fail, current_job
from asyncqueue.api.app import state_of
from asyncqueue.api.job import job_record
from asyncqueue.durable.control import actions, reading
from asyncqueue.stores.contract.changes import Change
from asyncqueue.workflows import Signal, StepFailed, gather, step
from tests.durable.helpers import ONCE, flaky, noting, states, store_of
from tests.support.jobs import counts, drain


@pytest.mark.parametrize("bulk", [False, True])
async def test_a_retry_resumes_at_the_failed_step(app, bulk):
    ran, ship = [], flaky("ship")
    charge = noting("charge", ran)

    @app.workflow
    async def flow() -> int:
        await charge()
        return await ship(7)

    job = await flow.enqueue()
    for runs in (1, 2):
        await drain(app)
        assert await states(job) == [("charge", "completed"), ("ship", "failed")]
        assert ship.runs == {7: runs}
        assert await (app.queue().retry_failed() if bulk else job.retry())
    ship.broken = False
    await drain(app)
    assert (await job.result(0), ran) == (7, ["charge"])


async def test_after_a_refund_a_retry_needs_a_step_to_start_from(app):
    ran, keys, ship = [], [], flaky("ship")
    reserve, refund = noting("reserve", ran), noting("refund", ran)

    @step(name="charge")
    async def charge() -> None:
        keys.append(current_job().step_key)

    @app.workflow
    async def flow() -> None:
        await reserve()
        await charge()
        try:
            await ship()
        except StepFailed:
            await refund()
            raise

    job = await flow.enqueue()
    await drain(app)
    ship.broken = False
    assert not await job.retry()
    assert (await job.info()).state == "failed"

    assert await app.queue().retry_failed() == 0
    await drain(app)
    assert ((await job.info()).state, ship.runs) == ("failed", {0: 1})

    with pytest.raises(ConfigurationError, match="from 1 to 5"):
        await job.retry(from_step=6)
    assert await job.retry(from_step=2)
    assert await states(job) == [("reserve", "completed")]
    await drain(app)
    await job.result(0)
    assert [each.name for each in await job.steps()] == ["reserve", "charge", "ship"]
    assert ran == ["reserve", "refund"] and len(set(keys)) == 2


async def test_a_worker_that_dies_as_the_job_fails_is_not_taken_for_a_retry(local):
    ship = flaky("ship")

    @local.workflow
    async def flow() -> None:
        await ship()

    job = await flow.enqueue()
    async with local:
        store = store_of(local)
        exchange = store.exchange

        async def lose_the_failure(queue, request):
            for outcome in request.outcomes:
                store.exchange = exchange
                outcome.verdict, outcome.error = "release", None
            return await exchange(queue, request)

        store.exchange = lose_the_failure
        await drain(local)
    info = await job.info()
    assert (info.state, info.attempts, ship.runs) == ("failed", 2, {0: 1})


async def test_a_retry_runs_every_branchs_failed_step_and_no_other(local, harness):
    ran, ship = [], flaky("ship")
    pack = noting("pack", ran)

    async def branch(number):
        await pack(number)
        await ship(number)

    @local.workflow
    async def flow() -> None:
        try:
            await asyncio.gather(*map(branch, range(3)))
        except StepFailed as failure:
            raise Fail("could not ship") from failure

    job = await flow.enqueue()
    await harness.drain()
    ship.broken = False
    assert await job.retry()
    [info] = await harness.drain()
    assert (info.state, ran) == ("completed", ["pack0", "pack1", "pack2"])


async def test_a_retry_waits_afresh_for_a_signal_that_timed_out(local, harness):
    go = Signal[int]("go")

    @local.workflow
    async def flow() -> int:
        return await go.wait(timeout=60)

    job = await flow.enqueue()
    await harness.drain()
    assert await job.retry()
    await harness.advance(59)
    await go.send(job, 7)
    await harness.drain()
    assert await job.result(0) == 7


def picky(app, broken, *, keep=0, **options):
    ids, runs = set(), Counter()

    @app.task(name="child", retry=ONCE, keep=keep, **options)
    async def child(value: int) -> int:
        ids.add(current_job().id)
        runs[value] += 1
        assert value not in broken
        return value

    return child, ids, runs


@pytest.mark.parametrize("limit", [None, 2])
async def test_a_retry_runs_only_the_failed_children_under_the_same_ids(app, limit):
    broken = {1, 2, 3, 4}
    child, ids, runs = picky(app, broken)

    @app.workflow
    async def parent() -> list[int]:
        return await gather(map(child.call, range(6)), limit=limit)

    job = await parent.enqueue()
    await drain(app)
    refs = (await job.steps())[0].children
    broken.clear()
    await child.job(refs[1].id).retry()  # this one is fixed by hand, and then pruned
    await child.job(refs[2].id).delete()
    await drain(app)
    await app.prune()

    assert await job.retry()
    await drain(app)
    assert await job.result(0) == list(range(6))
    assert runs == {0: 1, 1: 2, 2: 2, 3: 2, 4: 2, 5: 1} and len(ids) == 6


async def test_an_awaited_child_is_retried_and_from_step_makes_a_new_one(local, harness):
    broken = {1}
    child, ids, runs = picky(local, broken)

    @local.workflow
    async def parent() -> int:
        return await (await child.enqueue(1)).result()

    job = await parent.enqueue()
    await harness.drain()
    assert await job.retry()
    await harness.drain()
    assert (runs[1], len(ids)) == (2, 1)
    broken.clear()
    assert await job.retry(from_step=1)
    await harness.drain()
    assert (await job.result(0), runs[1], len(ids)) == (1, 3, 2)


async def test_retrying_a_cancelled_workflow_revives_the_children_that_it_awaits(app):
    child, ids, _ = picky(app, (), queue="children")

    @app.workflow
    async def parent() -> list[int]:
        single = await child.enqueue(9)
        return [*await gather(map(child.call, range(3))), await single.result()]

    job = await parent.enqueue()
    await drain(app, queues=["default"])
    await job.cancel(force=True)
    assert (await app.queue("children").counts())["waiting"] == 0
    assert await job.retry()
    await drain(app)
    assert (await job.result(0), len(ids)) == ([0, 1, 2, 9], 4)


async def test_children_that_vanish_while_their_workflow_is_retried_each_run_once(app, monkeypatch):
    child, _, runs = picky(app, (), queue="children", keep=3600)

    @app.workflow
    async def parent() -> list[int]:
        return await gather(map(child.call, range(3)))

    job = await parent.enqueue()
    await drain(app, queues=["default"])
    await job.cancel(force=True)
    assert await job.retry()
    change = type(store_of(app)).change

    async def change_among_prunes(store, queue, asked):
        """The first child goes before it is retried, and the others once they have completed."""
        await change(store, queue, Change("delete", asked.ids[:1]))
        changed = await change(store, queue, asked)
        await asyncio.create_task(drain(app, queues=[queue]), context=Context())
        await change(store, queue, Change("delete", asked.ids[1:]))
        return changed

    monkeypatch.setattr(type(store_of(app)), "change", change_among_prunes)
    await drain(app, queues=["default"])
    assert runs == {1: 1, 2: 1}
    await drain(app)
    assert (await job.result(0), runs) == ([0, 1, 2], {0: 1, 1: 1, 2: 1})


async def test_a_workflow_that_was_enqueued_by_name_is_not_moved_from_its_history(local, harness):
    job, charge = await local.enqueue("flow"), flaky("charge")

    @local.workflow(name="flow")
    async def flow() -> None:
        await charge()

    await harness.drain()
    moved = await local.queue().move("other", state="failed")  # that would change its step keys
    assert (moved, moved.skipped) == (0, {"a workflow or its child": 1})
    assert (await job.info()).state == "failed"


async def test_an_ordinary_job_has_no_steps(local, harness):
    child, _, _ = picky(local, {1})
    job = await child.enqueue(1)
    await harness.drain()
    assert await job.steps() == []
    with pytest.raises(ConfigurationError, match="has no steps"):
        await job.retry(from_step=1)
    assert await local.queue().counts() == counts(failed=1)


async def test_a_rewind_puts_signals_back_and_runs_children_afresh(app):
    broken = {1, 2}
    child, _, runs = picky(app, broken, keep=3600)
    go = Signal[int]("go")

    @app.workflow
    async def flow() -> list[int]:
        kept, value = await go.wait(), await go.wait()
        return [kept, await (await child.options(id="the-child").enqueue(value)).result()]

    job = await flow.enqueue()
    for value in (0, 1, 2):
        await go.send(job, value, id=f"event-{value}")
    await drain(app)
    assert (await job.info()).state == "failed"
    broken.clear()
    for number, count in [(2, 2), (2, 3), (1, 4)]:  # from the second on, it has completed
        assert await job.retry(from_step=number)
        await go.send(job, 1, id="event-1")
        await drain(app)
        assert (await job.result(0), runs) == ([0, 1], {1: count})


async def test_a_rewind_to_the_wait_for_a_failed_child_retries_it(local, harness):
    broken = {1}
    child, ids, _ = picky(local, broken, keep=3600)

    @local.workflow
    async def flow() -> int:
        return await (await child.enqueue(1)).result()

    job = await flow.enqueue()
    await harness.drain()
    broken.clear()
    assert await job.retry(from_step=2)
    await harness.drain()
    assert (await job.result(0), len(ids)) == (1, 1)


@pytest.mark.parametrize("reason", ["key", "stale"])
async def test_a_retry_that_is_refused_changes_nothing(app, reason):
    ship = flaky("ship")

    @app.workflow
    async def flow() -> None:
        await ship()

    job = await flow.options(key="k").enqueue()
    await drain(app)
    before = await job.steps()
    if reason == "key":
        await flow.options(key="k").enqueue()
        assert not await job.retry(from_step=1)
    else:
        client = state_of(app).client
        info = await reading.describe(client, job.queue, job.id)
        assert (info.causes, info.needs_from_step) == ([1], False)
        stored = await job_record(job)
        assert not await actions.retry_from(client, job.queue, stored, 1, version=info.version - 1)
    assert (await job.steps(), (await job.info()).state) == (before, "failed")
