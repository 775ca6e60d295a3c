"""What waiting for a result reads from the store."""

import asyncio
from contextlib import suppress

import pytest

from asyncqueue import JobNotFound, StoreUnavailable, Worker
from asyncqueue.api.app import state_of
from tests.support import eventually
from tests.support.jobs import WAIT, Gate, drain, recorder


def note_reads(monkeypatch, app):
    """Each job that is read, as it came. The safety poll would add reads with time."""
    monkeypatch.setattr("asyncqueue.client.watchers._SAFETY_POLL", WAIT)
    monkeypatch.setattr("asyncqueue.client.watchers._SUBSCRIBE_TIME", WAIT)
    store = state_of(app).client.session().store
    find, reads = store.find, []

    async def noting(*args, **kwargs):
        found = await find(*args, **kwargs)
        reads.extend(found)
        return found

    monkeypatch.setattr(store, "find", noting)
    return reads


async def test_an_awaited_job_is_read_twice_and_never_its_arguments(app, monkeypatch):
    reads, gate = note_reads(monkeypatch, app), Gate(app)
    job = await gate.task.enqueue("x" * 5000)
    waiting = asyncio.create_task(job.result(WAIT))
    await eventually(lambda: len(reads), 1)
    async with Worker(app):
        await gate.holds(1)
        gate.open()
        assert await waiting == "x" * 5000
    assert [(read.state, read.payload) for read in reads] == [("waiting", b""), ("completed", b"")]


async def test_other_jobs_finishing_cost_the_waiters_nothing(app, monkeypatch):
    reads, (record, _) = note_reads(monkeypatch, app), recorder(app)
    held = await app.enqueue_many(record.options(delay=3600).call(n) for n in range(20))
    waiters = [asyncio.create_task(job.result()) for job in held]
    await eventually(lambda: len(reads), 20)

    await app.enqueue_many(record.call(n) for n in range(20))
    await drain(app)
    await held[0].retry()
    await drain(app)
    assert await waiters[0] == 0
    for waiter in waiters:
        waiter.cancel()
    await asyncio.wait(waiters)
    assert {read.id for read in reads[20:]} == {held[0].id}


async def test_a_waiter_never_mixes_up_two_jobs_of_one_id(app):
    record, _ = recorder(app)
    async with Worker(app):
        for n in range(10):
            job = await record.options(id="same").enqueue(2 * n)
            waiting = asyncio.create_task(job.result(WAIT))
            await job.result(WAIT)
            await job.delete()
            await record.options(id="same").enqueue(2 * n + 1)
            with suppress(JobNotFound):  # it may look between the two
                assert await waiting in (2 * n, 2 * n + 1)
            await job.delete()


@pytest.mark.parametrize("action", ["cancel", "retry", "delete"])
async def test_an_action_whose_reply_is_lost_counts_as_sent_once(app, monkeypatch, action):
    record, _ = recorder(app)
    job = await record.options(delay=3600).enqueue(1)
    store = state_of(app).client.session().store
    change, lost = store.change, []

    async def losing_a_reply(*args, **kwargs):
        count = await change(*args, **kwargs)
        if not lost:
            lost.append(count)
            raise StoreUnavailable("the reply was lost")
        return count

    monkeypatch.setattr(store, "change", losing_a_reply)
    assert await getattr(job, action)()
