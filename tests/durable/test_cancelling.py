import asyncio
from contextlib import suppress

import pytest

from asyncqueue import Retry, current_job
from asyncqueue.api.app import state_of
from asyncqueue.durable.control import access, cancelling, outbox
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.testing import Harness
from asyncqueue.worker.attempt import LockedJob
from asyncqueue.worker.workflows import _Host
from asyncqueue.workflows import Signal, gather, restart, sleep, step
from tests.durable.helpers import DAY, flaky, forever, noting, one_store, states, working
from tests.support import eventually
from tests.support.jobs import counts, drain, reaches

go = Signal[int]("go")


def trip(app, ran, wait):
    book, release = noting("book", ran), noting("release", ran)

    @app.workflow
    async def flow() -> None:
        await book()
        try:
            await wait()
        except BaseException:
            await release()
            raise

    return flow


async def test_a_waiting_workflow_cleans_up_and_then_ends_cancelled(app):
    ran = []
    job = await trip(app, ran, go.wait).enqueue()
    await drain(app)
    assert ran == ["book"]
    assert await job.cancel() and await job.cancel()
    assert not await go.send(job, 1)
    await drain(app)
    assert (ran, (await job.info()).state) == (["book", "release"], "cancelled")
    assert not await job.cancel() and not await job.retry()

    assert await job.retry(from_step=1)
    assert await go.send(job, 1)
    await drain(app)
    assert (await job.result(0), ran) == (None, ["book", "release", "book"])


async def test_a_running_step_is_stopped_before_the_clean_up_starts(app):
    ran = []

    @step
    async def slow() -> None:
        ran.append("slow")
        try:
            await forever()
        finally:
            await asyncio.sleep(0.02)
            ran.append("stopped")

    job = await trip(app, ran, slow).enqueue()
    async with working(app):
        await eventually(lambda: "slow" in ran)
        assert (await states(job))[-1] == (slow.name, "running")
        await job.cancel()
        await reaches(job, "cancelled")
    assert ran == ["book", "slow", "stopped", "release"]


@pytest.mark.parametrize("force", [False, True])
async def test_no_step_starts_once_the_store_has_the_cancel(app, force):
    ran = []
    after = noting("after", ran)

    @step
    async def cancel_itself() -> None:
        await asyncio.shield(job.cancel(force=force))

    async def rest():
        await cancel_itself()
        await after()

    job = await trip(app, ran, rest).enqueue()
    await drain(app)
    await reaches(job, "cancelled")
    assert ran == ["book"] if force else ran == ["book", "release"]


@one_store
async def test_no_step_starts_after_a_cancel_that_found_no_history(app, monkeypatch):
    ran, writing, looked, written = [], asyncio.Event(), asyncio.Event(), asyncio.Event()
    book, flush, change = noting("book", ran), Journal.flush, access.change

    async def flush_between_the_look_and_the_change(journal, **options):
        writing.set()
        await looked.wait()
        await flush(journal, **options)
        written.set()
        await cancelled

    async def change_after_the_write(client, queue, asked):
        if asked.action == "cancel":
            looked.set()
            await written.wait()
        return await change(client, queue, asked)

    @app.workflow
    async def flow() -> None:
        await book()

    monkeypatch.setattr(Journal, "flush", flush_between_the_look_and_the_change)
    monkeypatch.setattr(access, "change", change_after_the_write)
    monkeypatch.setattr(LockedJob, "lose_lock", lambda job: None)  # the news is still on its way
    monkeypatch.setattr(_Host, "lose_lock", lambda host: host.cancelled())
    job = await flow.enqueue()
    draining = asyncio.create_task(drain(app))
    await writing.wait()
    cancelled = asyncio.create_task(job.cancel())
    await draining
    assert ((await job.info()).state, ran) == ("cancelled", [])


async def test_a_workflow_that_has_not_started_is_cancelled_at_once(app):
    ran = []
    job = await trip(app, ran, lambda: asyncio.sleep(0)).enqueue()
    assert await job.cancel()
    assert (await job.info()).state == "cancelled"
    assert await job.retry()
    await drain(app)
    assert (await job.result(0), ran) == (None, ["book"])


@pytest.mark.parametrize("replay", [False, True])
async def test_every_branch_cleans_up_once_however_long_it_takes(local, replay):
    ran = []
    release = noting("release", ran)

    async def branch(number):
        try:
            await go.wait()
        finally:
            await asyncio.sleep(number * DAY)
            await release(number)

    @local.workflow
    async def flow() -> str:
        stray = asyncio.create_task(branch(3))
        try:
            await asyncio.gather(branch(1), branch(2))
        except asyncio.CancelledError:
            return "swallowed"
        return await stray

    with Harness(local, replay=replay) as harness:
        job = await flow.enqueue()
        await harness.drain()
        assert await local.queue().cancel_jobs() == 1
        [info] = await harness.drain()
        assert (info.state, ran) == ("cancelled", ["release1", "release2", "release3"])
        assert not await job.cancel()


async def test_a_clean_up_that_fails_fails_the_job_and_a_retry_finishes_it(local, harness):
    release = flaky("release")

    @local.workflow
    async def flow() -> None:
        try:
            await go.wait()
        finally:
            await release()

    job = await flow.enqueue()
    await harness.drain()
    await job.cancel()
    [info] = await harness.drain()
    assert (info.state, info.error.type) == ("failed", "StepFailed")
    release.broken = False
    assert await job.retry()
    [info] = await harness.drain()
    assert (info.state, release.runs) == ("cancelled", {0: 2})


async def test_a_workflow_that_waits_for_its_own_retry_cleans_up_now(local, harness):
    ran, broken = [], True
    release = noting("release", ran)

    @local.workflow(retry=Retry(attempts=3, base=DAY, cap=DAY))
    async def flow() -> None:
        assert not broken
        try:
            await go.wait()
        finally:
            await release()

    job = await flow.enqueue()
    await harness.advance(0)
    broken = False
    await job.cancel()
    [info] = await harness.advance(0)
    assert (info.state, ran) == ("cancelled", ["release"])


async def test_a_cancelled_workflow_does_not_restart(local, harness):
    @local.workflow
    async def flow() -> None:
        try:
            await go.wait()
        finally:
            await restart()

    job = await flow.enqueue()
    await harness.drain()
    await job.cancel()
    [info] = await harness.drain()
    assert info.state == "cancelled"


async def test_children_clean_up_too_and_those_of_a_clean_up_are_spared(local, harness):
    ran = []
    child = trip(local, ran, go.wait)

    @local.task
    async def apologise() -> None:
        ran.append("apologise")

    @local.workflow(name="parent")
    async def parent() -> None:
        try:
            await (await child.enqueue()).result()
        finally:
            await sleep(60)
            await apologise.options(delay=60).enqueue()

    job = await parent.enqueue()
    await harness.drain()
    await job.cancel()
    await harness.advance(1)
    assert ran == ["book", "release"]
    await harness.drain()
    assert ran == ["book", "release", "apologise"]
    assert await local.queue().counts() == counts(cancelled=2, completed=1)


async def test_a_gather_that_outlives_a_cancel_adds_no_more_children(local, harness):
    endings = []

    @local.task
    async def child() -> None: ...

    @local.workflow
    async def parent() -> None:
        calls = [child.options(delay=10).call() for _ in range(4)]
        branch = asyncio.create_task(gather(calls, limit=1, return_exceptions=True))
        try:
            await asyncio.shield(branch)
        finally:
            endings[:] = [type(each).__name__ for each in await branch]

    job = await parent.enqueue()
    await harness.advance(15)
    await job.cancel()
    await harness.drain()
    assert endings == ["NoneType", *["JobCancelled"] * 3]
    assert len(harness.enqueued(child)) == 2


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("options", [{"key": "k", "debounce": 0.01}, {"id": "shared"}], ids=str)
async def test_a_child_that_another_has_asked_for_is_spared(app, options, force):
    @app.task(queue="children")
    async def child() -> int:
        return 7

    @app.workflow
    async def parent() -> int:
        return await (await child.options(**options).enqueue()).result()

    first, second = await parent.enqueue(), await parent.enqueue()
    await drain(app, queues=["default"])
    await first.cancel(force=force)
    await drain(app, queues=["default"])
    async with working(app):
        assert await second.result(10) == 7


@pytest.mark.parametrize("seen", [False, True])
async def test_a_retry_at_once_after_a_cancel_runs_the_children_again(app, seen):
    @app.workflow(queue="children")
    async def child(number: int) -> int:
        return number + await go.wait()

    @app.workflow
    async def parent() -> list[int]:
        return await gather(child.options(id=f"child-{n}").call(n) for n in range(2))

    job = await parent.enqueue()
    await drain(app)
    await job.cancel()
    if seen:  # the children have been asked to clean up, and haven't heard yet
        await drain(app, queues=["default"])
    assert await job.retry()
    await drain(app, queues=["default"])
    for number in range(2):
        assert await go.send(child.job(f"child-{number}"), 10)
    await drain(app)
    assert await job.result(0) == [10, 11]


async def test_a_slow_delivery_of_a_cancel_spares_the_children_of_the_retry(app, monkeypatch):
    @app.task(queue="children")
    async def child() -> int:
        return 7

    @app.workflow
    async def parent() -> int:
        return await (await child.enqueue()).result()

    job = await parent.enqueue()
    await drain(app, queues=["default"])
    cancel = cancelling.cancel

    async def retry_first(client, queue, jobs, **options):
        if queue == "children":
            monkeypatch.undo()
            await asyncio.sleep(0.005)  # a store's clock counts milliseconds
            assert await job.retry()
            await drain(app, queues=["default"])
        return await cancel(client, queue, jobs, **options)

    monkeypatch.setattr(cancelling, "cancel", retry_first)
    await job.cancel(force=True)
    await outbox.deliver(state_of(app).client, "default")
    await drain(app)
    assert await job.result(0) == 7


@one_store
async def test_a_childs_signal_between_a_cancel_and_a_retry_is_kept(app):
    sent = []

    @app.task(queue="children")
    async def child(parent_id: str) -> None:
        sent.append(await go.send(parent.job(parent_id), 7))

    @app.workflow
    async def parent() -> int:
        await child.enqueue(current_job().id)
        return await go.wait()

    job = await parent.enqueue()
    await drain(app, queues=["default"])
    await job.cancel()
    await drain(app, queues=["children"])
    await drain(app)
    assert (sent, (await job.info()).state) == ([False], "cancelled")
    assert await job.retry()
    await drain(app)
    assert await job.result(0) == 7


@pytest.mark.parametrize("found", ["waiting", "active"])
async def test_a_workflow_enqueued_by_name_cleans_up_if_it_starts_during_the_cancel(
    app, monkeypatch, found
):
    ran, may_load = [], asyncio.Event()
    job = await app.enqueue(f"{__name__}.flow")  # before the app knows that it is a workflow
    trip(app, ran, go.wait)
    load, change = Journal.load, access.change

    async def load_later(journal):
        await may_load.wait()
        await load(journal)

    async def change_once_started(client, queue, asked):
        if asked.action == "cancel" and not may_load.is_set():
            may_load.set()
            await app.queue().resume()
            await eventually(lambda: has_waited_or_ended(job))
        return await change(client, queue, asked)

    async def has_waited_or_ended(job):
        info = await job.info()
        return info.finished or info.waiting_for

    monkeypatch.setattr(Journal, "load", load_later)
    monkeypatch.setattr(access, "change", change_once_started)
    if found == "waiting":
        await app.queue().pause()
    async with working(app):
        await reaches(job, found)
        await job.cancel()
        await reaches(job, "cancelled")
    assert ran == (["book", "release"] if found == "waiting" else [])


async def test_a_branch_whose_task_group_has_failed_still_times_out_and_is_cancelled(app):
    ran = []
    note = noting("timed out", ran)

    async def fail() -> None:
        raise ValueError

    async def branch() -> None:
        try:
            async with asyncio.timeout(0.01):
                with suppress(ExceptionGroup):
                    async with asyncio.TaskGroup() as group:
                        group.create_task(fail())
                await forever()
        except TimeoutError:
            await note()
        await Signal[int]("never").wait()

    @app.workflow
    async def flow() -> None:
        left_behind = asyncio.create_task(branch())
        await go.wait()
        await left_behind

    job = await flow.enqueue()
    async with working(app):
        await eventually(lambda: ran, ["timed out"])
        assert await job.cancel()
        await reaches(job, "cancelled")
