"""What a key costs an enqueue, and how closely eight workers follow a shared rate."""

import asyncio
import tempfile
import time
from bisect import bisect_left
from contextlib import ExitStack
from pathlib import Path

from asyncqueue import App
from scripts.benchmarks.environments import ROOT
from scripts.benchmarks.report import Target, grid
from tests.support import Ledger, Postgres, RedisServer, WorkerProcess, eventually

MANY_KEYS = {"Redis": 1_000_000, "PostgreSQL": 100_000, "SQLite": 100_000}
FEW_KEYS = 1_000
RATE, WORKERS = 400, 8  # the rate is also in contenders/limited.py
QUEUES = ("first", "second")


def measure(run):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = {
            "Redis": stack.enter_context(RedisServer()).url,
            "PostgreSQL": stack.enter_context(Postgres()).url,
            "SQLite": f"sqlite:///{folder}/jobs.db",
        }
        for store in ("Redis", "PostgreSQL"):
            with run.attempt(f"a shared rate on {store}"):
                asyncio.run(_shared_rate(run, store, urls[store], Ledger(folder / store)))
        for store, url in urls.items():
            with run.attempt(f"keys on {store}"):
                asyncio.run(_keys(run, store, url))


async def _keys(run, store, url):
    """One enqueue at a time, in turns: without a key, and with a new key among few and many."""
    async with App(url, prefix="few") as few, App(url, prefix="many") as many:
        keys = run.scaled(MANY_KEYS[store])
        for app, count in [(few, run.scaled(FEW_KEYS)), (many, keys)]:
            for first in range(0, count, 10_000):
                numbers = range(first, min(first + 10_000, count))
                await app.enqueue_many(app.call("noop", key=f"old{n}") for n in numbers)
        sides = {"plain": (few, False), "few": (few, True), "many": (many, True)}
        calls = run.scaled(300)
        for round_ in range(run.rounds):
            took = dict.fromkeys(sides, 0.0)
            for n in range(calls):
                for metric, (app, keyed) in sides.items():
                    began = time.perf_counter()
                    await app.enqueue("noop", key=f"new{round_}-{n}" if keyed else None)
                    took[metric] += time.perf_counter() - began
            run.record(store, keys=keys, **{m: total / calls * 1e6 for m, total in took.items()})


async def _shared_rate(run, store, url, ledger):
    seconds = max(3, run.scaled(4 * run.rounds, 1))
    jobs = RATE * (seconds + 2)
    async with App(url) as app:
        for queue in QUEUES:
            await app.queue(queue).pause()
        await app.enqueue_many(app.call("call", queue=QUEUES[n % 2]) for n in range(jobs))
        with ExitStack() as stack:
            for n in range(WORKERS):
                flags = ["--queues", QUEUES[n % 2], "--concurrency", 10, "--no-log-jobs"]
                target = "scripts.benchmarks.contenders.limited:app"
                stack.enter_context(WorkerProcess(target, *flags, url=url, ledger=ledger, cwd=ROOT))

            async def live():
                return len(await app.workers())

            await eventually(live, WORKERS, timeout=120, interval=0.2)
            for queue in QUEUES:
                await app.queue(queue).resume()
            await asyncio.sleep(seconds)
            await eventually(lambda: len(ledger.entries()), jobs, timeout=120, interval=1)
    times = sorted(entry["time"] for entry in ledger.entries())
    # Whole windows' worth, leaving out the first and the last, which start at once or run short.
    used = seconds / (times[(seconds + 1) * RATE - 1] - times[RATE - 1])
    most = max(bisect_left(times, at + 1) - index for index, at in enumerate(times))
    run.record(store, used=100 * used, most=most)


def tables(run):
    keys = {
        "plain": "Enqueue, µs",
        "few": "With a key, among 1,000",
        "many": "Among many",
        "keys": "How many",
    }
    rate = {"used": f"Share of {RATE}/s used, %", "most": "Most in any second"}
    return [grid(run, keys), grid(run, rate, ["Redis", "PostgreSQL"], f"{WORKERS} workers")]


def targets(run):
    found = []
    for store in MANY_KEYS:
        cost, growth = (
            run.ratio(store, "few", store, "plain"),
            run.ratio(store, "many", store, "few"),
        )
        found.append(Target(f"{store}: an enqueue with a key / without", cost, "at most", 1.5))
        found.append(Target(f"{store}: among many keys / among 1,000", growth, "at most", 1.2))
    for store in ("Redis", "PostgreSQL"):
        found.append(Target(f"{store}: rate used, %", run.value(store, "used"), "at least", 95))
        found.append(
            Target(f"{store}: most in a second", run.value(store, "most"), "at most", RATE)
        )
    return found
