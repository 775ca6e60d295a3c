"""Writing from tasks and batches, and what their retries withdraw."""

import asyncio
from contextvars import copy_context
from datetime import datetime
from threading import Thread
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from asyncqueue import (
    App,
    ConfigurationError,
    Fail,
    InvalidArguments,
    LockLost,
    NoCurrentJob,
    PayloadTooLarge,
    Snooze,
    Stream,
    StreamFull,
    Worker,
    current_job,
)
from asyncqueue.api.app import state_of
from asyncqueue.streams.chunks import topic_of
from asyncqueue.streams.stored import StoredStreams
from asyncqueue.testing import Harness, as_job
from tests.streams import tasks
from tests.streams.helpers import AT_ONCE, Reader, items_of, numbers, tokens, write
from tests.support import eventually
from tests.support.jobs import HOUR, ONCE, WAIT, crash_with, drain, reaches

one_store = pytest.mark.stores("memory")


async def test_a_reader_gets_each_item_while_the_job_runs_and_ends_with_it(app):
    go = asyncio.Event()

    @app.task
    async def talk() -> None:
        await write("ab")
        await numbers.write(1)
        await go.wait()
        await write("c\n")

    job = await talk.enqueue()
    reader = Reader(job)
    reading = asyncio.create_task(reader.read())
    async with Worker(app):
        await eventually(lambda: reader.items, ["a", "b"])
        go.set()
        assert await reading == ["a", "b", "c", "\n"]
    assert await job.streams() == ["tokens", "numbers"]
    assert await items_of(job, numbers) == [1]
    assert await job.delete()
    assert await StoredStreams(state_of(app).client, job.queue, job.id).names() == []


@pytest.mark.stores("redis", "postgres")
async def test_more_than_the_buffer_holds_is_stored_in_order_before_the_outcome(app):
    lines = [f"{n:01000}" for n in range(3000)]

    @app.task
    def talk() -> None:
        for line in lines:
            tokens.write_sync(line)

    job = await talk.enqueue()
    async with Worker(app):
        await job.result(WAIT)
    assert await asyncio.to_thread(lambda: [each.value for each in tokens.read_sync(job)]) == lines
    assert await asyncio.to_thread(tokens.latest_sync, job) == lines[-1]


@one_store
async def test_threads_and_other_event_loops_share_one_stream(app):
    @app.task
    def talk() -> None:
        def count(start):
            asyncio.run(write(range(start, start + 500), numbers))

        threads = [Thread(target=copy_context().run, args=[count, n * 1000]) for n in range(4)]
        [each.start() for each in threads]
        [each.join() for each in threads]

    job = await talk.enqueue()
    await drain(app)
    items = await items_of(job, numbers)
    for n in range(4):
        assert [each for each in items if each // 1000 == n] == [*range(n * 1000, n * 1000 + 500)]


@pytest.mark.parametrize("second", ["", "xy"])
@pytest.mark.parametrize("how", ["error", "snooze", "by hand", "shutdown", "crash"])
@pytest.mark.stores("sqlite", "redis")
async def test_whatever_runs_a_job_again_withdraws_its_items(app, how, second):
    runs, seen = [], asyncio.Event()

    @app.task(retry=AT_ONCE)
    async def talk() -> None:
        runs.append(None)
        if len(runs) > 1:
            return await write(second)
        await write("abc")
        await seen.wait()
        raise {"error": OSError(), "snooze": Snooze(0), "by hand": Fail()}.get(how, Snooze(HOUR))

    job = await talk.enqueue()
    reader = Reader(job)
    async with Worker(app, grace=0):
        await reader.reaches("abc")
        if how != "shutdown":
            seen.set()
        if how in ("by hand", "crash"):
            await reaches(job, "failed" if how == "by hand" else "scheduled")
    if how in ("by hand", "crash"):
        assert await items_of(job) == [*"abc"]
        assert await job.retry()
    if how == "crash":
        await crash_with(app, job)
    await drain(app)
    assert (await reader.read(), reader.rewinds) == ([*second], [0])
    assert await items_of(job) == [*second]


@one_store
async def test_the_retry_of_a_job_without_streams_reads_none(app, monkeypatch):
    monkeypatch.delattr(StoredStreams, "names")

    @app.task(retry=AT_ONCE)
    async def flaky() -> int:
        return 1 // (current_job().attempt // 3)

    job = await flaky.enqueue()
    await drain(app)
    assert await job.result(0) == 1


async def test_a_cancelled_job_can_write_no_more(app):
    errors = []

    @app.task
    async def talk() -> None:
        await write("a")
        try:
            await asyncio.Event().wait()
        finally:
            try:
                await write("b")
                await tokens.flush()
            except LockLost as error:
                errors.append(error)

    job = await talk.enqueue()
    reader = Reader(job)
    async with Worker(app):
        await reader.reaches("a")
        await job.cancel()
        await eventually(lambda: len(errors), 1)
    assert await reader.read() == ["a"]


@pytest.mark.stores("sqlite", "redis")
async def test_a_batch_writes_to_all_its_items_or_to_one(app):
    @app.batch(size=3, retry=AT_ONCE)
    async def talk(items: list[str]) -> list[None]:
        first = current_job().attempt == 1
        await tokens.write("all")
        for index, item in enumerate(items):
            await tokens.write(item if first else "again", item=index)
        with pytest.raises(ConfigurationError, match="item must be"):
            await tokens.write("", item=len(items))
        return [OSError() if first and item == "b" else None for item in items]

    jobs = await app.enqueue_many(map(talk.call, "abc"))
    await drain(app)
    assert [await items_of(job) for job in jobs] == [["all", "a"], ["all", "again"], ["all", "c"]]


@one_store
async def test_a_batch_goes_on_writing_when_one_item_is_cancelled(app):
    go = asyncio.Event()

    @app.batch(size=2, retry=ONCE)
    async def talk(items: list[str]) -> None:
        await write("a")
        await go.wait()
        for each in "bc":
            await write(each)
            await tokens.flush()

    cancelled, other = await app.enqueue_many(map(talk.call, "xy"))
    async with Worker(app):
        await Reader(cancelled).reaches("a")
        await cancelled.cancel()
        go.set()
        await other.result(WAIT)
    assert [await items_of(cancelled), await items_of(other)] == [["a"], [*"abc"]]


@pytest.mark.slow
async def test_isolated_jobs_write_under_a_harness():
    with Harness(tasks.app) as harness:
        jobs = [await tasks.dies_once.enqueue(then) for then in ("", "ab")]
        jobs.append(await tasks.awaits.enqueue("cd"))
        await harness.drain()
        assert [await items_of(job) for job in jobs] == [[], [*"ab"], [*"cd"]]


async def test_a_stream_is_moved_and_copied_with_its_job(app, tmp_path):
    state = Stream[int]("state", keep_last=2)

    @app.task
    async def talk() -> None:
        await write("ab")
        for number in range(40):
            await state.write(number)
            await state.flush()
        raise Snooze(HOUR)

    job = await talk.enqueue()
    await drain(app)
    reader = Reader(job)
    reading = asyncio.create_task(reader.read())
    await eventually(lambda: reader.items, [*"ab"])
    assert await app.queue().move("other") == 1
    async with App(f"sqlite:///{tmp_path}/copy.db") as other:

        @other.task(name=talk.name, queue="other")
        async def silent() -> None: ...

        assert await app.copy_to(other) == 1
        copied = Reader(silent.job(job.id))
        copied.items, copied.cursor = [*"ab"], reader.cursor
        assert await items_of(copied.job, state) == [38, 39]
        await copied.job.retry()
        await drain(other)
        assert (await copied.read(), copied.rewinds) == ([], [0])
    await talk.job(job.id).cancel()
    assert await reading == [*"ab"]


class Reading(BaseModel):
    at: datetime
    note: str = ""


@one_store
async def test_values_arrive_as_they_were_and_others_are_refused(app):
    readings = Stream[Reading | None]("readings")
    reading = Reading(at=datetime(2030, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")))

    @app.task(retry=ONCE)
    async def talk() -> None:
        await write([reading, None], readings)
        with pytest.raises(InvalidArguments, match=r"tokens\.write\(\): argument 'value'"):
            await tokens.write(5)
        with pytest.raises(PayloadTooLarge, match="'tokens' is over the limit of 1,048,576"):
            await tokens.write("x" * (1 << 20))
        with pytest.raises(ConfigurationError, match=r"await stream\.write"):
            tokens.write_sync("a")

    job = await talk.enqueue()
    await drain(app)
    await job.result(0)
    first, second = await items_of(job, readings)
    assert (first.at.tzinfo, first.model_fields_set, second) == (reading.at.tzinfo, {"at"}, None)
    assert await job.streams() == ["readings"]


@one_store
async def test_the_limit_counts_all_streams_but_nothing_withdrawn_or_dropped(make_app):
    app, state = make_app(max_stream=100), Stream[int]("state", keep_last=1)

    @app.task(retry=AT_ONCE)
    async def talk() -> None:
        await write(range(1000, 2000), state)
        await write("x" * 23)
        await numbers.write(1)
        with pytest.raises(StreamFull, match=r"limit of 100 bytes.*max_stream"):
            await numbers.write(2)
        assert current_job().attempt == 2

    job = await talk.enqueue()
    await drain(app)
    assert (await job.info()).attempts == 2
    assert (await items_of(job), await items_of(job, state)) == (["x"] * 23, [1999])


async def test_keep_last_bounds_what_the_store_holds(app):
    state = Stream[str]("state", keep_last=3)

    @app.task
    async def talk() -> None:
        await write((f"{n:<40000}" for n in range(100)), state)

    job = await talk.enqueue()
    await drain(app)
    assert [int(each) for each in await items_of(job, state)] == [97, 98, 99]
    page = await StoredStreams(state_of(app).client, job.queue, job.id).page(topic_of("state"), 99)
    assert page.total - page.first <= 35


async def test_a_write_outside_a_job_is_refused_unless_a_test_stands_in():
    with pytest.raises(NoCurrentJob, match="stream 'tokens'"):
        await tokens.write("a")
    with as_job():
        await tokens.write("a")
        with pytest.raises(InvalidArguments):
            await tokens.write(1)
