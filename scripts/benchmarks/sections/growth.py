"""A million waiting jobs, a million drained, and 10,000 handlers at once."""

import asyncio
import signal

from asyncqueue import App
from scripts.benchmarks import driving
from scripts.benchmarks.environments import OURS
from scripts.benchmarks.report import Target, grid
from tests.support import RedisServer

SHALLOW, DEEP = "20,000 waiting", "A million waiting"
EARLY, LATE, SLEEPERS = "After 100,000 jobs", "After a million jobs", "10,000 sleeping handlers"
LEASE = 15


def measure(run):
    run.versions[OURS.title] = OURS.prepare()
    with run.attempt(DEEP), RedisServer() as shallow, RedisServer() as deep:
        run.note_server("Redis", deep.info("server")["redis_version"])
        _million(run, shallow, deep)
    with run.attempt(SLEEPERS), RedisServer() as redis:
        _sleepers(run, redis)


def _million(run, shallow, deep):
    jobs, tenth = run.scaled(20_000, 200), run.scaled(100_000, 200)

    def top_up():
        if (missing := 10 * tenth - asyncio.run(_waiting(deep.url))) > 0:
            driving.fill(OURS, deep.url, missing)

    top_up()
    for _ in range(run.rounds):
        shallow.command("FLUSHALL", "SYNC")
        driving.fill(OURS, shallow.url, jobs)
        for row, redis in [(SHALLOW, shallow), (DEEP, deep)]:
            run.record(row, drain=driving.drain(OURS, redis.url, jobs, ending=signal.SIGTERM))
        top_up()
    with driving.Workers(OURS, deep.url, every=tenth, memory=True) as workers:
        _first, early, *_, late = workers.wait_for(11)
    run.record(EARLY, memory=early["memory"] / 1e6)
    run.record(LATE, memory=late["memory"] / 1e6)


def _sleepers(run, redis):
    """Each handler outlasts two leases, so a lock that isn't renewed costs a second attempt."""
    jobs, lease = run.scaled(10_000), min(LEASE, run.scaled(LEASE, 5))
    driving.fill(OURS, redis.url, jobs, variant="sleeper")
    orders = {"sleep": 2.1 * lease, "flags": ["--no-log-jobs", "--lease", lease], "memory": True}
    with driving.Workers(
        OURS, redis.url, concurrency=jobs, every=jobs, ending=signal.SIGTERM, **orders
    ) as workers:
        first, last = workers.wait_for(2)
    kept = asyncio.run(_completed_at_once(redis.url))
    if kept == jobs and last["at"] - first["at"] >= orders["sleep"]:
        raise RuntimeError("the handlers did not all run at the same time")
    run.record(SLEEPERS, memory=last["memory"] / 1e6, lost=jobs - kept)


async def _waiting(url):
    async with App(url) as app:
        return (await app.queue("default").counts())["waiting"]


async def _completed_at_once(url):
    async with App(url) as app:
        completed = app.queue("default").jobs(state="completed")
        return sum([job.attempts == 1 async for job in completed])


def tables(run):
    return [
        grid(run, {"drain": "Drain at 100, jobs/s"}, [SHALLOW, DEEP]),
        grid(run, {"memory": "Worker's peak RSS, MB"}, [EARLY, LATE, SLEEPERS]),
    ]


def targets(run):
    speed = run.ratio(DEEP, "drain", SHALLOW, "drain")
    memory = run.ratio(LATE, "memory", EARLY, "memory")
    return [
        Target("Drain with a million waiting / with 20,000", speed, "at least", 0.85),
        Target("RSS after a million jobs / after 100,000", memory, "at most", 1.05),
        Target("Locks lost by sleeping handlers", run.value(SLEEPERS, "lost"), "at most", 0),
        Target("RSS with sleeping handlers, MB", run.value(SLEEPERS, "memory"), "under", 200),
    ]
