"""Looking into a workflow, signalling, cancelling, replaying and retrying it."""

import asyncio

import pytest

from asyncqueue import Fail, Worker
from asyncqueue.workflows import Signal, StepFailed, step
from tests.dashboard.flows import Flows
from tests.support import eventually
from tests.support.jobs import drain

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
    wrong = cli("signal", "order-7", "approved", '{"ok": 3}', check=False).error
    assert "in value.ok, 3 is not of type 'boolean'" in wrong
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
            raise Fail("no carrier")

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
    assert cli("retry", "x", "--from-step", "1").err.count("do: runs again") == 3
    await Worker(app).run(burst=True)
    assert ran == ["charge", "ship", "refund", "charge", "ship"]


async def test_failed_children_are_named_and_a_cancel_cleans_up_unless_forced(app, cli):
    flows = Flows(app)
    flows.release.set()
    await flows.ingest.options(id="gentle").enqueue(130)
    await flows.ingest.options(id="forced").enqueue(1)
    await drain(app, concurrency=50)
    shown = cli("show", "gentle").out
    assert "(2 failed, 128 completed)" in shown and "page 129 is torn" in shown
    assert "asyncqueue children gentle -q default 2 --state failed" in shown
    listed = cli("children", "gentle", "2", "--state", "failed", "--json").json
    assert [child["index"] for child in listed["children"]] == [59, 129]

    assert cli("cancel", "forced", "--force").out == "Cancelled forced in default.\n"
    assert "first runs its clean-up" in cli("cancel", "gentle").out
    await drain(app)
    assert flows.ran.count("clean up") == 1
    assert (await app.queue().counts())["cancelled"] == 2


async def test_replay_names_the_workflows_that_a_deploy_would_break(
    app, cli, run, write, store_url, prefix
):
    source = """
        from asyncqueue import App
        from asyncqueue.workflows import sleep, step

        app = App()

        @step(name="charge")
        async def charge(cents: int) -> None:
            print("charged")

        @app.workflow(name="pay")
        async def pay(cents: int) -> None:
            await charge({})
            await sleep(3600)
    """
    await app.enqueue("other", queue="other")
    assert "--app" in cli("replay", check=False).error
    write("tasks.py", source.format("cents"))
    for cents in (5, 500):
        cli("enqueue", "pay", f'{{"cents": {cents}}}', "--id", f"pay-{cents}")
    run("worker", "--burst", "--url", store_url, "--prefix", prefix)
    assert cli("replay").out == "Replayed 2 workflows; none would fail.\n"

    write("tasks.py", source.format("min(cents, 100)"))
    outcome = cli("replay", check=False)
    assert outcome.code == 1 and "charged" not in outcome.out + outcome.err
    first, recorded, made, last = outcome.out.splitlines()
    assert first.startswith("pay-500 in default: Diverged")
    assert ("500" in recorded, "100" in made) == (True, True)
    assert last == "Replayed 2 workflows; 1 would fail."
    assert cli("replay", "pay-5", "--json").json == {"replayed": 1, "problems": []}
    assert (await app.queue().info()).suspended == 2
