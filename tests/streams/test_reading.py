"""Cursors, and the ways in which a read ends."""

import asyncio
from typing import Any

import pytest

from asyncqueue import (
    ConfigurationError,
    InvalidCursor,
    InvalidResult,
    JobNotFound,
    Stream,
    StreamTrimmed,
    Worker,
    current_job,
)
from asyncqueue.testing import Harness
from tests.streams.helpers import Reader, numbers, tokens, write
from tests.support import eventually
from tests.support.jobs import ONCE, WAIT, drain

one_store = pytest.mark.stores("memory")


@pytest.fixture
def talk(app):
    @app.task
    async def talk(text: str) -> None:
        await numbers.write(1)
        for word in text.split():
            await write(word)
            await tokens.flush()

    return talk


@one_store
async def test_every_cursor_resumes_at_the_next_item(app, talk):
    job = await talk.enqueue("abc d ef")
    await drain(app)
    events = [event async for event in tokens.read(job, after="")]
    assert [event.value for event in events] == [*"abcdef"]
    for count, event in enumerate(events, 1):
        assert [each async for each in tokens.read(job, after=event.cursor)] == events[count:]


@one_store
async def test_a_cursor_of_anything_else_is_refused(app, talk):
    job = await talk.options(id="7").enqueue("ab")
    await drain(app)
    [other] = [event.cursor async for event in numbers.read(job)]
    own = [event.cursor async for event in tokens.read(job)][-1]
    for cursor in ("nonsense", 5, other, own[:-1], f"9{own}", "9" * 5000):
        with pytest.raises(InvalidCursor, match="cursor"):
            await anext(tokens.read(job, after=cursor))
    await job.delete()
    job = await talk.options(id="7").enqueue("c d e")
    for _ in range(2):
        with pytest.raises(InvalidCursor, match="an earlier job with its id"):
            await anext(tokens.read(job, after=own))
        await drain(app)


@one_store
@pytest.mark.parametrize("written", [3, 200])
@pytest.mark.parametrize("connected", [False, True])
async def test_a_reader_behind_keep_last_never_skips_items_silently(app, written, connected):
    state, go = Stream[int]("state", keep_last=2), asyncio.Event()

    @app.task
    async def count() -> None:
        for number in range(written + 1):
            await state.write(number)
            await state.flush()
            await go.wait()

    job = await count.enqueue()
    async with Worker(app):
        events = state.read(job)
        cursor = (await anext(events)).cursor
        go.set()
        await job.result(WAIT)
    rest = events if connected else state.read(job, after=cursor)
    if connected and written == 3:
        assert [each.value async for each in rest] == [1, 2, 3]
    else:
        with pytest.raises(StreamTrimmed, match="read again without after="):
            await anext(rest)
    await events.aclose()
    assert await Reader(job, state).read() == [written - 1, written]


async def test_a_read_ends_when_its_job_is_cancelled_and_fails_when_it_is_deleted(app):
    @app.task
    async def talk() -> None:
        await write("a")
        await asyncio.Event().wait()

    readers = [Reader(await talk.enqueue()) for _ in range(2)]
    cancelled, deleted = [asyncio.create_task(each.read()) for each in readers]
    async with Worker(app):
        await eventually(lambda: [each.items for each in readers], [["a"], ["a"]])
        await readers[0].job.cancel()
        await readers[1].job.delete()
        assert await cancelled == ["a"]
        with pytest.raises(JobNotFound):
            await deleted


@one_store
async def test_a_read_checks_its_job_and_its_type(app, talk):
    job = await talk.enqueue("a")
    await drain(app)
    assert await Stream[Any]("tokens").latest(app.queue().job(job.id)) == "a"
    with pytest.raises(InvalidResult, match="an item of stream 'tokens' doesn't fit the stream's"):
        await Stream[int]("tokens").latest(job)
    with pytest.raises(JobNotFound):
        await tokens.latest(talk.job("other"))
    with pytest.raises(ConfigurationError, match="read from a Job"):
        await anext(tokens.read(job.id))


@one_store
async def test_a_job_can_follow_another_in_its_only_slot_but_not_itself(app, talk):
    @app.task(retry=ONCE)
    async def relay() -> list[str]:
        with pytest.raises(ConfigurationError, match="follow=False"):
            await anext(tokens.read(relay.job(current_job().id)))
        with pytest.raises(ConfigurationError, match="would block"):
            next(tokens.read_sync(talk.job("any")))
        return await Reader(await talk.enqueue("a b")).read()

    job = await relay.enqueue()
    await drain(app)
    assert await job.result(0) == ["a", "b"]


@one_store
async def test_a_reader_follows_a_job_that_a_harness_runs(app, talk):
    with Harness(app) as harness:
        job = await talk.options(delay=3600).enqueue("a b")
        reading = asyncio.create_task(Reader(job).read())
        await harness.drain()
        assert await reading == ["a", "b"]
