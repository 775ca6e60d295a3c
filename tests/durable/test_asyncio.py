"""asyncio's own timers, races and refusals in a workflow's code."""

import asyncio
import contextvars
import gc
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import anyio
import pytest

from asyncqueue import Depends
from asyncqueue.testing import Harness
from asyncqueue.workflows import Signal, now, sleep, step
from tests.durable.helpers import DAY, forever, noting, one_store, states, suspended, working
from tests.support.jobs import WAIT, drain

go, approve, reject = Signal[int]("go"), Signal[int]("approve"), Signal[int]("reject")


@pytest.fixture(params=[False, True], ids=["", "replaying"])
def harness(local, request):
    with Harness(local, replay=request.param) as harness:
        yield harness


async def by_timeout(seconds):
    async with asyncio.timeout(seconds):
        await sleep(3 * DAY)


async def by_wait_for(seconds):
    await asyncio.wait_for(go.wait(), seconds)


async def by_wait(seconds):
    done, _ = await asyncio.wait([asyncio.create_task(asyncio.sleep(3 * DAY))], timeout=seconds)
    assert not done
    raise TimeoutError


async def by_anyio(seconds):
    with anyio.fail_after(seconds):
        async with anyio.create_task_group() as group:
            group.start_soon(go.wait)
            await anyio.sleep(3 * DAY)


@pytest.mark.parametrize("wait", [by_timeout, by_wait_for, by_wait, by_anyio])
async def test_a_timeout_fires_across_a_suspension(local, harness, wait):
    @local.workflow
    async def flow() -> timedelta:
        began = now()
        with pytest.raises(TimeoutError):
            await wait(DAY + 0.001)
        waited = now() - began
        await asyncio.sleep(60)
        return waited

    began = harness.now
    job = await flow.enqueue()
    await harness.advance(60)
    assert (await job.info()).waiting_for.until == began + timedelta(days=1, milliseconds=1)
    await harness.drain()
    assert await job.result(0) == timedelta(days=1, milliseconds=1)


async def test_a_timeout_fires_on_a_real_clock(app):
    @app.workflow
    async def flow() -> float:
        began = now()
        with pytest.raises(TimeoutError):
            await by_timeout(0.3)
        return (now() - began).total_seconds()

    async with working(app):
        began = time.monotonic()
        assert await (await flow.enqueue()).result(WAIT) >= 0.3
        assert time.monotonic() - began >= 0.3


async def test_a_step_that_timed_out_is_not_run_again_by_a_replay(local, harness):
    ran = []
    fallback = noting("fallback", ran)

    @step(name="charge")
    async def charge() -> None:
        ran.append("charge")
        try:
            await forever()
        finally:
            await asyncio.sleep(0.02)
            ran.append("stopped")

    @local.workflow
    async def flow() -> str:
        try:
            await asyncio.wait_for(charge(), 0.05)
            branch = "charged"
        except TimeoutError:
            branch = await fallback()
        await sleep(DAY)
        return branch

    job = await flow.enqueue()
    await harness.drain()
    assert (await job.result(0), ran) == ("fallback", ["charge", "stopped", "fallback"])
    assert (await states(job))[:2] == [("charge", "cancelled"), ("asyncio timer", "completed")]


@pytest.mark.parametrize("first", [approve, reject], ids=lambda each: each.name)
async def test_the_signal_that_came_first_wins_a_race_and_the_other_stays(app, first):
    second = reject if first is approve else approve

    @app.workflow
    async def flow() -> list[int]:
        racers = [asyncio.create_task(each.wait()) for each in (approve, reject)]
        done, rest = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        for task in rest:
            task.cancel()
        await go.wait()
        return [*(task.result() for task in done), await second.wait()]

    job = await flow.enqueue()
    await drain(app)
    await first.send(job, 1)
    await second.send(job, 2)
    await drain(app)
    await go.send(job, 0)
    await drain(app)
    assert await job.result(0) == [1, 2]


@pytest.mark.parametrize(("delay", "winner"), [(5, "signal"), (15, "timer")])
async def test_a_signal_and_a_timer_are_ordered_though_no_worker_ran(local, harness, delay, winner):
    @local.workflow
    async def flow() -> str:
        try:
            await asyncio.wait_for(go.wait(), 10)
        except TimeoutError:
            return "timer"
        return "signal"

    job = await flow.enqueue()
    await harness.advance(0)
    await local.queue().pause()
    await harness.advance(delay)
    await go.send(job, 1)
    await harness.advance(60)
    await local.queue().resume()
    await harness.drain()
    assert await job.result(0) == winner


@pytest.mark.parametrize("child_first", [False, True])
async def test_a_child_and_a_signal_are_ordered_though_no_worker_ran(app, child_first):
    @app.task(queue="children")
    async def child() -> int:
        return 2

    @app.workflow
    async def flow() -> list[int]:
        racers = [go.wait(), (await child.enqueue()).result()]
        return [await each for each in asyncio.as_completed(racers)]

    job = await flow.enqueue()
    await drain(app, queues=["default"])
    if child_first:
        await drain(app, queues=["children"])
    await go.send(job, 1)
    await drain(app, queues=["children"])
    await drain(app, queues=["default"])
    assert await job.result(0) == ([2, 1] if child_first else [1, 2])


async def test_a_late_worker_costs_a_later_timeout_none_of_its_time(local, harness):
    charge = noting("charge", [])

    @local.workflow
    async def flow() -> str:
        await asyncio.sleep(10)
        return await asyncio.wait_for(charge(), 5)

    job = await flow.enqueue()
    await harness.advance(0)
    await local.queue().pause(duration=60)
    await harness.drain()
    assert await job.result(0) == "charge"


async def test_a_retry_starts_an_uncaught_timeout_again(local, harness):
    @local.workflow
    async def flow() -> int:
        async with asyncio.timeout(DAY):
            return await go.wait()

    job = await flow.enqueue()
    [info] = await harness.drain()
    assert (info.state, info.attempts, info.error.type) == ("failed", 1, "TimeoutError")
    assert await job.retry()
    await harness.advance(DAY - 1)
    await go.send(job, 7)
    await harness.drain()
    assert await job.result(0) == 7


async def test_sets_of_tasks_and_coroutines_have_one_order(local, harness):
    seen = noting("seen", [])

    async def take(number):
        return f"{number}:{await go.wait()}"

    @local.workflow
    async def flow() -> None:
        for each in asyncio.as_completed([take(number) for number in range(8)]):
            await seen(await each)
        done, _ = await asyncio.wait([asyncio.create_task(take(number)) for number in range(8)])
        await seen(" ".join(task.result() for task in done))
        await sleep(1)

    job = await flow.enqueue()
    for number in range(16):
        await go.send(job, number)
        await harness.advance(0)
    await harness.drain()
    await job.result(0)


async def test_a_deeply_nested_branch_runs_before_the_workflow_is_suspended(local, harness):
    ran = []
    work = noting("work", ran)

    async def nested(depth):
        await (asyncio.gather(nested(depth - 1)) if depth else work(1))
        if depth == 100:
            await work(2)

    @local.workflow
    async def flow() -> None:
        await asyncio.gather(nested(100), go.wait())

    await flow.enqueue()
    [info] = await harness.drain()
    assert (ran, info.waiting_for.name) == (["work1", "work2"], "go")


async def test_a_suspension_is_no_cancellation(local, harness):
    heard = []

    @local.workflow
    async def flow() -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(sleep(DAY))
        except (asyncio.CancelledError, Exception) as error:
            heard.append(error)
            raise

    job = await flow.enqueue()
    await harness.drain()
    assert (await job.result(0), heard) == (None, [])


async def test_a_wait_until_a_time_that_has_passed_is_over(local, harness):
    @local.workflow
    async def flow() -> None:
        await sleep(timedelta(seconds=-1))
        await sleep(-0.5)
        with pytest.raises(TimeoutError):
            await go.wait(timeout=-1)

    began = harness.now
    job = await flow.enqueue()
    await harness.drain()
    assert (await job.result(0), harness.now) == (None, began)


async def own_socket():
    with socket.create_server(("127.0.0.1", 0)) as server:
        await asyncio.open_connection(*server.getsockname())


async def a_future_of_a_pool():
    with ThreadPoolExecutor() as pool:
        await asyncio.wrap_future(pool.submit(int))


@pytest.mark.parametrize(
    "work",
    [
        own_socket,
        a_future_of_a_pool,
        lambda: asyncio.to_thread(int),
        lambda: anyio.to_thread.run_sync(int),
        lambda: asyncio.create_subprocess_exec("true"),
    ],
    ids=["socket", "future", "thread", "anyio", "subprocess"],
)
async def test_what_cannot_be_replayed_fails_at_once(local, harness, work):
    @local.workflow
    async def flow() -> None:
        await asyncio.gather(work(), go.wait())

    await flow.enqueue()
    [info] = await harness.drain()
    assert (info.state, info.attempts, info.error.type) == ("failed", 1, "NotDurable")
    assert "move it into a step" in info.error.message


@pytest.mark.parametrize("how", ["event", "spin", "outside"])
async def test_a_wait_that_nothing_durable_can_end_fails_at_once(local, how, monkeypatch):
    monkeypatch.setattr("asyncqueue.durable.runtime.scheduler._MOST_STRETCHES", 3)
    outside = asyncio.get_running_loop().create_future()

    @local.workflow
    async def flow() -> None:
        while how == "spin":
            await asyncio.sleep(0)
        await (outside if how == "outside" else forever())

    job = await flow.enqueue()
    await drain(local)
    info = await job.info()
    assert (info.state, info.attempts) == ("failed", 1)
    assert "move it into a step" in info.error.message + info.error.traceback


@pytest.mark.parametrize("awaited", [False, True])
async def test_the_error_of_a_task_is_reported_if_nothing_ever_awaits_it(local, harness, awaited):
    reported = []
    asyncio.get_running_loop().set_exception_handler(
        lambda _, context: reported.append(type(context["exception"]))
    )

    async def fail():
        raise KeyError

    @local.workflow
    async def flow() -> None:
        task = asyncio.create_task(fail())
        await sleep(DAY)
        if awaited:
            await asyncio.gather(task, return_exceptions=True)

    await flow.enqueue()
    await harness.drain()
    gc.collect()
    assert set(reported) == (set() if awaited else {KeyError})


async def test_a_task_with_a_context_of_its_own_is_still_in_the_workflow(local, harness):
    ran = []
    work = noting("work", ran)

    @local.workflow
    async def flow() -> None:
        await asyncio.create_task(work(), context=contextvars.Context())
        await sleep(DAY)

    job = await flow.enqueue()
    await harness.drain()
    assert (await job.result(0), ran) == (None, ["work"])


async def test_a_workflows_own_dependencies_may_do_io(local, harness):
    async def setting():
        yield await asyncio.to_thread(int, "7")

    @local.workflow
    async def flow(base: int, value: int = Depends(setting)) -> int:
        await sleep(DAY)
        return base + value

    job = await flow.enqueue(1)
    await harness.drain()
    assert await job.result(0) == 8


@one_store
async def test_a_race_with_a_running_step_ends_when_the_signal_comes(app):
    started = asyncio.Event()

    @step
    async def slow() -> int:
        started.set()
        await forever()

    @app.workflow
    async def flow() -> int:
        racers = [asyncio.create_task(slow()), asyncio.create_task(go.wait())]
        [winner], [loser] = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await approve.wait()
        return winner.result()

    job = await flow.enqueue()
    async with working(app):
        await started.wait()
        await go.send(job, 3)
        await suspended(job)
        await approve.send(job, 0)
        assert await job.result(WAIT) == 3
