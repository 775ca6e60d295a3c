"""Replays that meet other code, or other timing, than the run that they repeat."""

import asyncio
import itertools
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

import pytest
from pydantic import BaseModel, Field, create_model

from asyncqueue import App, current_job
from asyncqueue.api.app import state_of
from asyncqueue.durable.history import identity
from asyncqueue.testing import Harness
from asyncqueue.workflows import Diverged, Signal, patched, sleep, step
from tests.durable.helpers import ONCE, deploy, flaky, forever, noting, working
from tests.support.jobs import drain

go = Signal[None]("go")


@pytest.mark.parametrize("new", ["abc", "cba", "xabc", "axbyc", "abcx", "ac", "xbc", "bxa"])
@pytest.mark.parametrize("concurrent", [False, True])
async def test_a_deploy_that_changes_past_calls_diverges_and_runs_nothing(
    local, harness, new, concurrent
):
    ran, names = [], "abc"
    steps = {name: noting(name, ran) for name in "abcxy"}

    async def branch(number):
        return [await steps[name](number) for name in names]

    @local.workflow
    async def flow() -> list[list[str]]:
        if concurrent:
            results = await asyncio.gather(branch(1), branch(2))
        else:
            results = [await branch(1), await branch(2)]
        await go.wait()
        await sleep(1)
        return results

    job = await flow.enqueue()
    await harness.drain()
    names = new
    await go.send(job, None)
    if sorted(new) != list("abc"):
        with pytest.raises(Diverged):
            await job.replay()
        [info] = await harness.drain()
        assert (info.state, info.attempts, info.error.type) == ("failed", 1, "Diverged")
        names = "abc"
        assert await job.retry()
    await job.replay()
    await harness.drain()
    assert await job.result(0) == [[f"{name}{number}" for name in names] for number in (1, 2)]
    assert sorted(ran) == ["a1", "a2", "b1", "b2", "c1", "c2"]


async def test_branches_finish_in_the_same_order_on_every_replay(local, harness):
    orders, counter, turn = [], itertools.count(), asyncio.Condition()
    sequence = [3, 1, 0, 2]

    @step
    async def slow(number: int) -> None:
        async with turn:
            await turn.wait_for(lambda: sequence[0] == number)
            sequence.pop(0)
            turn.notify_all()

    @step
    async def ticket() -> int:
        return next(counter)

    async def nested(number, depth):
        await (asyncio.gather(nested(number, depth - 1)) if depth else slow(number))

    @local.workflow
    async def flow() -> None:
        order = []

        async def branch(number):
            await nested(number, number)
            order.append(number)
            order.append((number, await ticket()))

        await asyncio.gather(*map(branch, range(4)))
        orders.append(order)
        await sleep(1)
        await sleep(1)

    await flow.enqueue()
    await harness.drain()
    assert len(orders) == 3 and orders[0] == orders[1] == orders[2]


async def test_changed_arguments_diverge_and_keep_the_history(local, harness, capfd, caplog):
    ran, card = [], "card-1111"
    charge, refund = noting("charge", ran), noting("refund", ran)

    @local.workflow
    async def flow() -> str:
        try:
            receipt = await charge(card)
        except BaseException:
            await refund()
            raise
        await go.wait()
        return receipt

    job = await flow.enqueue()
    await harness.drain()
    card = "card-2222"
    await go.send(job, None)
    [info] = await harness.drain()
    assert (info.state, info.attempts, info.error.type) == ("failed", 1, "Diverged")
    assert "card-1111" in info.error.traceback and "card-2222" in info.error.traceback
    logged = capfd.readouterr().err + caplog.text
    assert "Diverged" in logged and "card-" not in logged

    card = "card-1111"
    assert await job.retry()
    await harness.drain()
    assert (await job.result(0), ran) == ("chargecard-1111", ["chargecard-1111"])


async def test_a_replaying_harness_finds_randomness_outside_steps(local):
    charge = noting("charge", [])

    @local.workflow
    async def flow() -> None:
        await charge(str(uuid.uuid4()))

    for replay, state in [(False, "completed"), (True, "failed")]:
        with Harness(local, replay=replay) as harness:
            await flow.enqueue()
            [info] = await harness.drain()
            assert info.state == state
    assert info.error.type == "Diverged"


async def test_a_result_that_no_longer_fits_runs_no_compensation(local, harness):
    ran = []
    refund = noting("refund", ran)

    @step(name="charge")
    async def charge() -> int:
        raise AssertionError

    @local.workflow
    async def flow() -> None:
        await noting("charge", ran)()
        await go.wait()

    async def changed():
        try:
            await charge()
        except Exception:
            await refund()

    job = await flow.enqueue()
    await harness.drain()
    deploy(flow, changed)
    await go.send(job, None)
    [info] = await harness.drain()
    assert (info.state, info.error.type, ran) == ("failed", "InvalidResult", ["charge"])


def digest_of(function, **arguments):
    return identity.digest(identity.canonical_arguments(function, (), arguments, b"{}")[0])


def test_a_digest_leaves_out_what_equals_its_default():
    class Old(BaseModel):
        id: int

    class New(Old):
        note: str = ""
        tags: list[str] = Field(default_factory=list)

    @dataclass
    class Plain:
        id: int
        tags: list[str] = field(default_factory=list)

    def old(order): ...
    def new(order, rush=False): ...

    digest = digest_of(old, order=Old(id=1))
    assert digest == digest_of(new, order=New(id=1), rush=False) == digest_of(new, order=Plain(1))
    assert digest != digest_of(new, order=New(id=1), rush=True)
    assert digest != digest_of(new, order=New(id=1, note="x"))
    assert digest_of(old, order={"a": 1, "b": 2}) == digest_of(old, order={"b": 2, "a": 1})
    assert digest_of(old, order=[1, 2]) != digest_of(old, order=[2, 1])


@pytest.mark.slow
def test_a_digest_is_the_same_in_every_process_and_release():
    program = (
        "from asyncqueue.durable.history import identity as i; import uuid;"
        "values = {'tags': set('abcdef'), 'id': uuid.UUID(int=1), 'data': b'\\xff', 'n': 1.5};"
        "print(i.digest(i.canonical_arguments(lambda **k: 0, (), values, b'')[0]))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "random"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == "12cb1bee4d369cbb59ac35b1"


async def test_a_patch_applies_only_to_runs_that_had_not_passed_it(local, harness):
    ran, is_deployed = [], False
    check, pay = noting("check", ran), noting("pay", ran)

    @local.workflow
    async def flow(name: str) -> None:
        await go.wait()
        if is_deployed and patched("check"):
            await check(name)
        await pay(name)
        await asyncio.sleep(60)
        if is_deployed and patched("check"):
            await check(f"{name} again")
        await go.wait()

    old, new = await flow.enqueue("old"), await flow.enqueue("new")
    await go.send(old, None)
    await harness.advance(0)
    is_deployed = True
    await old.replay()
    await go.send(new, None)
    await harness.drain()
    for job in (old, new):
        await go.send(job, None)
        await harness.drain()
        await job.result(0)
    assert ran == ["payold", "checknew", "paynew", "checknew again"]

    assert await old.retry(from_step=2)
    await harness.drain()
    assert ran[4:] == ["checkold", "payold", "checkold again"]


@pytest.mark.parametrize("stop", ["error", "refusal", "other branch", "error at the start"])
async def test_a_patch_applies_to_a_run_that_had_stopped_short_of_it(local, harness, stop):
    ran, lookup = [], flaky("lookup")
    check, pay = noting("check", ran), noting("pay", ran)

    @step
    async def slow() -> None:
        await asyncio.sleep(0.01)

    async def pay_out():
        if stop != "error at the start":
            await slow()
        if lookup.broken and stop.startswith("error"):
            raise KeyError
        if lookup.broken and stop == "refusal":
            await asyncio.to_thread(int)
        if patched("check"):
            await check()
        await pay()

    @local.workflow(retry=ONCE)
    async def flow() -> None:
        await (asyncio.gather(lookup(), pay_out()) if stop == "other branch" else pay_out())

    job = await flow.enqueue()
    [info] = await harness.drain()
    assert (info.state, ran) == ("failed", [])
    lookup.broken = False
    assert await job.retry()
    await harness.drain()
    assert ran == ["check", "pay"]


async def test_a_patch_applies_after_a_step_that_ended_as_its_worker_stopped(local):
    ran, started = [], asyncio.Event()
    check = noting("check", ran)

    @step
    async def finish_anyway() -> None:
        started.set()
        with suppress(asyncio.CancelledError):
            await forever()

    @local.workflow
    async def flow() -> None:
        await finish_anyway()
        if patched("check"):
            await check()

    await flow.enqueue()
    async with working(local):
        await started.wait()
    await drain(local)
    assert ran == ["check"]


async def test_a_run_that_sleeps_just_past_a_new_patch_keeps_its_time(local, harness):
    is_deployed = False

    @local.workflow
    async def flow() -> None:
        await asyncio.sleep(120 if is_deployed and patched("longer") else 60)

    job = await flow.enqueue()
    await harness.advance(0)
    is_deployed = True
    await harness.advance(60)
    assert (await job.info()).state == "completed"


async def test_a_patch_can_be_dropped_and_its_branch_kept(local, harness):
    is_dropped, check = False, noting("check", [])

    @local.workflow
    async def flow() -> None:
        if is_dropped or patched("check"):
            await check()
        await go.wait()
        await check()

    job = await flow.enqueue()
    await harness.drain()
    is_dropped = True
    await go.send(job, None)
    await harness.drain()
    await job.result(0)


async def test_older_code_leaves_a_patched_run_to_newer_code(local, harness):
    ran, is_new = [], True
    survey = noting("survey", ran)

    @local.workflow
    async def flow() -> None:
        if is_new and patched("survey"):
            await survey(1)
            await go.wait()
            await survey(2)

    job, stranded = await flow.enqueue(), await flow.enqueue()
    await harness.drain()
    is_new = False
    await go.send(job, None)
    [info] = await harness.advance(60)
    assert (info.state, info.attempts) == ("scheduled", 0)
    is_new = True
    await harness.drain()
    assert (await job.result(0), ran.count("survey2")) == (None, 1)

    is_new = False
    await go.send(stranded, None)
    [info] = await harness.drain()
    assert (info.state, info.error.type) == ("failed", "Diverged")


async def test_a_replay_changes_nothing_and_shows_both_calls(app):
    ran, name = [], "charge"

    @app.workflow
    async def flow() -> None:
        await current_job().progress(0.5)
        await noting(name, ran)(1)
        await go.wait()
        await noting("after", ran)()

    job = await flow.enqueue()
    await job.replay()
    await drain(app)
    await go.send(job, None)
    before = await job.info(), await job.steps()
    await job.replay()
    name = "renamed"
    with pytest.raises(Diverged) as raised:
        await job.replay()
    error = raised.value
    assert (error.step, error.recorded) == (1, 'charge {"value":1}')
    assert error.made == 'renamed {"value":1}'
    assert ((await job.info(), await job.steps()), ran) == (before, ["charge1"])


async def test_new_defaults_and_fields_change_no_call_and_no_input(local):
    seen = []

    def release(retries, rate, fields):
        order_type = create_model("Order", id=(int, ...), **fields)
        app = App("memory://")
        state_of(app).client.retarget(state_of(local).client.target)

        async def charge(order, retries: int = retries) -> None:
            seen.append("charge")

        async def flow(order, rate: timedelta = rate) -> None:
            await charging(order, retries=3)
            await charging(order_type(id=2))
            for _ in range(2):
                seen.append((order.model_dump(), rate))
                await go.wait()

        charge.__annotations__["order"] = flow.__annotations__["order"] = order_type
        charging = step(charge, name="charge")
        return app, app.workflow(flow, name="flow"), order_type

    with Harness(local):
        app, flow, order_type = release(1, timedelta(days=1), {})
        job = await flow.enqueue(order_type(id=1))
        await drain(app)
        token = (uuid.UUID, Field(default_factory=uuid.uuid4))
        app, flow, _ = release(3, timedelta(days=2), {"token": token})
        for _ in range(2):
            await go.send(job, None)
            await drain(app)
        await job.result(0)
    assert seen[:3] == ["charge", "charge", ({"id": 1}, timedelta(days=1))]
    assert "token" in seen[3][0] and seen[3:] == [(seen[3][0], timedelta(days=1))] * 4


async def test_a_set_has_one_order(local, harness):
    letters = set("qwertyuiopasdfgh")

    @step
    async def find() -> dict[str, set[str]]:
        return {"found": letters}

    @local.workflow
    async def flow(given: frozenset[str]) -> list[str]:
        return ["".join(given), "".join((await find())["found"])]

    job = await flow.enqueue(frozenset(letters))
    await harness.drain()
    assert await job.result(0) == ["".join(sorted(letters))] * 2


@pytest.mark.parametrize("awaited", [False, True])
async def test_a_deploy_may_give_a_child_another_queue(local, harness, awaited):
    queue = "old"

    @local.task
    async def child(number: int) -> int:
        return number

    @local.workflow
    async def flow() -> list[int]:
        jobs = await local.enqueue_many(map(child.options(queue=queue).call, range(102)))
        if not awaited:
            await go.wait()
        assert (await jobs[0].info()).queue == "old"
        return [await jobs[0].result(), await jobs[101].result()]

    await local.queue("old").pause()
    job = await flow.enqueue()
    await harness.drain()
    queue = "new"
    await go.send(job, None)
    await local.queue("old").resume()
    await harness.drain()
    assert await job.result(0) == [0, 101]
