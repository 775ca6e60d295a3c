"""How long finished jobs stay."""

import asyncio
from datetime import timedelta

import pytest

from asyncqueue import Fail, JobNotFound, Worker
from tests.conformance.helpers import HOUR, ONCE, WAIT, Gate, counts, drain, reaches, recorder
from tests.support import eventually


def dead_end(app, **options):
    @app.task(**options)
    async def broken() -> None:
        raise Fail("no")

    return broken


@pytest.fixture
async def retentions(app, monkeypatch):
    """For how long the store was told to keep each job; waiting it out would take a month."""
    told = {}
    async with app:
        store = app._client.session().store
        exchange, change = store.exchange, store.change

        async def on_exchange(queue, request):
            told.update((outcome.id, outcome.keep) for outcome in request.outcomes)
            return await exchange(queue, request)

        async def on_change(queue, action, ids, **options):
            told.update(dict.fromkeys(ids, options.get("keep")))
            return await change(queue, action, ids, **options)

        monkeypatch.setattr(store, "exchange", on_exchange)
        monkeypatch.setattr(store, "change", on_change)
        yield told


@pytest.mark.stores("memory")
async def test_default_retention_depends_on_who_chose_the_id(app, retentions):
    record, _ = recorder(app)
    done, cancelled = await record.enqueue(0), await record.enqueue(0)
    failed = await dead_end(app).enqueue()
    await record.options(id="done").enqueue(0)
    await (await record.options(id="cancelled").enqueue(0)).cancel()
    await cancelled.cancel()
    await drain(app)

    hour, month = HOUR * 1000, 30 * 24 * HOUR * 1000
    assert retentions == {
        done.id: hour,
        cancelled.id: hour,
        failed.id: None,
        "done": month,
        "cancelled": month,
    }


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
