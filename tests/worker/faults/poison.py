"""An app with jobs that kill their worker."""

import asyncio
import os
import resource
import signal

from asyncqueue import JobInfo, Retry, current_job
from asyncqueue.api.app import state_of
from tests.support import Ledger, app_from_env

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

app = app_from_env()
ledger = Ledger()


@app.task(name="parse")
async def parse(segfault: bool = False, seconds: float = 0.1) -> None:
    ledger.append("start", id=current_job().id, attempt=current_job().attempt)
    if segfault:
        os.kill(os.getpid(), signal.SIGSEGV)
    await asyncio.sleep(seconds)


@app.task(name="refuse", retry=Retry(attempts=1))
async def refuse(die: str) -> None:
    """Fails, and its worker is killed just before or just after the store hears of that."""
    store = state_of(app).client.session().store
    exchange = store.exchange

    async def fatal(queue, request):
        if request.outcomes and die == "before":
            os.kill(os.getpid(), signal.SIGKILL)
        result = await exchange(queue, request)
        if request.outcomes:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    store.exchange = fatal
    raise PermissionError("no")


@refuse.on_failure
async def alert(job: JobInfo) -> None:
    ledger.append("hook", id=job.id, error=job.error.type)
