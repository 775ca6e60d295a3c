"""What pydantic-ai's suite doesn't try: streams, approval, errors, cancels and plain functions."""

import asyncio
import threading
from collections import Counter
from datetime import timedelta

import pytest
from pydantic_ai import Agent, ModelHTTPError, ModelResponse, RunContext, TextPart
from pydantic_ai.capabilities import HandleDeferredToolCalls, ModelFallback
from pydantic_ai.exceptions import ModelAuthenticationError, ModelRateLimitError
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from asyncqueue import App, ConfigurationError, Retry, Worker
from asyncqueue.pydantic_ai import AsyncQueueDurability, fail_external_event, resolve_external_event
from asyncqueue.testing import Harness
from asyncqueue.workflows import Signal
from tests.durable.helpers import suspended
from tests.streams.helpers import Reader, items_of, tokens
from tests.support.jobs import ONCE, WAIT


@pytest.fixture
def app():
    return App("memory://")


@pytest.fixture
def harness(app):
    with Harness(app, replay=True) as harness:
        yield harness


def asking(app, model, *capabilities, **options):
    agent = Agent(model, name="bot", capabilities=[*capabilities, AsyncQueueDurability(**options)])

    @app.workflow
    async def answer() -> str:
        return (await agent.run("hello")).output

    return agent, answer


async def test_each_request_and_tool_call_is_a_step_that_no_replay_repeats(app, harness):
    agent, answer = asking(app, TestModel(custom_output_text="It is sunny."), stream=tokens)
    threads, run_ids = [], set()

    @agent.instructions
    def instruct(ctx: RunContext) -> str:
        run_ids.add(ctx.run_id)
        return "Be brief."

    @agent.tool_plain
    def weather(city: str) -> str:
        threads.append(threading.current_thread())
        return "sunny"

    job = await answer.enqueue()
    await harness.drain()
    assert await job.result(0) == "".join(await items_of(job)) == "It is sunny."
    assert [each.name for each in await job.steps()] == [
        "bot__model.request_stream",
        "bot__function_toolset__<agent>.call_tool:weather",
        "bot__model.request_stream",
    ]
    await job.replay()
    assert (len(threads), len(run_ids)) == (1, 1)
    assert threads[0] is not threading.current_thread()
    assert (await agent.run("outside any job")).output == "It is sunny."


async def test_a_request_that_breaks_off_is_retried_as_asked_and_its_text_withdrawn(app, harness):
    times = []

    async def talk(messages, info):
        times.append(harness.now)
        yield "Hel"
        if len(times) == 1:
            raise ModelRateLimitError("test", "slow down", retry_after=600)
        yield "lo"

    _, answer = asking(app, FunctionModel(stream_function=talk), stream=tokens)
    job = await answer.enqueue()
    await harness.drain()
    assert await items_of(job) == ["Hel", "lo"]
    assert times[1] - times[0] >= timedelta(seconds=600)


async def test_half_an_answer_does_not_stay_before_that_of_a_fallback_model(app, harness):
    async def break_off(messages, info):
        yield "Hel"
        raise ModelRateLimitError("test", "slow down")

    spare = TestModel(custom_output_text="Good day.")
    options = {"stream": tokens, "model_retry": ONCE, "models": {"spare": spare}}
    _, answer = asking(
        app, FunctionModel(stream_function=break_off), ModelFallback(spare), **options
    )
    job = await answer.enqueue()
    await harness.drain()
    assert await job.result(0) == "".join(await items_of(job)) == "Good day."


async def test_a_rejected_request_fails_the_job_once_with_its_own_error_until_a_retry(app, harness):
    calls, caught = [], []

    def respond(messages, info):
        calls.append(None)
        if len(calls) == 1:
            raise ModelHTTPError.for_category(
                ModelAuthenticationError,
                status_code=401,
                model_name="test",
                body={"why": "bad key"},
                headers={"set-cookie": "secret"},
            )
        return ModelResponse(parts=[TextPart("hi")])

    agent = Agent(FunctionModel(respond), name="bot", capabilities=[AsyncQueueDurability()])

    @app.workflow
    async def answer() -> str:
        try:
            return (await agent.run("hello")).output
        except ModelAuthenticationError as error:
            caught.append((isinstance(error, ModelHTTPError), error.status_code, error.body))
            raise

    job = await answer.enqueue()
    await harness.drain()
    info = await job.info()
    assert (info.state, info.attempts, info.error.type) == ("failed", 1, "ModelAuthenticationError")
    assert "401" in info.error.message
    assert '"set-cookie":"secret"' not in info.error.traceback
    assert caught[-1] == (True, 401, {"why": "bad key"})
    assert await job.retry()
    await harness.drain()
    assert (await job.result(0), len(calls)) == ("hi", 2)


@pytest.mark.parametrize(("own", "runs"), [({}, 2), ({"retry": ONCE}, 1)])
async def test_a_tool_has_the_agents_retry_policy_or_its_own(app, harness, own, runs):
    agent, answer = asking(app, TestModel(), tool_retry=Retry(attempts=2))
    calls = Counter()

    @agent.tool_plain(metadata={"asyncqueue": own})
    async def pay() -> None:
        calls["pay"] += 1
        raise ConnectionError("down")

    job = await answer.enqueue()
    await harness.drain()
    assert ((await job.info()).error.type, calls["pay"]) == ("StepFailed", runs)


def with_refund(app, handler, **options):
    agent, answer = asking(app, TestModel(), HandleDeferredToolCalls(handler, **options))
    refunds = []

    @agent.tool_plain(requires_approval=True)
    async def refund() -> str:
        refunds.append(None)
        return "refunded"

    return answer, refunds


async def test_a_tool_waits_for_a_signal_and_holds_no_slot(app):
    approved = Signal[bool]("approved")

    async def wait(ctx, requests):
        return requests.build_results(approve_all=await approved.wait())

    answer, refunds = with_refund(app, wait)
    first, second = [await answer.enqueue() for _ in range(2)]
    async with Worker(app, concurrency=1):
        await suspended(first, "signal")
        await suspended(second, "signal")
        await approved.send(second, True)
        assert "refunded" in await second.result(WAIT)
        await first.cancel()
        assert await Reader(first).read() == []
    assert ((await first.info()).state, len(refunds)) == ("cancelled", 1)


@pytest.mark.parametrize("how", ["approve", "fail", "timeout"])
async def test_a_token_resolves_its_wait_from_outside(app, harness, how):
    asked = []

    def ask(ctx, requests, token):
        asked.append((token, requests.build_results(approve_all=True)))

    timeout = timedelta(days=1) if how == "timeout" else None
    answer, refunds = with_refund(app, ask, timeout=timeout)
    job = await answer.enqueue()
    await harness.drain()
    [(token, approval)] = asked
    if how == "fail":
        assert await fail_external_event(app, token, "nobody is in")
    assert await resolve_external_event(app, token, approval) == (how != "timeout")
    await harness.drain()
    expected = {"approve": "refunded", "fail": "nobody is in", "timeout": "no answer came"}
    assert expected[how] in await job.result(0)
    assert (len(asked), len(refunds)) == (1, how == "approve")
    with pytest.raises(ConfigurationError, match="not the token"):
        await resolve_external_event(app, token[:-9], approval)


async def test_a_token_outlasts_a_failed_attempt_to_ask_but_not_a_rewind(app, harness):
    asked = []

    def ask(ctx, requests, token):
        asked.append((token, requests.build_results(approve_all=True)))
        if len(asked) == 1:
            raise ConnectionError("the email went out, but the reply was lost")

    answer, refunds = with_refund(app, ask)
    job = await answer.enqueue()
    await harness.drain()
    assert await resolve_external_event(app, *asked[0])
    await harness.drain()
    assert ("refunded" in await job.result(0), len(asked)) == (True, 2)
    [asking_step] = [each for each in await job.steps() if "__external_event." in each.name]
    assert await job.retry(from_step=asking_step.number)
    await harness.drain()
    assert ((await job.info()).waiting_for.kind, len(asked), len(refunds)) == ("signal", 3, 1)


async def test_a_cancel_stops_the_model_in_mid_answer(app):
    closed = asyncio.Event()

    async def talk(messages, info):
        try:
            yield "Hel"
            await asyncio.Event().wait()
        finally:
            closed.set()

    _, answer = asking(app, FunctionModel(stream_function=talk), stream=tokens)
    job = await answer.enqueue()
    async with Worker(app), asyncio.timeout(WAIT):
        await Reader(job).reaches(["Hel"])
        await job.cancel()
        assert await Reader(job).read() == ["Hel"]
        await closed.wait()
    assert (await job.info()).state == "cancelled"


async def test_a_runs_timeout_is_on_the_workflows_clock(app, harness):
    agent = Agent(TestModel(), name="bot", capabilities=[AsyncQueueDurability()])

    @agent.tool
    async def look(ctx: RunContext) -> str:
        return "seen"

    @app.workflow
    async def answer() -> str:
        return (await agent.run("hello", timeout=60)).output

    job = await answer.enqueue()
    await harness.drain()
    assert "seen" in await job.result(0)


@pytest.mark.parametrize(
    "options", [{"stream": "tokens"}, {"model_retry": 3}, {"tool_timeout": -1}]
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        AsyncQueueDurability(**options)
