import asyncio

import pytest

from asyncqueue.testing import Harness
from asyncqueue.workflows import Signal, StepFailed, sleep
from tests.durable.helpers import flaky, noting, one_store, working
from tests.support.jobs import WAIT


@one_store
async def test_the_outcome_of_a_cancelled_branch_holds_up_no_later_call(app):
    ran = []
    charge, reserve, refund = flaky("charge"), noting("reserve", ran), noting("refund", ran)

    @app.workflow
    async def order() -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(charge())
                group.create_task(reserve())  # it is recorded, and cancelled before it hears so
        except* StepFailed:
            await refund()
        await sleep(0.2)

    async with working(app):
        await (await order.enqueue()).result(WAIT)
    assert ran == ["reserve", "refund"]


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("refunds", [False, True])
async def test_a_signal_that_a_cancelled_branch_never_got_goes_to_the_next_wait(
    local, replay, refunds
):
    go, charge, refund = Signal[int]("go"), flaky("charge"), noting("refund", [])

    @local.workflow
    async def order() -> list[int]:
        got = []

        async def listen():
            got.append(await go.wait())

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(charge())
                group.create_task(listen())
        except* StepFailed:
            if refunds:
                await refund()
        while len(got) < 2:
            await listen()
            await sleep(60)
        return got

    with Harness(local, replay=replay) as harness:
        job = await order.enqueue()
        await go.send(job, 1)
        await go.send(job, 2)
        await harness.drain()
        assert await job.result(0) == [1, 2]


async def test_a_branch_with_no_durable_call_keeps_its_place_in_a_replay(local, harness):
    fetch = noting("fetch", [])

    @local.workflow
    async def collect() -> list[str]:
        done = []

        async def one(item):
            done.append(await fetch(item) if item == "new" else item)

        await asyncio.gather(one("new"), one("known"))
        await fetch(" ".join(done))
        await sleep(60)
        return done

    job = await collect.enqueue()
    await harness.drain()
    assert await job.result(0) == ["known", "fetchnew"]
