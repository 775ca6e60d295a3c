"""Fifty idle worker processes on one queue, beside one."""

import asyncio
from contextlib import ExitStack
from statistics import median

from asyncqueue import App
from scripts.benchmarks import driving
from scripts.benchmarks.environments import OURS
from scripts.benchmarks.report import Target, grid
from tests.support import RedisServer

ONE, MANY = "One worker", "50 workers"
STRANDED_MS = 1000
COLUMNS = {
    "workers": "Processes",
    "scripts": "Scripts/job",
    "wake": "Wake-up, ms",
    "p99": "99th percentile",
}


def measure(run):
    run.versions[OURS.title] = OURS.prepare()
    with ExitStack() as stack:
        sides = {}
        for row, size in [(ONE, 1), (MANY, min(50, run.scaled(50, 3)))]:
            redis = stack.enter_context(RedisServer())
            run.note_server("Redis", redis.info("server")["redis_version"])
            workers = stack.enter_context(driving.Workers(OURS, redis.url, size=size))
            workers.wait_until(lambda url=redis.url, size=size: asyncio.run(_live(url)) == size)
            driving.warm_up(OURS, redis.url, workers)
            sides[row] = redis, workers
        for _ in range(run.rounds):
            for row, (redis, workers) in sides.items():
                _trickle(run, row, redis, workers)


def _trickle(run, row, redis, workers):
    jobs = run.scaled(200)
    before, _ = driving.command_stats(redis, "evalsha", "eval")
    lags = driving.lags(OURS, redis.url, workers, jobs)
    after, _ = driving.command_stats(redis, "evalsha", "eval")
    run.record(
        row,
        workers=len(workers.processes),
        scripts=(after - before) / jobs,
        wake=median(lags),
        p99=driving.percentile(lags, 99),
        stranded=sum(lag > STRANDED_MS for lag in lags),
    )


async def _live(url):
    async with App(url) as app:
        return len(await app.workers())


def tables(run):
    return [grid(run, COLUMNS)]


def targets(run):
    wake = run.ratio(MANY, "wake", ONE, "wake")
    return [
        Target("Scripts per enqueued job", run.value(MANY, "scripts"), "under", 5),
        Target("Jobs left waiting over a second", run.value(MANY, "stranded", sum), "at most", 0),
        Target("Wake-up with 50 workers / with one", wake, "at most", 1.1),
    ]
