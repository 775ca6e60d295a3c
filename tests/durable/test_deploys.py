"""Replays that meet other code, or other timing, than the run that they repeat."""

import asyncio
import itertools
import os
import subprocess
import sys
import uuid
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel, Field

from asyncqueue.durable.history import identity
from asyncqueue.testing import Harness
from asyncqueue.workflows import Diverged, Signal, sleep, step
from tests.durable.helpers import deploy, noting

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
    assert "card-1111" in info.error.message and "card-2222" in info.error.message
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
