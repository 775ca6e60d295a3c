import asyncio
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from pydantic import BaseModel

from asyncqueue import (
    App,
    ConfigurationError,
    InvalidArguments,
    JobNotFound,
    Limit,
    PayloadTooLarge,
)
from asyncqueue.api.app import state_of
from asyncqueue.durable.history import messages
from asyncqueue.workflows import MailboxFull, Signal, gather, sleep, step
from tests.durable.helpers import DAY, ONCE, noting, store_of, suspended, working
from tests.support import eventually
from tests.support.jobs import WAIT, counts, drain


class Decision(BaseModel):
    ok: bool


approved = Signal[Decision]("approved")
number = Signal[int]("number")


def collector(app, count):
    @app.workflow(name="collect")
    async def collect() -> list[int]:
        return [await number.wait() for _ in range(count)]

    return collect


async def test_signals_come_in_order_once_each_from_the_enqueue_on(app):
    job = await collector(app, 4).enqueue()
    for value, id in [(1, "a"), (2, None), (9, "a")]:
        assert await number.send(job, value, id=id)
    async with working(app):
        info = await suspended(job, "signal")
        assert (info.state, info.attempts, info.waiting_for.until) == ("scheduled", 0, None)
        assert (await app.queue().info()).suspended == 1
        await asyncio.to_thread(number.send_sync, job, 3)
        await number.send(job, 9, id="a")
        await number.send(job, 4)
        assert await job.result(WAIT) == [1, 2, 3, 4]

    assert not await number.send(job, 5)
    assert [each.result for each in await job.steps()] == [1, 2, 3, 4]
    await job.delete()
    with pytest.raises(JobNotFound):
        await number.send(job, 6)


async def test_a_signal_between_the_check_and_the_suspension_is_not_lost(make_app):
    async def send_while_suspending(job, call_next):
        try:
            return await call_next()
        except asyncio.CancelledError:
            await number.send(collect.job(job.id), 7)
            raise

    app = make_app(middleware=[send_while_suspending])
    collect = collector(app, 2)
    job = await collect.enqueue()
    await drain(app)
    assert await job.result(0) == [7, 7]


async def test_a_timed_out_wait_never_sees_the_late_signal(app):
    seen = []

    @app.workflow
    async def flow() -> int:
        try:
            seen.append(await number.wait(timeout=0.3))
        except TimeoutError:
            seen.append("timeout")
        late = await number.wait()
        await approved.wait()
        return late

    job = await flow.enqueue()
    await drain(app)

    async def past_the_deadline():
        waiting = (await job.info()).waiting_for
        now = (await store_of(app).inspect(job.queue)).now
        return not waiting or not waiting.until or now > waiting.until.timestamp() * 1000 + 1

    async with app:
        await eventually(past_the_deadline)
    await number.send(job, 7)  # after the deadline, but before any worker has noticed it
    await drain(app)
    await approved.send(job, Decision(ok=True))
    await drain(app)
    assert await job.result(0) == 7
    assert len(seen) >= 2 and set(seen) == {"timeout"}


async def test_a_signal_in_time_counts_though_no_worker_ran_until_later(local, harness):
    @local.workflow
    async def flow() -> Decision:
        return await approved.wait(timeout=60)

    job = await flow.enqueue()
    await harness.advance(59)
    await approved.send(job, Decision(ok=True))
    state_of(local).client.backend.advance(DAY * 1000)
    await harness.drain()
    assert await job.result(0) == Decision(ok=True)


async def test_an_uncaught_timeout_fails_the_job_at_once(local, harness):
    @local.workflow
    async def flow() -> None:
        await approved.wait(timeout=timedelta(days=3))

    began = harness.now
    await flow.enqueue()
    [info] = await harness.drain()
    assert (info.state, info.attempts, info.error.type) == ("failed", 1, "TimeoutError")
    assert harness.now - began == timedelta(days=3)


async def test_concurrent_waits_each_take_a_signal_of_their_own(local, harness):
    @local.workflow
    async def flow() -> list[int]:
        taken = await asyncio.gather(number.wait(), number.wait(), number.wait())
        await sleep(1)
        return taken

    job = await flow.enqueue()
    for values in ([1], [2, 3]):
        for value in values:
            await number.send(job, value)
        await harness.drain()
    assert sorted(await job.result(0)) == [1, 2, 3]


async def test_a_signal_of_the_wrong_type_is_refused_or_else_skipped(local, harness):
    job = await collector(local, 1).enqueue()
    with pytest.raises(InvalidArguments, match="must be a valid integer"):
        await number.send(job, "seven")
    with pytest.raises(PayloadTooLarge):
        await Signal[str]("text").send(job, "x" * (2 << 20))
    with pytest.raises(ConfigurationError, match="sent to a job"):
        await number.send(job.id, 7)
    with pytest.raises(ConfigurationError, match="only in a workflow"):
        await number.wait()

    await Signal("number").send(job, "seven")
    await harness.drain()
    await Signal("number").send(job, 7)
    await harness.drain()
    assert await job.result(0) == [7]
    [wait] = await job.steps()
    assert [error.type for error in wait.errors] == ["InvalidArguments"]


async def test_a_full_mailbox_refuses(local, harness, monkeypatch):
    monkeypatch.setattr(messages, "MAILBOX_SIZE", 2)
    job = await collector(local, 1).enqueue()
    await number.send(job, 1, id="first")
    await number.send(job, 2)
    with pytest.raises(MailboxFull):
        await number.send(job, 3)
    assert await number.send(job, 1, id="first")


async def test_a_workflow_sends_a_signal_once(local, harness):
    collect = collector(local, 2)

    @local.workflow
    async def flow() -> list[int]:
        child = await collect.enqueue()
        await number.send(child, 1)
        await sleep(1)
        await number.send(child, 2)
        return await child.result()

    job = await flow.enqueue()
    await harness.drain()
    assert await job.result(0) == [1, 2]


async def test_a_signal_in_a_transaction_is_sent_if_that_commits(tmp_path):
    app = App(f"sqlite:///{tmp_path}/jobs.db")
    job = await collector(app, 2).enqueue()

    def send():
        connection = sqlite3.connect(tmp_path / "jobs.db", timeout=WAIT)
        assert number.send_sync(job, 9, tx=connection)
        connection.rollback()
        assert all(number.send_sync(job, value, tx=connection) for value in (1, 2))
        connection.commit()
        connection.close()

    async with working(app):
        await suspended(job)
        await asyncio.to_thread(send)
        assert await job.result(WAIT) == [1, 2]
        await eventually(app.queue().counts, counts(completed=1))


async def test_a_signal_in_a_transaction_that_cannot_be_taken_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(messages, "MAILBOX_SIZE", 1)
    app = App(f"sqlite:///{tmp_path}/jobs.db")
    flow = collector(app, 2)
    job = await flow.enqueue()
    await number.send(job, 1)

    def send():
        with closing(sqlite3.connect(tmp_path / "jobs.db", timeout=WAIT)) as connection:
            with pytest.raises(JobNotFound):
                number.send_sync(flow.job("missing"), 1, tx=connection)
            with pytest.raises(MailboxFull):
                number.send_sync(job, 2, tx=connection)
            # The job need not be visible to anyone else yet.
            assert number.send_sync(flow.options(tx=connection).enqueue_sync(), 3, tx=connection)
            connection.commit()

    await asyncio.to_thread(send)
    assert await app.queue().counts() == counts(waiting=2)


@pytest.mark.stores("postgres")
async def test_an_open_transaction_with_a_signal_holds_up_no_worker(app, store_url):
    import asyncpg

    job = await collector(app, 2).enqueue()
    connection = await asyncpg.connect(store_url)
    try:
        async with working(app):
            async with connection.transaction():
                assert await number.send(job, 2, tx=connection)
                await number.send(job, 1)
                await eventually(lambda: _completed(job), 1)
            assert await job.result(WAIT) == [1, 2]
            assert not await number.send(job, 3, tx=connection)
    finally:
        await connection.close()


async def _completed(job):
    return sum(each.state == "completed" for each in await job.steps())


async def test_a_waiting_workflow_holds_no_slot_limit_attempt_or_timeout(app):
    app.queue(limit=Limit(concurrency=1))
    replays = []

    @app.task
    async def double(value: int) -> int:
        return 2 * value

    @app.workflow(retry=ONCE, timeout=WAIT)
    async def flow(value: int) -> int:
        replays.append(value)
        return sum(await gather(double.call(value) for _ in range(3)))

    jobs = await app.enqueue_many(map(flow.call, range(3)))
    await drain(app)
    assert [await job.result(0) for job in jobs] == [0, 6, 12]
    assert sorted(replays) == [0, 0, 1, 1, 2, 2]


async def test_sleeping_uses_none_of_the_timeout(local):
    @local.workflow(retry=ONCE, timeout=1)
    async def flow() -> None:
        for _ in range(3):
            await sleep(0.05)
        await sleep(1.1)

    job = await flow.enqueue()
    async with working(local):
        await job.result(WAIT)
    naps = [each.finished_at - each.started_at for each in await job.steps()]
    assert min(naps) >= timedelta(seconds=0.05) and naps[-1] >= timedelta(seconds=1.1)


async def test_a_wait_ends_while_another_branch_is_in_a_step(local):
    woken, ran = asyncio.Event(), []

    @step
    async def long() -> None:
        ran.append("long")
        await woken.wait()

    @step
    async def wake() -> None:
        woken.set()

    async def branch():
        await sleep(0.02)
        await number.wait()
        await wake()

    @local.workflow
    async def flow() -> None:
        await asyncio.gather(long(), branch())

    job = await flow.enqueue()
    async with working(local):
        await eventually(lambda: _completed(job), 1)
        await number.send(job, 1)
        await job.result(WAIT)
    assert ran == ["long"]


async def in_finally(wait, refund):
    try:
        await wait()
    finally:
        await refund()


async def in_bare_except(wait, refund):
    try:
        await wait()
    except BaseException:
        await refund()


async def swallowed(wait, refund):
    for _ in range(3):
        try:
            return await wait()
        except BaseException:
            continue
    return "early"


async def with_return_exceptions(wait, refund):
    await asyncio.gather(wait(), return_exceptions=True)
    await refund()


async def in_a_task_group(wait, refund):
    async with asyncio.TaskGroup() as group:
        group.create_task(in_finally(wait, refund))


async def shielded(wait, refund):
    try:
        await asyncio.shield(wait())
    finally:
        await asyncio.shield(refund())


async def replaced_by_an_error(wait, refund):
    try:
        await wait()
    except BaseException:
        raise KeyError from None


@pytest.mark.parametrize(
    "shape",
    [
        in_finally,
        in_bare_except,
        swallowed,
        with_return_exceptions,
        in_a_task_group,
        shielded,
        replaced_by_an_error,
    ],
)
async def test_suspending_is_invisible(local, harness, shape):
    ran, heard = [], []
    state_of(local).observers.append(lambda job, outcome, *times: heard.append(outcome))

    @local.workflow
    async def flow() -> str | int | None:
        return await shape(number.wait, noting("refund", ran))

    job = await flow.enqueue()
    [info] = await harness.drain()
    assert (info.state, info.errors, ran, heard) == ("scheduled", (), [], ["suspended"])

    await number.send(job, 1)
    [info] = await harness.drain()
    assert info.state == "completed" and info.result != "early"


async def test_a_named_sleep_keeps_its_time_when_a_deploy_changes_it(local, harness):
    duration = DAY

    @local.workflow
    async def flow() -> None:
        await sleep(duration, name="cool-off")

    began, job = harness.now, await flow.enqueue()
    await harness.advance(0)
    assert str((await job.info()).waiting_for) == "sleep cool-off"
    duration = 5
    assert await job.retry()  # which wakes it, to no effect
    [info] = await harness.drain()
    assert info.state == "completed" and harness.now - began == timedelta(days=1)
