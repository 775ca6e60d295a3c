"""What holds for an attempt of any kind."""

import asyncio

import pytest

from asyncqueue import StoreUnavailable, current_job
from asyncqueue.api.context import running_job
from asyncqueue.workflows import step
from tests.support.jobs import ONCE, drain

pytestmark = pytest.mark.stores("memory")


class SlowWriter:
    def __init__(self, on_flush):
        self._on_flush = on_flush
        running_job(current_job()).writers[self] = self

    async def flush(self):
        await asyncio.sleep(0.01)
        await self._on_flush()


@pytest.mark.parametrize("fails", [False, True])
async def test_writers_are_flushed_before_the_outcome_of_a_job_or_a_step(app, fails):
    states = []

    async def note_state():
        states.append((await app.queue().job(current_job().id).info()).state)

    def write() -> None:
        SlowWriter(note_state)
        if fails:
            raise OSError

    writing = step(write, retry=ONCE, name=f"write {fails}")

    @app.workflow(retry=ONCE)
    async def workflow() -> None:
        await writing()

    await app.task(write, retry=ONCE).enqueue()
    await workflow.enqueue()
    await drain(app)
    assert states == ["active", "active"]


async def test_an_attempt_whose_writes_cannot_be_stored_fails(app):
    async def refuse():
        raise StoreUnavailable("away")

    @app.task(retry=ONCE)
    async def write() -> None:
        SlowWriter(refuse)

    job = await write.enqueue()
    await drain(app)
    assert (await job.info()).error.type == "StoreUnavailable"
