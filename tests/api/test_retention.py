"""How long finished jobs stay."""

import asyncio
from datetime import timedelta

import pytest

from asyncqueue import Fail, JobNotFound, Worker
from tests.support import eventually
from tests.support.jobs import (
    HOUR,
    ONCE,
    WAIT,
    Gate,
    counts,
    drain,
    reaches,
    recorder,
    skip_ahead,
)


def dead_end(app, **options):
    @app.task(**options)
    async def broken() -> None:
        raise Fail("no")

    return broken


@pytest.mark.stores("memory")
async def test_by_default_a_job_stays_an_hour_a_chosen_id_a_month_and_a_dead_letter_for_ever(app):
    record, _ = recorder(app)
    await dead_end(app).enqueue()
    for options in [{}, {"id": "done"}]:
        await record.options(**options).enqueue(0)
    for options in [{}, {"id": "cancelled"}]:
        await (await record.options(**options).enqueue(0)).cancel()
    await drain(app)

    day = 24 * HOUR
    for seconds, left in [(HOUR - 300, 2), (300, 1), (30 * day - 2 * HOUR, 1), (HOUR, 0)]:
        skip_ahead(app, seconds)
        await app.prune()
        assert await app.queue().counts() == counts(completed=left, cancelled=left, failed=1)
    skip_ahead(app, 9000 * day)
    assert await app.prune() == 0


async def test_pruning_takes_only_jobs_that_outlived_their_own_retention(app):
    brief, _ = recorder(app, name="brief", keep=0.3)
    lasting, _ = recorder(app, name="lasting", keep=timedelta(days=9000))
    gone = [
        await brief.enqueue(0),
        await brief.options(id="chosen").enqueue(0),
        await dead_end(app, name="forgettable", keep_failed=0.3).enqueue(),
        await brief.options(delay=HOUR).enqueue(0),
    ]
    await lasting.enqueue(0)
    await dead_end(app, name="dead letter", keep=0).enqueue()
    await drain(app)
    await gone[-1].cancel()

    async def pruned():
        await app.prune()
        return await app.queue().counts()

    await eventually(pruned, counts(completed=1, failed=1), interval=0.1)
    for job in gone:
        with pytest.raises(JobNotFound):
            await job.info()
    assert (await brief.options(id="chosen").enqueue(0)).created


async def test_unfinished_jobs_never_expire_even_if_they_once_had_finished(app):
    gate = Gate(app, keep=0.001, retry=ONCE)
    active = await gate.task.enqueue()
    waiting = await gate.task.options(queue="idle").enqueue()
    scheduled = await gate.task.options(delay=HOUR).enqueue()
    revived = await gate.task.options(queue="idle").enqueue()
    await revived.cancel()
    await revived.retry()

    async with Worker(app, queues=["default"], grace=0):
        await reaches(active, "active")
        await asyncio.sleep(0.01)
        assert await app.prune() == 0
        states = [(await job.info()).state for job in (active, waiting, scheduled, revived)]
    assert states == ["active", "waiting", "scheduled", "waiting"]


@pytest.mark.slow
async def test_workers_prune_by_themselves_together(app):
    record, _ = recorder(app, keep=0.5)
    await app.enqueue_many(record.call(number) for number in range(1100))
    await drain(app, concurrency=200)
    await asyncio.sleep(0.5)
    async with Worker(app), Worker(app):
        await eventually(app.queue().counts, counts(), timeout=2 * WAIT, interval=0.1)
