"""Handlers that end badly."""

import asyncio
import math

import pytest

from asyncqueue import Retry, Snooze, Worker, current_job
from asyncqueue.api.app import state_of
from tests.support.faults import local_stores
from tests.support.jobs import ONCE, Gate, drain, reaches

pytestmark = local_stores
AT_ONCE = Retry(attempts=2, base=0)


def fails_once_with(app, error, retry=AT_ONCE):
    @app.task(name="flaky", retry=retry)
    async def flaky() -> str:
        await asyncio.sleep(0)
        if current_job().attempt == 1:
            raise error
        return "recovered"

    return flaky


@pytest.mark.parametrize(
    "error",
    [
        asyncio.CancelledError(),
        SystemExit(3),
        KeyboardInterrupt(),
        GeneratorExit(),
        BaseExceptionGroup("several", [SystemExit(), asyncio.CancelledError()]),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_whatever_a_handler_raises_is_an_ordinary_failed_attempt(app, error):
    flaky, gate = fails_once_with(app, error), Gate(app)
    async with Worker(app) as worker:
        sibling = await gate.task.enqueue(7)
        await gate.holds(1)

        info = await reaches(await flaky.enqueue(), "completed", attempts=2)

        assert [each.type for each in info.errors] == [type(error).__name__]
        gate.open()
        await reaches(sibling, "completed", attempts=1)
        assert worker.healthy


async def test_a_handler_that_cancels_its_own_task_only_fails(app):
    @app.task(retry=ONCE)
    async def rash() -> None:
        asyncio.current_task().cancel()
        await asyncio.sleep(3600)

    job = await rash.enqueue()
    await drain(app)
    assert (await reaches(job, "failed")).errors[0].type == "CancelledError"


async def test_a_timeout_is_a_failed_attempt_and_the_handler_may_clean_up(app):
    cleaned = []

    @app.task(timeout=0.05, retry=ONCE)
    async def slow() -> None:
        try:
            await asyncio.sleep(3600)
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    job = await slow.enqueue()
    await drain(app)

    (error,) = (await reaches(job, "failed", attempts=1)).errors
    assert (error.type, cleaned) == ("TimeoutError", [True])
    assert "timeout of 0.05 s" in error.message


async def test_three_shutdowns_leave_a_job_its_only_attempt(app):
    gate = Gate(app, retry=ONCE)
    job = await gate.task.enqueue(1)
    for _ in range(3):
        async with Worker(app, grace=0):
            await gate.holds(1)
        await reaches(job, "waiting", attempts=0)

    gate.open()
    await drain(app)

    await reaches(job, "completed", attempts=1, errors=())
    assert gate.cancelled == [1, 1, 1]


class Unspeakable(Exception):
    def __str__(self):
        raise SystemExit("no words")

    __repr__ = __str__


@pytest.mark.parametrize(
    ("make", "kept"),
    [
        (lambda: ValueError("before\0after"), "after"),
        (lambda: ValueError("lone \ud800 surrogate"), "surrogate"),
        (lambda: ValueError("vast" + "x" * 10_000_000), "vast"),
        (Unspeakable, "could not be read"),
    ],
    ids=["nul", "surrogate", "10 MB", "unspeakable"],
)
async def test_any_error_text_is_cleaned_capped_and_stored(app, make, kept):
    job = await fails_once_with(app, make()).enqueue()
    await drain(app)

    (error,) = (await reaches(job, "completed", attempts=2)).errors
    text = (error.message + error.traceback).encode()
    assert kept in error.message
    assert b"\0" not in text
    assert len(text) < 20_000


@pytest.mark.parametrize("factor", [2, 1e8])
async def test_the_millionth_attempt_waits_no_longer_than_the_cap(app, monkeypatch, factor):
    @app.task(retry=Retry(attempts=2_000_000, factor=factor, cap=600, jitter=False))
    async def hopeless() -> None:
        raise ConnectionError

    async with app:
        store = state_of(app).client.session().store
        exchange = store.exchange

        async def aged(queue, request):
            claim = await exchange(queue, request)
            for job in claim.jobs:
                job.attempt = 1_000_000
            return claim

        monkeypatch.setattr(store, "exchange", aged)
        job = await hopeless.enqueue()
        await drain(app)

        info = await reaches(job, "scheduled")
    assert (info.run_at - info.errors[0].at).total_seconds() == 600


def broken_delay(attempt, error):
    raise SystemExit


@pytest.mark.parametrize(
    "delay",
    [broken_delay, lambda *_: math.inf, lambda *_: math.nan, lambda *_: -1, lambda *_: None],
    ids=["raises", "infinite", "nan", "negative", "none"],
)
async def test_a_broken_delay_function_keeps_the_job(app, logs, delay):
    retry = Retry(base=100, jitter=False, delay=delay)
    job = await fails_once_with(app, ConnectionError(), retry).enqueue()
    await drain(app)

    info = await reaches(job, "scheduled", attempts=1)
    assert (info.run_at - info.errors[0].at).total_seconds() == 100
    assert logs("delay function failed")


async def test_a_snooze_that_names_no_delay_is_a_failed_attempt(app):
    class Throttled(Snooze):
        def __init__(self):
            pass

    job = await fails_once_with(app, Throttled()).enqueue()

    async with Worker(app, grace=0):
        info = await reaches(job, "completed", attempts=2)
    assert "delay" in info.errors[0].message
