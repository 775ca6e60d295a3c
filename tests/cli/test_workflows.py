"""Looking into a workflow, signalling it, and retrying it from a step."""

import asyncio

import pytest

from asyncqueue import Fail, Worker
from asyncqueue.workflows import Signal, StepFailed, step
from tests.support import eventually

pytestmark = pytest.mark.stores("sqlite")


async def test_show_says_what_is_awaited_and_signal_sends_it(app, cli):
    @app.task(name="pack")
    async def pack() -> str:
        return "box-1"

    @app.workflow(name="fulfil")
    async def fulfil() -> dict[str, bool]:
        await (await pack.enqueue()).result()
        return await Signal[dict[str, bool]]("approved").wait()

    async def awaited():
        return str((await job.info()).waiting_for)

    async with Worker(app):
        job = await fulfil.options(id="order-7").enqueue()
        await eventually(awaited, "signal approved")
    (child,) = [each.id async for each in app.queue().jobs(task="pack")]
    shown = cli("show", "order-7").out
    assert "the signal 'approved'" in shown and child in shown and "9999" not in shown
    assert "order-7 in default" in cli("show", child).out
    assert cli("show", "order-7", "--json").json["steps"][-1]["state"] == "waiting"
    assert "suspended" in cli("status").out

    assert "must be JSON" in cli("signal", "order-7", "approved", "yes", check=False).error
    assert "waiting for the signal 'approved'" in cli("signal", "order-7", "aproved").err
    cli("signal", "order-7", "approved", '{"ok": true}', "--id", "evt-1")
    async with Worker(app):
        assert await asyncio.wait_for(job.result(), 30) == {"ok": True}
    assert "has finished" in cli("signal", "order-7", "approved", check=False).error


async def test_a_retry_after_a_compensation_needs_a_step(app, cli):
    ran = []

    @step(name="do")
    async def do(what: str) -> None:
        ran.append(what)
        if what == "ship" and "refund" not in ran:
            raise Fail("no courier")

    @app.workflow(name="fulfil")
    async def fulfil() -> None:
        await do("charge")
        try:
            await do("ship")
        except StepFailed:
            await do("refund")
            raise

    await fulfil.options(id="x").enqueue()
    await Worker(app).run(burst=True)
    assert "step 2 (do), attempt 1 failed" in cli("show", "x").out
    assert "--from-step" in cli("retry", "x", check=False).error
    assert "Retried 0 jobs" in cli("retry", "--all").out
    cli("retry", "x", "--from-step", "1")
    await Worker(app).run(burst=True)
    assert ran == ["charge", "ship", "refund", "charge", "ship"]
