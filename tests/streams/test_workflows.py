"""Streams that a workflow and its steps write, through replays, retries, rewinds and restarts."""

import asyncio
from contextlib import suppress

import pytest

from asyncqueue import App, ConfigurationError, LockLost, Stream, Worker, current_job
from asyncqueue.streams.stored import StoredStreams
from asyncqueue.testing import Harness
from asyncqueue.workflows import Signal, StepFailed, restart, step
from tests.durable.helpers import deploy, suspended
from tests.streams.helpers import AT_ONCE, Reader, items_of, numbers, write
from tests.support.jobs import ONCE, WAIT, drain, reaches

one_store = pytest.mark.stores("memory")
go = Signal[None]("go")


@step
async def say(text: str) -> None:
    await write(text)


@step(retry=AT_ONCE)
def stutter(first: str, then: str, name: str = "tokens", keep_last: int | None = None) -> None:
    stream, is_first = Stream[str](name, keep_last=keep_last), current_job().attempt == 1
    for each in first if is_first else then:
        stream.write_sync(each)
        stream.flush_sync()
    if is_first:
        raise OSError


@pytest.mark.stores("redis", "postgres")
async def test_a_replay_writes_nothing_twice_and_a_steps_retry_withdraws_only_its_own(app):
    @app.workflow
    async def chat() -> None:
        await write("<")
        await stutter("xx", "a")
        await write("|")
        await go.wait()
        await stutter("yy", "")
        await say("b")
        await write(">")

    job = await chat.enqueue()
    reader = Reader(job)
    async with Worker(app):
        await suspended(job, "signal")
        await reader.reaches("<a|")
        await job.replay()
        await go.send(job, None)
        assert await reader.read() == [*"<a|b>"]
    assert reader.rewinds == [1, 3]
    assert await items_of(job) == [*"<a|b>"]
    assert len(await job.steps()) == 4


@pytest.fixture
def interleaved(app):
    """One step's items lie on both sides of another's when the first fails."""
    turns = [asyncio.Event() for _ in range(2)]

    @step(retry=AT_ONCE)
    async def shaky() -> None:
        if current_job().attempt > 1:
            return await write("A")
        await write("x")
        turns[0].set()
        await turns[1].wait()
        await write("y")
        raise OSError

    @step
    async def steady() -> None:
        await turns[0].wait()
        await write(["b" * 40_000, "c" * 40_000])
        turns[1].set()

    @app.workflow(retry=AT_ONCE)
    async def both() -> None:
        await write("<")
        await asyncio.gather(shaky(), steady())

    return both


@pytest.mark.stores("sqlite", "redis")
async def test_a_concurrent_steps_items_outlast_the_others_retry(app, interleaved):
    job = await interleaved.enqueue()
    await drain(app)
    reader = Reader(job)
    assert [each[0] for each in await reader.read()] == [*"<bcA"]
    assert (reader.rewinds, await items_of(job)) == ([1], reader.items)


@one_store
async def test_a_withdrawal_that_is_cut_short_is_made_again(app, interleaved, monkeypatch):
    send, cut = StoredStreams.send, asyncio.Event()

    async def send_part(self, writes):
        if len(writes) == 3 and b'"rewind"' in writes[0].data and not cut.is_set():
            await send(self, writes[:2])
            cut.set()
            await asyncio.Event().wait()
        await send(self, writes)

    monkeypatch.setattr(StoredStreams, "send", send_part)
    job = await interleaved.enqueue()
    async with Worker(app, grace=0), asyncio.timeout(WAIT):
        await cut.wait()
    await drain(app)
    assert [each[0] for each in await items_of(job)] == [*"<bcA"]


@one_store
async def test_a_step_that_a_shutdown_interrupts_is_withdrawn(app):
    runs = []

    @step
    async def slow() -> None:
        runs.append(None)
        if len(runs) == 1:
            await write("x")
            await asyncio.Event().wait()

    @app.workflow
    async def chat() -> None:
        await say("a")
        await slow()

    job = await chat.enqueue()
    async with Worker(app, grace=0):
        await Reader(job).reaches("ax")
    await drain(app)
    assert await items_of(job) == ["a"]


@one_store
async def test_a_reader_goes_on_in_the_store_to_which_a_running_workflow_is_copied(app, tmp_path):
    copied = False

    @step
    async def slow() -> None:
        await write("b" if copied else "x")
        if not copied:
            await asyncio.Event().wait()

    async def chat(round: int) -> None:
        await write(str(round))
        if round == 0:
            await restart(1)
        await slow()

    reader = Reader(await app.workflow(chat).enqueue(0))
    async with Worker(app, grace=0):
        await reader.reaches("01x")
    async with App(f"sqlite:///{tmp_path}/copy.db") as other:
        copied = await app.copy_to(other) == 1
        reader.job = other.workflow(chat).job(reader.job.id)
        await drain(other)
        assert (await reader.read(), reader.rewinds) == ([*"01b"], [2])


@one_store
async def test_a_child_that_its_parents_retry_runs_again_loses_its_items(app):
    broken = [True]

    @app.task(retry=ONCE)
    async def child() -> None:
        await write("x" if broken else "")
        assert not broken

    @app.workflow
    async def parent() -> None:
        with pytest.raises(ConfigurationError, match="item must be"):
            await numbers.write(1, item=1)
        await (await child.options(id="child").enqueue()).result()

    job = await parent.enqueue()
    async with Worker(app):
        await reaches(job, "failed")
        assert await items_of(child.job("child")) == ["x"]
        broken.clear()
        assert await job.retry()
        await job.result(WAIT)
    assert await items_of(child.job("child")) == []


@pytest.mark.stores("sqlite", "redis")
async def test_a_rewound_workflow_withdraws_what_it_forgets(app):
    said = ["b"]

    @step
    async def vary() -> str:
        await write(said[0])
        return said[0].upper()

    @app.workflow
    async def chat() -> None:
        await write("<")
        await say("a")
        await write("|")
        await write(await vary())
        await go.wait()

    job = await chat.enqueue()
    reader = Reader(job)
    await go.send(job, None)
    await drain(app)
    assert await reader.read() == [*"<a|bB"]
    for said[0], number in [("c", 2), ("", 2), ("d", 1), ("d", 3)]:
        assert await job.retry(from_step=number)
        await drain(app)
        assert await reader.read() == [*"<a|", *said[0], *said[0].upper()] == await items_of(job)
    assert reader.rewinds == [3, 3, 1]


@one_store
async def test_a_retry_withdraws_what_the_code_made_of_a_failure(app):
    broken = [True]

    @step(retry=ONCE)
    async def shaky() -> None:
        await write("x" if broken else "a")
        assert not broken

    @app.workflow
    async def chat() -> None:
        await write("<")
        try:
            await shaky()
        except StepFailed:
            await write("!")
            raise

    job = await chat.enqueue()
    await drain(app)
    assert await items_of(job) == [*"<x!"]
    broken.clear()
    assert await job.retry()
    await drain(app)
    assert await items_of(job) == [*"<a"]


@one_store
async def test_a_deploy_that_changes_writes_loses_and_doubles_none(app):
    @app.workflow(retry=ONCE)
    async def chat() -> None:
        await write("12")
        await say("a")
        await write("!")
        raise ValueError

    async def mended() -> None:
        await write("1")
        await say("a")
        await write("3")

    job = await chat.enqueue()
    await drain(app)
    deploy(chat, mended)
    await job.retry()
    await drain(app)
    assert await items_of(job) == [*"12a3"]


@one_store
@pytest.mark.parametrize("keep_last", [None, 2])
async def test_a_stream_goes_on_across_restarts_with_a_replay_at_every_entry(app, keep_last):
    stream = Stream[str]("tokens", keep_last=keep_last)

    @app.workflow
    async def chat(round: int) -> None:
        await stream.write(str(round))
        await stutter("x" * 40, "a", keep_last=keep_last)
        await stream.write("|")
        if round < 2:
            await restart(round + 1)

    with Harness(app) as harness:
        job = await chat.enqueue(0)
        await harness.drain()
        assert await items_of(job, stream) == [*"0a|1a|2a|"][-(keep_last or 9) :]


@one_store
async def test_a_reader_keeps_nothing_of_a_failed_step_whose_items_were_dropped(app):
    stream, reader = Stream[int]("numbers", keep_last=2), []

    @step(retry=AT_ONCE)
    async def count() -> None:
        for number in range(50 if current_job().attempt == 1 else 0):
            await stream.write(number)
            await stream.flush()
            await reader[0].read(follow=False)
        assert current_job().attempt > 1

    @app.workflow
    async def chat() -> None:
        await count()
        await stream.write(-1)

    reader.append(Reader(await chat.enqueue(), stream))
    await drain(app)
    assert (await reader[0].read(), reader[0].rewinds) == ([-1], [0])


@one_store
async def test_a_workflow_writes_while_it_cleans_up(app):
    @app.workflow
    async def chat() -> None:
        try:
            await go.wait()
        finally:
            await write("!")

    job = await chat.enqueue()
    async with Worker(app):
        await suspended(job)
        await job.cancel()
        assert await Reader(job).read() == ["!"]


@one_store
async def test_what_a_step_leaves_running_cannot_write(app):
    left, later = [], asyncio.Event()

    async def linger():
        await later.wait()
        await write("x")

    @step
    async def careless() -> None:
        left.append(asyncio.create_task(linger()))

    @step
    async def check() -> None:
        later.set()
        with pytest.raises(LockLost, match="the step has ended"):
            await left[0]

    @app.workflow
    async def chat() -> None:
        await careless()
        await check()

    job = await chat.enqueue()
    await drain(app)
    assert (await job.result(0), await items_of(job)) == (None, [])


@one_store
async def test_a_workflow_past_the_limit_fails_without_hearing_of_it(make_app):
    app = make_app(max_stream=10)

    @app.workflow
    async def alone() -> None:
        with suppress(Exception):
            await write("abc")

    job = await alone.enqueue()
    await drain(app)
    info = await job.info()
    assert (info.state, info.attempts, info.error.type) == ("failed", 1, "StreamFull")


@one_store
async def test_latest_is_recorded_and_read_is_refused(app):
    @app.workflow
    async def count() -> None:
        await numbers.write(1)
        await go.wait()
        await numbers.write(2)

    @app.workflow
    async def watch(id: str) -> int | None:
        with pytest.raises(ConfigurationError, match="read"):
            await anext(numbers.read(count.job(id)))
        seen = await numbers.latest(count.job(id))
        await go.send(count.job(id), None)
        await count.job(id).result()
        return seen

    counting = await count.enqueue()
    await drain(app)
    job = await watch.enqueue(counting.id)
    await drain(app)
    assert (await job.result(0), await numbers.latest(counting)) == (1, 2)
