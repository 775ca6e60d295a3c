"""A store with a job in every state, and one of everything else that is stored.

It uses only the public interface, so that any release's code can make it; see `record`.
"""

import asyncio
import os
import socket
import subprocess
import sys
from datetime import UTC, datetime, timedelta

from asyncqueue import App, Cron, Fail, Limit, Worker, current_job

QUEUE = "a {queue}"
FLOW = "flow"
FAR = datetime(2120, 1, 1, tzinfo=UTC)
LARGE = "é" * 1100
KEEP = timedelta(days=30_000)


def make_app(url, *, crash=False):
    app = App(url)

    async def echo(text: str) -> str:
        if crash:
            os._exit(0)
        await current_job().progress(0.5, "half")
        if text == "fail":
            raise Fail("on purpose")
        return text

    # The stored traceback would otherwise hold the path of whoever made the recording.
    echo.__code__ = echo.__code__.replace(co_filename="tasks.py")
    return app, app.task(name="echo", queue=QUEUE, keep=KEEP)(echo)


def add_workflow(app, echo, charges):
    """From format 2."""
    from asyncqueue.workflows import Signal, gather, step

    approved = Signal[str]("approved")

    @step(name="charge")
    async def charge(amount: int) -> int:
        charges.append(amount)
        return amount

    @app.workflow(name="fulfil", queue=FLOW, keep=KEEP)
    async def fulfil() -> list[int | str]:
        charged = await charge(40)
        packed = await gather([echo.options(queue=FLOW, at=FAR).call("packed")])
        return [charged, *packed, await approved.wait()]

    return fulfil, approved


async def populate_format_2(app, echo):
    fulfil, approved = add_workflow(app, echo, [])
    await approved.send(await fulfil.options(id="order").enqueue(), "yes")
    await Worker(app).run(burst=True)
    keyed = echo.options(queue=FLOW, key="k", debounce=KEEP, expires=FAR, headers={"user": "7"})
    for text in ("first", "latest"):
        await keyed.enqueue(text)
    await app.limiter("provider", Limit(rate="1/s")).hold(KEEP)


async def populate(url):
    app, echo = make_app(url)
    if hasattr(app, "workflow"):
        await populate_format_2(app, echo)
    queue = app.queue(QUEUE)
    await echo.options(id="completed").enqueue("done")
    await echo.options(id="failed").enqueue("fail")
    await Worker(app).run(burst=True)
    await echo.options(id="active", group="g").enqueue("held")
    subprocess.run([sys.executable, "-m", __spec__.name, "crash", url], check=True)
    await echo.options(id="waiting", priority=5, group="g", timeout=60).enqueue(LARGE)
    await echo.options(id="scheduled", at=FAR).enqueue("later")
    await (await echo.options(id="cancelled").enqueue("never")).cancel()
    await app.schedule("nightly", Cron("0 3 * * *", tz="Europe/Paris"), echo.call("tick"))
    await queue.set_limits(limit=Limit(rate="100/s"), group_limit=Limit(concurrency=1))
    await queue.pause()
    await queue.counts()


async def crash(url):
    """Claim a job and die."""
    await Worker(make_app(url, crash=True)[0], queues=[QUEUE], lease=0.1).run()


if __name__ == "__main__":
    socket.gethostname = lambda: "host"  # a recording tells nothing of the machine that made it
    asyncio.run({"populate": populate, "crash": crash}[sys.argv[1]](sys.argv[2]))
