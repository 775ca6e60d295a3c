"""Migrating a million jobs on Redis from the last release's format."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from scripts.benchmarks.report import grid
from scripts.benchmarks.verbs import hand_on
from tests.support import RedisServer, releases

ROWS = {"Plain jobs": "plain", "Jobs with a key each": "keyed"}
COLUMNS = {
    "jobs": "Jobs",
    "seconds": "Seconds",
    "script": "Longest script, ms",
    "memory": "Python's peak, KiB",
}
FILL = """
import asyncio, sys
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.records import Key, NewJob

async def fill(url, kind, count):
    store = load_backend(url, StoreOptions()).open()
    for first in range(0, int(count), 500):
        ids = [f"{number:014}" for number in range(first, min(first + 500, int(count)))]
        keys = [Key(id) if kind == "keyed" else None for id in ids]
        jobs = [NewJob(id, "noop", b"{}", key=key) for id, key in zip(ids, keys)]
        await store.add("default", jobs)
    await store.close()

asyncio.run(fill(*sys.argv[1:]))
"""


def measure(run):
    jobs = run.scaled(1_000_000)
    with tempfile.TemporaryDirectory() as folder:
        release = os.environ | releases.unpack(releases.RELEASES[-1], Path(folder))
        for row, kind in ROWS.items():
            with run.attempt(row), RedisServer() as redis:
                run.note_server("Redis", redis.info("server")["redis_version"])
                fill = [sys.executable, "-c", FILL, redis.url, kind, str(jobs)]
                subprocess.run(fill, env=release, check=True)
                run.record(row, jobs=jobs, **asyncio.run(_migrate(redis, jobs)))


async def _migrate(redis, jobs):
    async with hand_on(redis.url) as hand:
        redis.command("CONFIG", "SET", "slowlog-log-slower-than", 100, "slowlog-max-len", 100_000)
        redis.command("SLOWLOG", "RESET")
        tracemalloc.start()
        began = time.perf_counter()
        await hand.store.migrate()
        seconds = time.perf_counter() - began
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        with redis.client(decode_responses=False) as client:
            longest = max((each["duration"] for each in client.slowlog_get(-1)), default=100)
        await hand.expect(waiting=jobs)
    return {"seconds": seconds, "script": longest / 1000, "memory": peak / 1024}


def tables(run):
    return [grid(run, COLUMNS, list(ROWS))]


def targets(run):
    return []
