"""The CPU time of a process in which a crowd waits for one limiter."""

import asyncio
import gc
import time
from itertools import product

from asyncqueue import App, Limit
from scripts.benchmarks.report import Target, grid
from tests.support import RedisServer

CROWDS = {"few": 2_000, "many": 20_000}
LIMITS = {"Concurrency of 10": Limit(concurrency=10), "Rate of 2,000/s": Limit(rate="2000/s")}
COLUMNS = {
    "few": "CPU seconds for 2,000",
    "many": "For 20,000",
    "few outside": "Outside garbage collection, for 2,000",
    "many outside": "For 20,000",
}


def measure(run):
    with RedisServer() as redis:
        run.note_server("Redis", redis.info("server")["redis_version"])
        for _, (row, limit) in product(range(run.rounds), LIMITS.items()):
            with run.attempt(row):
                for size, crowd in CROWDS.items():
                    spent, collecting = asyncio.run(_serve(redis, limit, run.scaled(crowd)))
                    run.record(row, **{size: spent, f"{size} outside": spent - collecting})


async def _serve(redis, limit, crowd):
    """The CPU seconds to let a crowd through, and how many of them went on garbage collection."""
    redis.command("FLUSHALL")
    async with App(redis.url) as app:
        limiter = app.limiter("provider", limit)

        async def wait():
            async with limiter.acquire(timeout=600):
                await asyncio.sleep(0)

        # This connects, and uses up the rate, so that the first of the crowd have to wait too.
        async with limiter.acquire(cost=2_000):
            pass
        gc.collect()
        marks = []
        gc.callbacks.append(lambda *_: marks.append(time.process_time()))
        began = time.process_time()
        try:
            await asyncio.gather(*(wait() for _ in range(crowd)))
        finally:
            gc.callbacks.pop()
        return time.process_time() - began, sum(marks[1::2]) - sum(marks[::2])


def tables(run):
    return [grid(run, COLUMNS, list(LIMITS))]


def targets(run):
    return [
        Target(f"{row}: 20,000 / 2,000{label}", run.ratio(row, many, row, few), "at most", 12)
        for row in LIMITS
        for label, many, few in [
            ("", "many", "few"),
            (", outside garbage collection", "many outside", "few outside"),
        ]
    ]
