import asyncio

from asyncqueue.workflows import StepFailed, sleep
from tests.conformance.helpers import WAIT
from tests.workflows.helpers import flaky, noting, one_store, working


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
