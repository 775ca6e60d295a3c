import asyncio
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from asyncqueue import ConfigurationError, Depends, Fail, Limit, Requeue, Retry, Snooze, current_job
from asyncqueue.durable.runtime import runner
from asyncqueue.testing import Harness
from asyncqueue.workflows import Signal, StepFailed, sleep, step
from tests.durable.helpers import DAY, ONCE, flaky, noting, states, store_of, suspended, working
from tests.support.jobs import WAIT, drain


@dataclass
class Receipt:
    total: Decimal
    at: datetime
    lines: tuple[int, ...]


async def test_a_recorded_step_never_runs_again_and_keeps_its_type(app):
    seen, ran, go = [], [], Signal[None]("go")
    receipt = Receipt(Decimal("1.50"), datetime(2030, 1, 1, tzinfo=UTC), (1, 2))

    @step
    def charge(order: int) -> Receipt:
        ran.append(threading.current_thread() is not threading.main_thread())
        return receipt

    @app.workflow
    async def fulfil(order: int) -> Receipt:
        seen.append(await charge(order))
        await go.wait()
        return seen[-1]

    job = await fulfil.enqueue(7)
    async with working(app):
        await suspended(job, "signal")
        await go.send(job, None)
        assert await job.result(WAIT) == receipt

    assert ran == [True]
    assert seen == [receipt, receipt]
    assert seen[0] is not receipt  # the first run gets the decoded value too
    first, second = await job.steps()
    assert (first.number, first.kind, first.state) == (1, "step", "completed")
    assert (first.arguments, first.result["total"]) == ('{"order":7}', "1.50")
    assert first.started_at <= first.finished_at <= second.finished_at
    assert (second.number, second.kind, second.name) == (2, "signal", "go")
    assert (await job.info()).attempts == 1


async def test_a_step_cannot_change_the_workflows_objects(local, harness):
    @step
    async def consume(items: list[int]) -> int:
        return items.pop()

    @local.workflow
    async def flow() -> list[int]:
        items = [1, 2]
        return [await consume(items), *items]

    job = await flow.enqueue()
    await harness.drain()
    assert await job.result(0) == [2, 1, 2]


async def test_a_step_has_its_own_attempts_and_a_long_backoff_suspends(local, harness):
    tries = []

    @step(retry=Retry(attempts=3, base=DAY, cap=DAY, jitter=False))
    async def charge() -> None:
        job = current_job()
        tries.append((job.attempt, job.last_attempt, job.step_key))
        raise ConnectionError("down")

    @local.workflow(retry=Retry(attempts=9))
    async def flow() -> None:
        await charge()

    began, job = harness.now, await flow.enqueue()
    await harness.advance(0)
    waiting = (await job.info()).waiting_for
    assert (waiting.kind, waiting.name) == ("retry", charge.name)
    assert waiting.until == began + timedelta(days=1)

    [info] = await harness.drain()
    assert [each[:2] for each in tries] == [(1, False), (2, False), (3, True)]
    assert len({each[2] for each in tries}) == 1
    assert (info.state, info.attempts, info.error.type) == ("failed", 1, "StepFailed")
    assert 'raise ConnectionError("down")' in info.error.traceback
    [record] = await job.steps()
    assert [error.attempt for error in record.errors] == [1, 2, 3]


async def test_a_failure_is_the_same_on_the_first_run_and_on_replay(local, harness):
    charge, caught = flaky("charge"), []

    @local.workflow
    async def flow() -> None:
        try:
            await charge()
        except StepFailed as failure:
            caught.append((failure.step, failure.error, failure.__cause__, failure.__context__))
        await sleep(1)

    await flow.enqueue()
    [info] = await harness.drain()
    assert info.state == "completed" and charge.runs == {0: 1}
    assert caught[0] == caught[1] and caught[0][1].type == "ConnectionError"


async def test_fail_snooze_and_a_timeout_work_in_a_step(local, harness):
    runs = []

    @step
    async def steer(how: str) -> str:
        runs.append((how, current_job().attempt))
        if how == "fail":
            raise Fail("no such card")
        if len(runs) < 4:
            raise Snooze(DAY)
        return how

    @step(timeout=0.01, retry=ONCE)
    async def hang() -> None:
        await asyncio.Event().wait()

    @step
    async def misfit() -> int:
        return "text"

    @local.workflow
    async def flow() -> list[str]:
        outcomes = []
        for call in (lambda: steer("fail"), lambda: steer("snooze"), hang, misfit):
            try:
                outcomes.append(await call())
            except StepFailed as failure:
                outcomes.append(failure.error.type)
        return outcomes

    began, job = harness.now, await flow.enqueue()
    await harness.drain()
    assert await job.result(0) == ["Fail", "snooze", "TimeoutError", "InvalidResult"]
    assert runs == [("fail", 1), ("snooze", 1), ("snooze", 1), ("snooze", 1)]
    assert harness.now - began == timedelta(days=2)


async def test_a_steps_snooze_can_hold_the_queue(local, harness):
    began, started = harness.now, []

    @step
    async def call() -> None:
        if harness.now == began:
            raise Snooze(60, scope="queue")

    @local.workflow
    async def flow() -> None:
        await call()

    @local.task
    async def other() -> None:
        started.append(harness.now - began)

    job = await flow.enqueue()
    await other.options(delay=1).enqueue()
    await harness.drain()
    assert started == [timedelta(seconds=60)] and (await job.info()).state == "completed"


async def test_a_timed_out_thread_is_not_retried_beside_itself(local, harness):
    events = []

    @step(timeout=0.02, retry=Retry(attempts=2, base=0))
    def slow() -> None:
        job = current_job()
        events.append(f"start {job.attempt}")
        while job.attempt == 1 and not job.interrupted:
            threading.Event().wait(0.005)
        events.append(f"end {job.attempt}")

    @local.workflow
    async def flow() -> None:
        await slow()

    await flow.enqueue()
    await harness.drain()
    assert events == ["start 1", "end 1", "start 2", "end 2"]


async def test_any_other_error_follows_the_workflows_retry_and_keeps_the_history(local, harness):
    ran = []
    charge = noting("charge", ran)

    @local.workflow(retry=Retry(attempts=3))
    async def flow() -> None:
        await charge()
        raise KeyError("bug")

    await flow.enqueue()
    [info] = await harness.drain()
    assert (info.state, info.attempts, info.error.type, ran) == (
        "failed",
        3,
        "KeyError",
        ["charge"],
    )


async def test_outside_a_workflow_and_inside_a_step_a_step_runs_once_unrecorded(local, harness):
    inner = flaky("inner", retry=Retry(attempts=5))
    with pytest.raises(ConnectionError):
        await inner(1)

    @step(name="outer", retry=ONCE)
    async def outer() -> None:
        await inner(2)

    @local.workflow
    async def flow() -> None:
        await outer()

    job = await flow.enqueue()
    await harness.drain()
    assert inner.runs == {1: 1, 2: 1}
    assert await states(job) == [("outer", "failed")]


async def test_a_steps_dependency_that_needs_a_request_stops_the_worker_from_starting(local):
    fastapi = pytest.importorskip("fastapi")

    def user(request: fastapi.Request): ...

    @step
    async def greet(who: object = Depends(user)) -> None: ...

    async def helper():
        await greet()

    @local.workflow
    async def flow() -> None:
        await helper()

    with pytest.raises(ConfigurationError, match=r"user\(\) needs 'request'"):
        async with working(local):
            pass


async def test_steps_get_dependencies_and_a_harness_replaces_them(local):
    events = []

    async def connection():
        raise AssertionError("the real one")
        yield

    def fake():
        events.append("open")
        yield "fake"
        events.append("close")

    @step
    async def query(number: int, db: str = Depends(connection)) -> str:
        return f"{db} {number}"

    @local.workflow
    async def flow() -> list[str]:
        return [await query(1), await query(2)]

    with Harness(local, overrides={connection: fake}) as harness:
        job = await flow.enqueue()
        await harness.drain()
        assert await job.result(0) == ["fake 1", "fake 2"]
        assert await query(3) == "fake 3"
    assert events == ["open", "close"] * 3
    with pytest.raises(AssertionError, match="the real one"):
        await query(4)


async def test_a_chosen_id_replaces_the_arguments_and_the_occurrence(local, harness):
    ran, replays = [], []
    charge = noting("charge", ran).options(id="the-charge")

    @local.workflow
    async def flow() -> list[str]:
        replays.append(None)
        results = [*await asyncio.gather(charge(len(replays)), charge(8)), await charge(9)]
        await sleep(1)
        return results

    job = await flow.enqueue()
    await harness.drain()
    assert (await job.result(0), ran, len(replays)) == (["charge1"] * 3, ["charge1"], 2)


async def test_a_branch_gets_its_turns_at_a_limiter_while_another_waits(local, harness):
    limiter, go, ran = local.limiter("api", Limit(rate="1/min")), Signal[None]("go"), []
    call = noting("call", ran)

    async def limited():
        for number in range(3):
            async with limiter.acquire():
                await call(number)

    @local.workflow
    async def flow() -> None:
        await asyncio.gather(go.wait(), limited())

    began = harness.now
    await flow.enqueue()
    [info] = await harness.drain()
    assert ran == ["call0", "call1", "call2"] and info.waiting_for.name == "go"
    assert timedelta(minutes=2) <= harness.now - began < timedelta(minutes=3)


@pytest.mark.parametrize("limit", ["entries", "bytes"])
async def test_a_history_past_its_limit_fails_at_once_and_runs_no_compensation(
    local, harness, monkeypatch, limit
):
    ran = []
    work, refund = noting("work", ran), noting("refund", ran)
    if limit == "entries":
        monkeypatch.setattr(runner, "MAX_CALLS", 20)

    @local.workflow(max_history="3KB" if limit == "bytes" else "1MB")
    async def flow() -> None:
        try:
            for number in range(100):
                await work(number)
        finally:
            await refund()

    job = await flow.enqueue()
    [info] = await harness.drain()
    assert (info.state, info.attempts, info.error.type) == ("failed", 1, "WorkflowTooLarge")
    assert ("max_history" if limit == "bytes" else "20 steps") in info.error.message
    assert "refund" not in ran and 10 < len(await job.steps()) < 40


async def test_a_long_history_replays_in_order(app):
    go, ran = Signal[None]("go"), []
    work = noting("work", ran)

    @app.workflow
    async def flow() -> list[str]:
        results = await asyncio.gather(*map(work, range(600)))
        await go.wait()
        return results

    job = await flow.enqueue()
    async with working(app):
        await suspended(job)
        await go.send(job, None)
        assert await job.result(WAIT) == ran == [f"work{number}" for number in range(600)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retry": Requeue()}, "takes a Retry"),
        ({"isolate": True}, "unknown step option 'isolate'"),
        ({"timeout": 0}, "timeout must be more than 0"),
        ({"name": ""}, "name must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        step(**options)(lambda: None)


async def test_a_retry_with_no_delay_is_due_at_once_though_the_store_is_slow(app, monkeypatch):
    attempt = flaky("attempt", retry=Retry(attempts=2, base=0))

    @app.workflow
    async def flow() -> None:
        await attempt()

    job = await flow.enqueue()
    async with app:
        read = store_of(app).read_journal

        async def read_slowly(*args, **options):
            await asyncio.sleep(0.3)
            return await read(*args, **options)

        monkeypatch.setattr(store_of(app), "read_journal", read_slowly)
        await drain(app)
    assert ((await job.info()).state, attempt.runs[0]) == ("failed", 2)
