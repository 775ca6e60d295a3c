import asyncio
import contextlib
import os
import time
from pathlib import Path

from asyncqueue import Retry, current_job
from tests.support import Ledger, app_from_env

app = app_from_env()


def note(event):
    Ledger().append(event, id=current_job().id, attempt=current_job().attempt)


@app.task(name="quick")
async def quick() -> None:
    note("done")


@app.task(name="gated")
async def gated() -> None:
    """Runs until the test makes a file named `gate`."""
    note("start")
    while not Path("gate").exists():
        await asyncio.sleep(0.02)
    note("done")


@app.task(name="stubborn")
async def stubborn() -> None:
    note("start")
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.to_thread(time.sleep, 600)


@app.task(name="blocking")
async def blocking() -> None:
    note("start")
    time.sleep(600)


@app.task(name="fork_and_hang")
async def fork_and_hang(again: bool) -> None:
    while True:
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        time.sleep(0.1 if again else 600)


@app.task(name="crash", retry=Retry(attempts=1))
async def crash() -> None:
    os._exit(3)
