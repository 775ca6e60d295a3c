"""A program that uses every feature. A release's own code runs it, and leaves its work half done.

`python -m tests.stores.formats.program STAGE...` runs the named functions in turn.
"""

import asyncio
import os
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime, timedelta

from asyncqueue import App, Cron, Fail, Limit, Retry, Worker, current_job
from tests.support.ledger import Ledger

FAR = datetime(2120, 1, 1, tzinfo=UTC)
DAY = timedelta(days=1)
LARGE = "é" * 1100
BACKLOG = 1200
"""More jobs than a migration takes in one batch."""


class Program:
    def __init__(self, url, prefix, ledger):
        app = self.app = App(url, prefix=prefix)

        @app.task(name="echo", keep=DAY, retry=Retry(attempts=3))
        async def echo(text: str) -> str:
            if text == "crash" and current_job().attempt == 1:
                os._exit(0)
            if text == "fail":
                raise Fail("on purpose")
            ledger.append("echo", text=text)
            return text

        self.echo = echo
        if hasattr(app, "workflow"):
            self._declare_workflows(app, echo, ledger)

    def _declare_workflows(self, app, echo, ledger):
        from asyncqueue.workflows import Signal, gather, sleep, step

        approved = self.approved = Signal[str]("approved")

        @step(name="charge")
        async def charge(name: str) -> str:
            ledger.append("charge", name=name)
            return f"charged {name}"

        @app.workflow(name="order", queue="flow", keep=DAY)
        async def order(name: str, waits_for: str) -> list[str]:
            charged = await charge(name)
            if waits_for == "signals":
                return [charged, await approved.wait(), await approved.wait()]
            if waits_for == "children":
                children = echo.options(queue=f"children of {name}")
                return [charged, *await gather(children.call(f"{name} {n}") for n in (1, 2))]
            await sleep(0.5)
            return [charged]

        @app.batch(name="lengths", size=10, queue="batches", keep=DAY)
        async def lengths(texts: list[str]) -> list[int]:
            return [len(text) for text in texts]

        self.order, self.lengths = order, lengths


async def basics(program):
    """What every format has."""
    app, echo, queue = program.app, program.echo, program.app.queue()
    await echo.options(id="completed").enqueue("done")
    await echo.options(id="failed").enqueue("fail")
    await Worker(app, queues=["default"]).run(burst=True)
    await echo.options(id="active", group="g").enqueue("crash")
    subprocess.run([sys.executable, "-m", __spec__.name, "crash"], check=True)
    await echo.options(id="waiting", priority=5, group="g", timeout=60).enqueue(LARGE)
    await echo.options(id="scheduled", at=FAR).enqueue("later")
    await (await echo.options(id="cancelled").enqueue("never")).cancel()
    await app.schedule("yearly", Cron("0 3 1 7 *", tz="Europe/Paris"), echo.call("tick"))
    await queue.set_limits(limit=Limit(rate="100/s"), group_limit=Limit(concurrency=1))
    await queue.pause()
    await app.enqueue_many(echo.options(queue="backlog").call(str(n)) for n in range(BACKLOG))


async def crash(program):
    await Worker(program.app, queues=["default"], lease=0.1).run()


async def additions(program):
    """What format 2 allows even while the code of format 1 may share the store."""
    from asyncqueue.api import outbox

    app, echo = program.app, program.echo
    await echo.options(queue="extras", id="headed", headers={"user": "7"}).enqueue("headed")
    await app.limiter("provider", Limit(rate="1/s")).hold(DAY)

    async def deliver_nothing(*_):
        return 0

    outbox.deliver = deliver_nothing  # as if each process from here on died just before delivering
    for id in ("moved 1", "moved 2", "clash"):
        await echo.options(queue="source", id=id).enqueue(id)
    assert await app.queue("source").move("target") == 3
    await echo.options(queue="target", id="clash").enqueue("was there first")


async def flows(program):
    """What format 2 allows once it is finished. `additions` must follow."""
    app, echo, order = program.app, program.echo, program.order
    waits = {"sleeper": "sleep", "signalled": "signals", "parent": "children", "owed": "children"}
    for name, waits_for in waits.items():
        await order.options(id=name).enqueue(name, waits_for)
    await program.approved.send(order.job("signalled"), "first", id="once")
    await Worker(app, queues=["flow"]).run(burst=True)
    await program.lengths.options(id="item").enqueue("four")

    keyed = echo.options(queue="keys", key="k", group="g")
    await keyed.options(debounce=DAY, expires=FAR).enqueue("pending")
    await echo.options(queue="keys", id="expired", expires=0.001).enqueue("too late")


async def undelivered(program):
    """Endings that a parent is owed, and on SQL a signal that a transaction has sent."""
    await Worker(program.app, queues=["children of owed"]).run(burst=True)
    job = program.order.job("signalled")
    if (connection := connect(os.environ["ASYNCQUEUE_URL"])) is None:
        await program.approved.send(job, "second")
    else:
        await asyncio.to_thread(program.approved.send_sync, job, "second", tx=connection)
        connection.commit()


def connect(url):
    scheme, _, rest = url.partition("://")
    if scheme == "sqlite":
        return sqlite3.connect(rest[1:], check_same_thread=False)
    if scheme == "postgresql":
        import psycopg

        return psycopg.connect(url.partition("?")[0], gssencmode="disable")
    if scheme == "mysql":
        from urllib.parse import urlsplit

        import pymysql

        at = urlsplit(url)
        return pymysql.connect(
            host=at.hostname, port=at.port, user=at.username, database=at.path[1:]
        )
    return None


async def serve(program):
    await Worker(program.app, queues=["served"], lease=2).run()


async def enqueue(program):
    await program.echo.options(queue="served", id="from the release").enqueue("old")


async def main(stages):
    program = Program(os.environ["ASYNCQUEUE_URL"], os.environ["ASYNCQUEUE_TEST_PREFIX"], Ledger())
    for stage in stages:
        await globals()[stage](program)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
