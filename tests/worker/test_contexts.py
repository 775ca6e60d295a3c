"""What a handler knows of its job, and what becomes of a thread that outlives its attempt."""

import asyncio
import threading

import pytest
import structlog
from structlog.testing import LogCapture

from asyncqueue import ConfigurationError, Retry, Worker, current_job
from tests.support import eventually
from tests.support.jobs import WAIT, drain, reaches, recorder

pytestmark = pytest.mark.stores("memory")


async def test_a_handler_knows_its_last_attempt_and_has_one_key_for_all_of_them(app):
    seen = []

    @app.task(retry=Retry(attempts=2, base=0))
    async def work() -> None:
        job = current_job()
        seen.append((job.last_attempt, job.interrupted, job.step_key))
        raise OSError

    for _ in range(2):
        job = await work.options(id="same").enqueue()
        await drain(app)
        await job.delete()

    first, second = seen[0][2], seen[2][2]
    assert first != second
    assert seen == [(last, False, key) for key in (first, second) for last in (False, True)]


async def test_chosen_headers_are_in_every_line_about_a_job_and_in_no_other(app):
    @app.task(retry=Retry(attempts=1))
    async def work() -> None:
        structlog.get_logger().info("from the handler")
        worker.request_stop()
        raise OSError

    await work.options(headers={"request_id": "r1", "secret": "s"}).enqueue()
    worker = Worker(app, log_headers=["request_id", "absent"])
    capture = LogCapture()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, capture])
    lines = capture.entries
    await worker.run()

    about_job = {line["event"]: line.get("request_id") for line in lines if "job_id" in line}
    assert about_job == {"from the handler": "r1", "job failed": "r1"}
    assert "worker stopping" in [line["event"] for line in lines if "request_id" not in line]
    assert not any("secret" in line or "absent" in line for line in lines)


@pytest.mark.parametrize("names", ["request_id", ["event"], ["task"], [7], None])
def test_headers_that_cannot_be_logged_are_refused(app, names):
    with pytest.raises(ConfigurationError, match="header"):
        Worker(app, log_headers=names)


def overrunning(app):
    """A task whose first attempt outlives its timeout, until the event is set."""
    attempts, noticed, finish = [], threading.Event(), threading.Event()

    @app.task(timeout=0.05, retry=Retry(base=0))
    def slow() -> None:
        job = current_job()
        attempts.append(job.attempt)
        while job.attempt == 1 and not finish.wait(0.005):
            if job.interrupted:
                noticed.set()

    return slow, attempts, noticed, finish


async def test_a_job_is_not_retried_beside_its_thread_which_holds_no_slot(app):
    (slow, attempts, noticed, finish), (record, _) = overrunning(app), recorder(app)
    job = await slow.enqueue()
    async with Worker(app, concurrency=1):
        await eventually(noticed.is_set)
        await (await record.enqueue("next")).result(timeout=WAIT)
        assert (attempts, (await job.info()).state) == ([1], "active")

        finish.set()

        assert (await reaches(job, "completed")).errors[0].type == "TimeoutError"


async def test_a_thread_holds_its_job_back_for_max_stall_at_most(app):
    slow, _, _, finish = overrunning(app)
    job = await slow.enqueue()
    try:
        async with asyncio.timeout(WAIT), Worker(app, max_stall=0.1):
            await reaches(job, "completed")
    finally:
        finish.set()
