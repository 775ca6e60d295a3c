"""What tells steps and their calls apart, and what a crash in one costs."""

import asyncio
from contextvars import ContextVar

import pytest

from asyncqueue import Retry, current_job
from asyncqueue.workflows import StepFailed, sleep, step
from tests.durable.helpers import DAY, ONCE, forever, noting, one_store, store_of, working
from tests.support import eventually
from tests.support.jobs import WAIT, drain

language = ContextVar("language", default="en")


class Email:
    async def send(self, text: str) -> str:
        return f"email {text}"


class Sms:
    def __init__(self, sender):
        self.sender = sender

    def send(self, text: str) -> str:
        return f"sms {text}"

    @step(retry=ONCE)
    async def sign(self, text: str) -> str:
        return f"{text}, {self.sender}"

    @step
    @staticmethod
    def length(text: str) -> int:
        return len(text)


async def test_methods_are_steps_named_for_their_classes(local, harness):
    sms = Sms("Ann")

    @local.workflow
    async def flow() -> list[str]:
        sent = [await step(Email().send)("hi"), await step(sms.send)("hi")]
        signed = [await sms.sign("hi"), await Sms.sign(Sms("Bo"), "hi")]
        await sleep(DAY)
        return [*sent, *signed, await sms.sign.options(id="last")("bye")]

    job = await flow.enqueue()
    await harness.drain()
    assert await job.result(0) == ["email hi", "sms hi", "hi, Ann", "hi, Bo", "bye, Ann"]
    names = [each.name.removeprefix(f"{__name__}.") for each in await job.steps()]
    assert names[:4] == ["Email.send", "Sms.send", "Sms.sign", "Sms.sign"]
    assert (await sms.sign("direct"), await sms.length("four")) == ("direct, Ann", 4)


async def test_two_functions_cannot_share_a_name(local, harness):
    ran = []
    first = step(lambda: ran.append("first"), name="same")
    second = step(lambda: ran.append("second"), name="same")

    @local.workflow
    async def flow() -> None:
        await first()
        await asyncio.gather(second(), return_exceptions=True)

    await flow.enqueue()
    [info] = await harness.drain()
    assert (info.state, info.attempts, ran) == ("failed", 1, ["first"])
    assert "two functions are steps named 'same'" in info.error.message


@pytest.mark.parametrize("within", ["step", "task"])
async def test_each_direct_call_has_a_key_of_its_own_in_every_attempt(local, harness, within):
    keys = []

    @step
    def charge(amount: int) -> None:
        keys.append(current_job().step_key)

    async def pay() -> None:
        keys.append(current_job().step_key)
        for amount in (1, 2, 2):
            await charge(amount)
        assert keys[0] == current_job().step_key and current_job().attempt == 2

    @local.workflow
    async def flow() -> None:
        await step(pay)()

    job = await (flow if within == "step" else local.task(pay)).enqueue()
    await harness.drain()
    await job.result(0)
    assert len(set(keys)) == 4 and keys[:4] == keys[4:]


async def test_a_step_sees_the_workflows_variables_and_keeps_its_own(local, harness):
    @step
    async def activate() -> str:
        seen = language.get()
        language.set("fr")
        return seen

    @step
    async def nested() -> list[str]:
        return [await activate(), await activate()]

    @local.workflow
    async def flow() -> list[str]:
        language.set("de")
        return [await activate(), await activate(), *await nested(), language.get()]

    job = await flow.enqueue()
    await harness.drain()
    assert await job.result(0) == ["de"] * 5


async def die_in_step(app, started):
    """End a worker in the middle of a step, leaving the history as a crash would."""

    async def lost(queue, appends):
        return ["added"] * len(appends)

    async with app:
        store, count = store_of(app), len(started)
        async with working(app):
            await eventually(lambda: len(started) > count)
            store.append = lost
        del store.append


@pytest.mark.parametrize("attempts", [1, 2])
async def test_a_crash_uses_one_of_a_steps_attempts(app, attempts):
    started = []

    @step(retry=Retry(attempts=attempts))
    async def charge() -> None:
        started.append(current_job().attempt)
        await forever()

    @app.workflow
    async def flow() -> str:
        with pytest.raises(StepFailed) as raised:
            await charge()
        return raised.value.error.type

    job = await flow.enqueue()
    for _ in range(attempts):
        await die_in_step(app, started)
    await drain(app)
    assert (await job.result(0), started) == ("Interrupted", [1, 2][:attempts])


@one_store
@pytest.mark.parametrize(("attempts", "runs"), [(1, [1]), (2, [1, 1])])
async def test_a_shutdown_gives_the_attempt_back_unless_it_is_the_only_one(app, attempts, runs):
    started = []

    @step(retry=Retry(attempts=attempts))
    async def charge() -> None:
        started.append(current_job().attempt)
        if len(started) == 1:
            await forever()

    @app.workflow
    async def flow() -> None:
        await charge()

    job = await flow.enqueue()
    async with working(app):
        await eventually(lambda: started)
    await drain(app)
    assert (started, (await job.info()).state) == (runs, "failed" if attempts == 1 else "completed")


async def test_a_step_costs_one_write_and_no_read(app):
    work, writes, reads = noting("work", []), [], []

    @app.workflow
    async def flow() -> None:
        for number in range(10):
            async with asyncio.timeout(DAY):
                await work(number)

    def counted(verb, calls):
        async def call(queue, items, **options):
            calls.append(len(items))
            return await verb(queue, items, **options)

        return call

    async with app:
        store = store_of(app)
        store.append, store.read_journal = (
            counted(store.append, writes),
            counted(store.read_journal, reads),
        )
        job = await flow.enqueue()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("asyncqueue.durable.runtime.resting._SLOW_STEP", WAIT)  # no step is slow
            await drain(app)
        assert (writes, len(reads)) == ([1] * 11, 1)
        await job.result(0)


async def test_a_value_of_the_wrong_type_reaches_no_log(local, harness, capfd, caplog):
    @step
    async def lock(pin: int) -> None: ...

    @local.workflow(retry=ONCE)
    async def flow(password: str) -> None:
        await lock(password)

    await flow.enqueue("hunter2")
    [info] = await harness.drain()
    logged = capfd.readouterr().err + caplog.text
    assert "'pin'" in info.error.message and "'pin'" in logged and "hunter2" not in logged
