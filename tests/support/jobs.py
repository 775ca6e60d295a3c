"""Small things that the tests of the public API share."""

import asyncio
import uuid

import pytest

from asyncqueue import STATES, Retry, Worker
from asyncqueue.api.app import state_of
from tests.stores.contract.driver import Claimer, let_pass
from tests.support import eventually

WAIT = 30
"""Seconds that only a hang should reach."""
HOUR = 3600
ONCE = Retry(attempts=1)

shared_stores = pytest.mark.stores(exclude=["memory"])
"""For tests with several apps or processes, which `memory://` keeps apart."""


async def drain(app, **options):
    """Run a worker until nothing is due, one job at a time unless told otherwise."""
    async with asyncio.timeout(3 * WAIT):
        await Worker(app, **{"concurrency": 1, **options}).run(burst=True)


def counts(**some):
    return {**dict.fromkeys(STATES, 0), **some}


async def reaches(job, state, **facts):
    """Wait until the job is in a state, with these attributes, and return its info."""

    async def probe():
        info = await job.info()
        assert {name: getattr(info, name) for name in ["state", *facts]} == {
            "state": state,
            **facts,
        }
        return info

    return await eventually(probe)


async def live_workers(queue, number):
    async def probe():
        return len((await queue.info()).workers)

    await eventually(probe, number, timeout=2 * WAIT, interval=0.05)


def skip_ahead(app, seconds):
    """Move the clock of a `memory://` store, for rules that take hours or days."""
    state_of(app).client.backend.advance(seconds * 1000)


async def crash_with(app, *jobs):
    """Do what a worker does that claims the jobs and dies."""
    async with app:
        store = state_of(app).client.session().store
        taken = await Claimer(store, uuid.uuid4().hex, jobs[0].queue).take(len(jobs), lease=1)
        assert taken == [job.id for job in jobs]
        await let_pass(store, 1)


def recorder(app, **options):
    """A task that notes its argument in the list that comes with it, and returns the argument."""
    ran = []

    @app.task(**{"name": "record", **options})
    async def record(value: int | str) -> int | str:
        ran.append(value)
        return value

    return record, ran


class Gate:
    """A task whose jobs run until the test lets them go."""

    def __init__(self, app, **options):
        self.started, self.running, self.cancelled = [], set(), []
        self.peak = 0
        self._open = asyncio.Event()

        @app.task(**{"name": "gate", **options})
        async def gate(value: int | str = 0) -> int | str:
            self.started.append(value)
            self.running.add(value)
            self.peak = max(self.peak, len(self.running))
            try:
                await self._open.wait()
            except asyncio.CancelledError:
                self.cancelled.append(value)
                raise
            finally:
                self.running.discard(value)
            return value

        self.task = gate

    def open(self):
        self._open.set()

    async def holds(self, number):
        await eventually(lambda: len(self.running), number)
