"""The app that the worker processes of this suite run."""

import asyncio
import os

from asyncqueue import Limit, Requeue, Retry, current_job
from tests.support import Ledger, app_from_env

RATE = 20

app = app_from_env()
app.queue("slots", limit=Limit(concurrency=5), group_limit=Limit(concurrency=2))
app.queue("rate", limit=Limit(rate=f"{RATE}/s"))
ledger = Ledger()


def note(event):
    job = current_job()
    ledger.append(event, id=job.id, queue=job.queue, group=job.group, attempt=job.attempt)


async def fails_once() -> int:
    note("start")
    await asyncio.sleep(0)
    if current_job().attempt == 1:
        raise ConnectionError("the first delivery always fails")
    note("end")
    return os.getpid()


app.task(fails_once, name="retried", retry=Retry(attempts=2, base=0.05))
app.task(fails_once, name="requeued", retry=Requeue(attempts=2, offset=7))


@app.task(name="work")
async def work(seconds: float = 0, hang_at_first: bool = False) -> None:
    note("start")
    await asyncio.sleep(3600 if hang_at_first and current_job().attempt == 1 else seconds)
    note("end")
