"""A worker that can do nothing sleeps. Load can delay its silence, but not prevent it."""

import asyncio

import pytest

from asyncqueue import Limit, Requeue, Worker
from asyncqueue.api.app import state_of
from tests.stores.contract.driver import LIVE, Claimer
from tests.support import eventually
from tests.support.jobs import HOUR, Gate, drain, reaches, recorder

QUIET = 0.3
"""Seconds; longer than any of the worker's short pauses."""


async def delayed(app, gate):
    await gate.task.options(delay=HOUR).enqueue()
    return 0


async def paused(app, gate):
    await app.queue().pause()
    await gate.task.enqueue()
    return 0


def limited(**limits):
    async def arrange(app, gate):
        app.queue(**limits)
        await app.enqueue_many(gate.task.options(group="g").call(number) for number in range(5))
        return 1

    return arrange


OBSTACLES = {
    "delay": delayed,
    "pause": paused,
    "concurrency": limited(limit=Limit(concurrency=1)),
    "rate": limited(limit=Limit(rate="1/h")),
    "group concurrency": limited(group_limit=Limit(concurrency=1)),
    "group rate": limited(group_limit=Limit(rate="1/h")),
}


async def falls_silent(app, monkeypatch):
    """Wait for a stretch without a single exchange, which a worker that polls never has."""
    store, requests = state_of(app).client.session().store, []
    exchange = store.exchange

    async def counted(queue, request):
        requests.append(request)
        return await exchange(queue, request)

    async def stays_quiet():
        requests.clear()
        await asyncio.sleep(QUIET)
        return not requests

    monkeypatch.setattr(store, "exchange", counted)
    await eventually(stays_quiet, timeout=20 * QUIET)


@pytest.mark.parametrize("obstacle", OBSTACLES)
async def test_workers_sleep_while_jobs_are_held_back(app, monkeypatch, obstacle):
    gate = Gate(app)
    running = await OBSTACLES[obstacle](app, gate)
    async with Worker(app, grace=0), Worker(app, grace=0):
        await gate.holds(running)
        await falls_silent(app, monkeypatch)
        assert len(gate.started) == running


async def test_a_worker_sleeps_while_it_leaves_its_own_job_to_a_peer(app, monkeypatch):
    @app.task(retry=Requeue(attempts=9))
    async def flaky() -> None:
        raise OSError

    async with Worker(app):
        await Claimer(state_of(app).client.session().store, "peer", "default").exchange(
            presence=LIVE
        )
        await reaches(await flaky.enqueue(), "waiting", attempts=1)
        await falls_silent(app, monkeypatch)


@pytest.mark.slow
@pytest.mark.stores("memory")
async def test_a_burst_over_many_queues_ends_though_the_store_is_slow(app, monkeypatch):
    store, turn = state_of(app).client.session().store, asyncio.Lock()
    exchange = store.exchange

    async def slow(queue, request):
        async with turn:
            await asyncio.sleep(0.02)
            return await exchange(queue, request)

    monkeypatch.setattr(store, "exchange", slow)
    record, ran = recorder(app, queue="q0")
    await record.enqueue("job")
    await drain(app, queues=[f"q{number}" for number in range(20)], concurrency=50)
    assert ran == ["job"]
