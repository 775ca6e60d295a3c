"""How much of a worker's work shares one exchange."""

import asyncio
import time

import pytest

from asyncqueue import App, Worker
from asyncqueue.api.app import state_of
from tests.support import eventually

JOBS, HOUR = 1000, 3600


async def drain(monkeypatch, *, concurrency, latency, work):
    """Drain a backlog. Returns the round trips, and how many jobs ran while one was under way."""
    app, trips, ran, away = App("memory://"), [], [], []

    @app.task
    async def note(number: int) -> None:
        until = time.thread_time() + work
        while time.thread_time() < until:
            pass
        ran.append((number, bool(away)))

    await app.enqueue_many(note.call(number) for number in range(JOBS))
    store = state_of(app).client.session().store
    exchange = store.exchange

    async def distant(queue, request):
        away.append(request)
        await latency()
        trips.append(await exchange(queue, away.pop()))
        return trips[-1]

    monkeypatch.setattr(store, "exchange", distant)
    await Worker(app, concurrency=concurrency, log_jobs=False).run(burst=True)

    assert [number for number, _ in ran] == list(range(JOBS))
    return sum(bool(trip.jobs) for trip in trips), sum(overlapped for _, overlapped in ran)


async def test_a_busy_worker_runs_jobs_while_it_waits_for_the_store(monkeypatch):
    # On a loaded machine the process gets only a part of the time, and would never look busy.
    monkeypatch.setattr("asyncqueue.worker.claim_size.monotonic", time.thread_time)
    _, overlapped = await drain(
        monkeypatch, concurrency=100, latency=lambda: asyncio.sleep(0.001), work=0.0002
    )
    assert overlapped > JOBS / 2


async def test_a_worker_that_mostly_waits_fills_all_its_slots_in_each_round_trip(monkeypatch):
    trips, _ = await drain(monkeypatch, concurrency=200, latency=lambda: asyncio.sleep(0.2), work=0)
    assert trips == JOBS / 200


@pytest.mark.parametrize(("contention", "exchanges"), [(0, 20), (HOUR, 1)])
async def test_a_worker_that_waited_in_line_settles_its_jobs_together(
    monkeypatch, contention, exchanges
):
    monkeypatch.setattr("asyncqueue.worker.claim_size._LONGEST_PAUSE", HOUR)
    app, gates, settled = App("memory://"), {}, []

    @app.task
    async def wait(number: int) -> None:
        gates[number] = asyncio.Event()
        await gates[number].wait()

    await app.enqueue_many(wait.call(number) for number in range(100))
    store = state_of(app).client.session().store
    exchange = store.exchange

    async def contended(queue, request):
        result = await exchange(queue, request)
        result.contention = contention
        if request.outcomes:
            settled.append(len(request.outcomes))
        return result

    monkeypatch.setattr(store, "exchange", contended)
    async with Worker(app, concurrency=20, grace=0, log_jobs=False):
        await eventually(lambda: len(gates) == 20)
        for number in range(20):
            gates[number].set()
            await asyncio.sleep(0.001)
            await eventually(lambda number=number: contention or sum(settled) > number)
        await eventually(lambda: len(gates) == 40)
        assert (sum(settled), len(settled)) == (20, exchanges)
