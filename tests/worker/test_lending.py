"""A handler that waits for a result lends that job its slot."""

import asyncio

import pytest
from structlog.testing import capture_logs

from asyncqueue import Limit, Retry, Stream, Worker, current_job
from tests.support import eventually
from tests.support.jobs import ONCE, WAIT, Gate, counts, reaches, recorder

one_store = pytest.mark.stores("memory")


def parent_of(app, child, **options):
    @app.task(name="parent", **options)
    async def parent(value: int) -> int:
        return await (await child.enqueue(value)).result()

    return parent


async def results(jobs):
    return await asyncio.gather(*(job.result(timeout=2 * WAIT) for job in jobs))


@pytest.mark.parametrize("queue", ["default", "other"])
async def test_parents_that_fill_every_slot_do_not_starve_their_children(app, queue):
    parent = parent_of(app, recorder(app, queue=queue)[0])
    jobs = await app.enqueue_many(parent.call(number) for number in range(25))
    async with Worker(app, concurrency=10):
        assert await results(jobs) == list(range(25))


@one_store
async def test_a_thread_lends_its_slot_too(app):
    child, _ = recorder(app)

    @app.task
    def parent() -> int:
        return child.enqueue_sync(7).result_sync()

    async with Worker(app, concurrency=1):
        assert await results([await parent.enqueue()]) == [7]


@one_store
async def test_a_slot_passes_down_a_chain_and_to_a_childs_retry(app):
    @app.task(retry=Retry(base=0.02))
    async def descend(depth: int) -> int:
        if depth == 0 and current_job().attempt == 1:
            raise OSError
        return depth and 1 + await (await descend.enqueue(depth - 1)).result()

    async with Worker(app, concurrency=1):
        assert await results([await descend.enqueue(4)]) == [4]


@pytest.mark.stores("memory", "redis")
@pytest.mark.parametrize("first_fails", [False, True])
async def test_the_slot_goes_to_the_jobs_ahead_of_an_awaited_one_in_its_sequence(app, first_fails):
    @app.task(retry=ONCE)
    async def post(entry: int) -> int:
        if first_fails and entry == 0:
            raise OSError
        return entry

    @app.task
    async def parent() -> int:
        *_, last = await app.enqueue_many(post.options(sequence="s").call(n) for n in range(3))
        return await last.result()

    async with Worker(app, concurrency=1):
        job = await parent.enqueue()
        if first_fails:
            [blocked] = await eventually(app.queue().blocked_sequences)
            await post.job(blocked.job).skip()
        assert await job.result(WAIT) == 2


@one_store
async def test_a_reader_of_a_stream_lends_its_slot_to_the_jobs_ahead_too(app):
    numbers = Stream[int]("numbers")

    @app.task
    async def post(entry: int) -> None:
        await numbers.write(entry)

    @app.task
    async def parent() -> list[int]:
        *_, last = await app.enqueue_many(post.options(sequence="s").call(n) for n in range(3))
        return [item.value async for item in numbers.read(last)]

    async with Worker(app, concurrency=1):
        assert await (await parent.enqueue()).result(WAIT) == [2]


@one_store
async def test_the_slot_goes_to_one_awaited_job_at_a_time_and_to_no_other(app):
    gate, (record, ran) = Gate(app), recorder(app)

    @app.task
    async def parent() -> list[int]:
        await record.options(priority=100).enqueue("stranger")
        children = await results(await app.enqueue_many(gate.task.call(n) for n in range(5)))
        assert ran == []
        return children

    job = await parent.enqueue()
    async with Worker(app, concurrency=1):
        await gate.holds(1)
        gate.open()
        assert await results([job]) == [list(range(5))]
        await eventually(lambda: ran, ["stranger"])
    assert (gate.peak, (await job.info()).attempts) == (1, 1)


@one_store
async def test_a_child_keeps_the_slot_of_a_parent_that_stops_waiting(app):
    gate, (record, ran) = Gate(app), recorder(app)

    @app.task
    async def impatient() -> None:
        waiting = asyncio.ensure_future((await gate.task.enqueue()).result())
        await gate.holds(1)
        waiting.cancel()

    job = await impatient.enqueue()
    async with Worker(app, concurrency=1):
        await gate.holds(1)
        later = await record.enqueue("later")
        await reaches(job, "completed")
        assert await app.queue().counts() == counts(completed=1, active=1, waiting=1)
        gate.open()
        assert await results([later]) == ran == ["later"]


@one_store
async def test_parents_that_await_the_items_of_a_batch_all_finish(app):
    @app.batch(size=4, wait=0.05)
    async def double(numbers: list[int]) -> list[int]:
        return [2 * number for number in numbers]

    parent = parent_of(app, double)
    jobs = await app.enqueue_many(parent.call(number) for number in range(10))
    async with Worker(app, concurrency=3):
        assert await results(jobs) == [2 * number for number in range(10)]


@pytest.mark.stores("memory", "redis")
async def test_a_wait_that_a_limit_makes_hopeless_is_reported_until_it_ends(app):
    queue = app.queue(limit=Limit(concurrency=1))
    job = await parent_of(app, recorder(app)[0]).enqueue(1)

    async def stuck():
        return [wait for worker in (await queue.info()).workers for wait in worker.stuck_waits]

    with capture_logs() as lines:
        async with Worker(app, lease=0.5):
            [sentence] = await eventually(stuck)
            await queue.set_limits(limit=Limit(concurrency=2))
            assert await results([job]) == [1]
            await eventually(stuck, [])

    assert job.id in sentence
    assert "workflow" in sentence
    assert sentence in [line["reason"] for line in lines if line["event"] == "job is stuck"]
