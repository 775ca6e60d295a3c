"""What the tests of workflows share."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from asyncqueue import Retry, Worker
from asyncqueue.api.app import state_of
from asyncqueue.workflows import step
from tests.support import eventually

DAY = 86_400
ONCE = Retry(attempts=1)

one_store = pytest.mark.stores("memory")


def noting(name, ran, **options):
    """A step that notes its argument in `ran`, and returns it with its own name."""

    @step(name=name, **options)
    async def note(value: int | str = "") -> str:
        ran.append(f"{name}{value}")
        return f"{name}{value}"

    return note


def flaky(name, **options):
    """A step that fails while its `broken` is true, and counts its `runs`."""

    @step(name=name, **{"retry": ONCE, **options})
    async def attempt(value: int = 0) -> int:
        attempt.runs[value] += 1
        if attempt.broken:
            raise ConnectionError("down")
        return value

    attempt.broken, attempt.runs = True, Counter()
    return attempt


def deploy(workflow, function):
    """Replace a workflow's code, as a new release would."""
    workflow._definition.function = function


@asynccontextmanager
async def working(app, **options):
    async with Worker(app, **{"grace": 0, **options}) as worker:
        yield worker


async def suspended(job, kind=None):
    """Wait until the workflow is suspended, and return its info."""

    async def probe():
        info = await job.info()
        assert not info.finished, info.error
        assert info.waiting_for is not None and kind in (None, info.waiting_for.kind)
        return info

    return await eventually(probe)


async def states(job):
    return [(each.name, each.state) for each in await job.steps()]


def store_of(app):
    return state_of(app).client.session().store


async def forever():
    await asyncio.Event().wait()
