"""Plain `def` handlers."""

import gc
import threading
import weakref

import pytest

from asyncqueue import Retry, Worker, current_job
from tests.support import eventually
from tests.worker.executors.helpers import WAIT, failure_of

pytestmark = pytest.mark.stores("memory")


async def test_a_thread_that_overruns_is_not_retried_beside_itself(make_app):
    app, events = make_app(), []

    @app.task(timeout=0.05, retry=Retry(attempts=3, base=0.001))
    def write() -> None:
        events.append("start")
        while not current_job().interrupted:
            threading.Event().wait(0.01)
        threading.Event().wait(0.15)  # long enough for a retry to start, if one were allowed
        events.append("end")

    async with Worker(app):
        assert (await failure_of(await write.enqueue())).type == "TimeoutError"
        await eventually(lambda: len(events), 6)
    assert events == ["start", "end"] * 3


@pytest.mark.parametrize("attempts", [1, 2])
async def test_a_failed_handlers_variables_are_freed_without_a_collection(make_app, attempts):
    app, held = make_app(), weakref.WeakSet()

    class Buffer:
        pass

    @app.task(retry=Retry(attempts=attempts, base=0.001))
    def fail() -> None:
        buffer = Buffer()
        held.add(buffer)
        raise ValueError

    gc.disable()
    try:
        async with Worker(app):
            await failure_of(await fail.enqueue())
            await eventually(lambda: len(held), 0, timeout=WAIT / 10)
    finally:
        gc.enable()
