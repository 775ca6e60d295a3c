"""The app that this suite's worker processes run."""

import asyncio
import contextlib
import os
import time

import time_machine

from asyncqueue import Retry, current_job
from asyncqueue.api.app import state_of
from tests.support import Ledger, app_from_env

if skew := os.environ.get("CLOCK_SKEW"):
    time_machine.travel(time.time() + float(skew)).start()

app = app_from_env()
ledger = Ledger()


def note(event, job=None, **fields):
    job = job or current_job()
    ledger.append(event, id=job.id, attempt=job.attempt, clock=time.monotonic(), **fields)


state_of(app).observers.append(lambda job, outcome, *_: note("outcome", job, outcome=outcome))


@app.task(name="work")
async def work(seconds: float = 0, at_first: float | None = None) -> int:
    note("start")
    await asyncio.sleep(at_first if at_first and current_job().attempt == 1 else seconds)
    return os.getpid()


@app.task(name="die", retry=Retry(attempts=2))
async def die() -> None:
    note("start")
    os._exit(1)


@app.task(name="block")
async def block(seconds: float, secret: str = "") -> int:
    note("start")
    if current_job().attempt == 1:
        time.sleep(seconds)  # the culprit
    return os.getpid()


@app.task(name="stubborn")
async def stubborn() -> None:
    note("start")
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(3600)


@app.task(name="outlive")
async def outlive(then: str) -> int:
    """The first attempt acts when the ledger says "go", and a later one when it says "done"."""
    job = current_job()
    note("start")
    while job.attempt > 1 and not ledger.count("done"):
        await asyncio.sleep(0.02)
    if job.attempt > 1:
        return os.getpid()
    try:
        while then == "wait" or not ledger.count("go"):
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        note("cancelled")
        note("progress", recorded=await job.progress(0.5, "stale"))
        raise
    if then == "fail":
        raise ConnectionError("stale")
    return os.getpid()


@app.task(name="refuse", retry=Retry(attempts=1))
async def refuse(secret: str) -> None:
    raise PermissionError("no")
