"""How full a backlog's batches are, and how fast items go beside plain jobs."""

import asyncio
import tempfile
import time
import uuid
from contextlib import AsyncExitStack

from asyncqueue import App, Worker
from scripts.benchmarks.report import Target, grid
from tests.support import RedisServer

SIZE = 64
CALL_TIME = 0.005
"""Seconds that the provider takes for a call, whatever the number of items."""
COLUMNS = {"fill": "Of each batch filled, %", "rate": "Items/s"}
PLAIN = "Redis, one job a call"
BATCHED = ["Redis, 1 worker", "Redis, 4 workers", "SQLite, 1 worker"]


def measure(run):
    items = run.scaled(20_000, 4 * SIZE)
    with RedisServer() as redis, tempfile.TemporaryDirectory() as folder:
        run.note_server("Redis", redis.info("server")["redis_version"])
        sides = [(redis.url, 1), (redis.url, 4), (f"sqlite:///{folder}/jobs.db", 1)]
        for _ in range(run.rounds):
            for row, (url, workers) in zip(BATCHED, sides, strict=True):
                with run.attempt(row):
                    sizes, seconds = asyncio.run(_drain(url, items, workers, batched=True))
                    run.record(row, fill=100 * items / (len(sizes) * SIZE), rate=items / seconds)
            with run.attempt(PLAIN):
                _, seconds = asyncio.run(_drain(redis.url, items, 1, batched=False))
                run.record(PLAIN, rate=items / seconds)


async def _drain(url, items, workers, *, batched):
    """The size of each call, and the seconds until the last one ended. Workers have 50 slots."""
    app, sizes, done = App(url, prefix=uuid.uuid4().hex[:8]), [], asyncio.Event()
    left = items

    async def many(numbers: list[int]) -> None:
        nonlocal left
        await asyncio.sleep(CALL_TIME)
        sizes.append(len(numbers))
        left -= len(numbers)
        if not left:
            done.set()

    async def one(number: int) -> None:
        await many([number])

    task = app.batch(size=SIZE, wait=0.05)(many) if batched else app.task(one)
    async with app, AsyncExitStack() as stack:
        await app.enqueue_many(task.call(number) for number in range(items))
        began = time.perf_counter()
        for _ in range(workers):
            await stack.enter_async_context(Worker(app, log_jobs=False))
        async with asyncio.timeout(300):
            await done.wait()
        return sizes, time.perf_counter() - began


def tables(run):
    return [grid(run, COLUMNS, [*BATCHED, PLAIN])]


def targets(run):
    return [
        Target(f"Batches filled, {row}, %", run.value(row, "fill", min), "at least", 95)
        for row in BATCHED
    ]
