"""Workflows that the release of format 2 leaves half done, and that today's code must finish.

Run as a script, with that release on the path, it takes a URL, a prefix and a ledger's path.
"""

import asyncio
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from asyncqueue import App, Limit, Retry, Worker, current_job
from asyncqueue.workflows import Signal, gather, sleep, step

go, other = Signal[int]("go"), Signal[int]("other")
ONCE = Retry(attempts=1)


def build(url, prefix, ledger, *, old):
    """With `old`, some steps and children fail or hang."""
    app = App(url, prefix=prefix)
    limiter = app.limiter("api", Limit(concurrency=1))
    release = SimpleNamespace(has_audit=old)

    def write(what):
        with ledger.open("a") as file:
            file.write(f"{what}\n")

    @step(name="note")
    async def note(what: str) -> str:
        write(f"{current_job().id} {what}")
        return what

    @step(name="patient", retry=Retry(attempts=2, base=1, jitter=False))
    async def patient() -> int:
        assert current_job().attempt == 2
        return 2

    @step(name="broken", retry=ONCE)
    async def broken() -> None:
        assert not old

    @step(name="hanging")
    async def hanging() -> None:
        write(f"key {current_job().step_key}")
        if old:
            await asyncio.Event().wait()

    @step(name="numbers")
    async def numbers() -> set[int]:
        return {8, 1, 16}

    class Mailer:
        async def send(self) -> None:
            write("bound method")

    @app.task(name="child", retry=ONCE)
    async def child(name: str, fails: bool = False) -> str:
        assert not (old and fails)
        write(f"child {name}")
        return name

    def later(name):
        """A child that the old release never runs."""
        return child.options(queue="later").call(name)

    async def limited(what):
        async with limiter.acquire():
            await note(what)

    async def wait(kind):
        match kind:
            case "sleep":
                await sleep(1)
            case "backoff":
                await patient()
            case "timeout":
                await other.wait(timeout=3600)
            case "gather":
                calls = [child.call("a"), child.call("b"), later("c"), later("d"), child.call("e")]
                assert await gather(calls, limit=2) == list("abcde")
            case "result":
                await (await child.options(queue="later").enqueue("f")).result()
            case "failed" | "retried" | "rewound":
                await note("forgotten" if kind == "rewound" else "kept")
                await broken()
            case "failed child":
                await gather([child.call("g"), child.call("h", fails=True)])
            case "cancelled" | "reopened" | "to cancel":
                try:
                    await gather([later(kind)])
                except asyncio.CancelledError:
                    await note("clean-up")
                    raise
            case "in flight":
                await asyncio.gather(hanging(), limited("beside"), go.wait())
            case "limiter":
                await asyncio.gather(limited("one"), limited("two"), limited("three"))
            case "asyncio":
                async with asyncio.timeout(30):
                    for what in ("one", "two"):
                        await asyncio.sleep(0.01)
                        await note(what)
            case "info":
                await flow.job(current_job().id).info()
                await note("looked")
            case "method":
                await step(Mailer().send)()
            case "set":
                for number in await numbers():
                    await note(str(number))
            case "removed":
                if release.has_audit:
                    await note("audit")
                await note("kept")
            case "race":
                racers = [asyncio.ensure_future(each.wait()) for each in (go, other)]
                await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
                await note("raced")
                await asyncio.gather(*racers)

    @app.workflow(name="flow")
    async def flow(kind: str) -> int:
        await note("first")
        await wait(kind)
        value = await go.wait()
        await note("last")
        await sleep(0.2)  # so that today's code also replays what it has added
        return value

    return app, flow, release


KINDS = [
    "signal",
    "sleep",
    "backoff",
    "timeout",
    "gather",
    "result",
    "failed",
    "retried",
    "rewound",
]
KINDS += ["failed child", "cancelled", "reopened", "to cancel", "limiter", "asyncio", "info"]
KINDS += ["method", "set", "removed", "race", "in flight"]


async def main(url, prefix, ledger):
    app, flow, release = build(url, prefix, ledger, old=True)

    async def work():
        await Worker(app, queues=["default"], log_jobs=False).run(burst=True)

    async with app:
        jobs = {kind: await flow.options(id=kind).enqueue(kind) for kind in KINDS[:-1]}
        await other.send(jobs["race"], 0)
        await go.send(jobs["race"], 0)
        await work()
        release.has_audit = False
        assert await jobs["removed"].retry()
        await work()
        assert await jobs["retried"].retry() and await jobs["rewound"].retry(from_step=2)
        for kind in ("cancelled", "reopened"):
            await jobs[kind].cancel()
        assert await jobs["reopened"].retry()
        await go.send(jobs["signal"], 7)

        job = await flow.options(id="in flight", queue="dying").enqueue("in flight")
        async with Worker(app, queues=["dying"], lease=1, log_jobs=False):
            while len(await job.steps()) < 3:
                await asyncio.sleep(0.02)
            os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
