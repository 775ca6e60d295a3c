"""Drain with logs, a model, a slow network and SQLite; delayed jobs; bytes per job."""

import asyncio
import signal
import tempfile
from statistics import median

from asyncqueue import App
from scripts.benchmarks import driving
from scripts.benchmarks.environments import OURS
from scripts.benchmarks.report import Target, grid, table
from tests.support import Proxy, RedisServer

PLAIN, DELAYED, SIZED = "No-op handler", "Delayed by 200 ms", "250-byte payload, generated id"
LOGS, MODEL = "Per-job JSON logs, to a file", "1 KB pydantic model"
DISTANT, SQLITE = "1 ms added to each round trip", "SQLite file"


def measure(run):
    run.versions[OURS.title] = OURS.prepare()
    for _ in range(run.rounds):
        with (
            RedisServer() as redis,
            Proxy(redis, delay=0.0005) as proxy,
            tempfile.TemporaryDirectory() as folder,
        ):
            run.note_server("Redis", redis.info("server")["redis_version"])
            for row, url, orders in [
                (PLAIN, redis.url, {}),
                (LOGS, redis.url, {"flags": ["--log-jobs", "--log-format", "json"]}),
                (MODEL, redis.url, {"variant": "model"}),
                (DISTANT, proxy.url, {}),
                (SQLITE, f"sqlite:///{folder}/jobs.db", {}),
            ]:
                with run.attempt(row):
                    jobs = run.scaled(20_000, 200)
                    driving.fill(OURS, url, jobs, **orders)
                    run.record(row, drain=driving.drain(OURS, url, jobs, **orders))
                redis.command("FLUSHALL", "SYNC")
            with run.attempt(DELAYED):
                _lateness(run, redis)
    # Without the latency statistics, which would be counted as the jobs' memory.
    with run.attempt(SIZED), RedisServer(latency_tracking="no") as redis:
        _sizes(run, redis)


def _lateness(run, redis):
    with driving.Workers(OURS, redis.url) as workers:
        driving.warm_up(OURS, redis.url, workers)
        lags = driving.lags(OURS, redis.url, workers, run.scaled(100), variant="delayed")
    run.record(DELAYED, median=median(lags), p99=driving.percentile(lags, 99))


def _sizes(run, redis):
    jobs, empty = run.scaled(100_000, 1_000), driving.memory_used(redis)
    driving.fill(OURS, redis.url, jobs, variant="padded")
    run.record(SIZED, waiting=(driving.memory_used(redis) - empty) / jobs)
    with driving.Workers(OURS, redis.url, every=jobs, ending=signal.SIGTERM) as workers:
        workers.wait_for(2)
    if (completed := asyncio.run(_completed(redis.url))) != jobs:
        raise RuntimeError(f"{completed} of {jobs} jobs completed")
    run.record(SIZED, completed=(driving.memory_used(redis) - empty) / jobs)


async def _completed(url):
    async with App(url) as app:
        return (await app.queue("default").counts())["completed"]


def tables(run):
    rates = {row: run.value(row, "drain") for row in (PLAIN, LOGS, MODEL, DISTANT, SQLITE)}
    drains = [[row, rate, run.ratio(row, "drain", PLAIN)] for row, rate in rates.items()]
    return [
        table(["", "Drain at 100, jobs/s", "Share of the first"], drains),
        grid(run, {"median": "Late by, median ms", "p99": "99th percentile"}, [DELAYED]),
        grid(run, {"waiting": "Bytes/waiting job", "completed": "Bytes/completed job"}, [SIZED]),
    ]


def targets(run):
    return [Target("A delayed job's lateness, ms", run.value(DELAYED, "median"), "at most", 10)]
