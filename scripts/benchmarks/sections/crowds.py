"""One job behind 100,000 others that the store must sort out, and a worker on 1,000 queues."""

import asyncio
import sqlite3
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil

from asyncqueue import Limit
from asyncqueue.stores.contract.records import Exchange, NewJob, Outcome
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.values.limits import Limits
from scripts.benchmarks import driving
from scripts.benchmarks.environments import OURS
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.servers import mariadb, postgres
from scripts.benchmarks.verbs import HOUR, PAYLOAD, QUEUE, hand_on
from tests.support import RedisServer, eventually

SLOTS, SETTLING_TIME, IDLE_TIME = 50, 10, 90
COLUMNS = {
    "urgent": "Seconds until an urgent job starts",
    "newcomer": "Until a new group's does",
    "idle": "% of a core, idle on 1,000 queues",
}

# Each of these yields a function that returns the URL of an empty store.


@contextmanager
def _redis(run):
    with RedisServer() as server:
        run.note_server("Redis", server.info("server")["redis_version"])
        yield lambda: server.command("FLUSHALL") and server.url


@contextmanager
def _sqlite(run):
    run.note_server("SQLite", sqlite3.sqlite_version)
    with tempfile.TemporaryDirectory() as folder:
        yield lambda: f"sqlite:///{tempfile.mkdtemp(dir=folder)}/jobs.db"


@contextmanager
def _postgres(run):
    with postgres(run) as server:
        yield server.create_database


@contextmanager
def _mariadb(run):
    with mariadb(run) as server:
        yield server.create_database


STORES = {"Redis": _redis, "SQLite": _sqlite, "PostgreSQL": _postgres, "MariaDB": _mariadb}


def measure(run):
    with ExitStack() as servers:
        chosen = {
            title: servers.enter_context(stores(run))
            for title, stores in STORES.items()
            if run.chooses(OURS.name if stores is _redis else stores.__name__.lstrip("_"))
        }
        crowd = run.scaled(100_000, 1_000)
        for title, empty in chosen.items():
            with run.attempt(title):
                run.record(title, urgent=asyncio.run(_urgent(empty(), crowd)))
                run.record(title, newcomer=asyncio.run(_newcomer(empty(), crowd)))
        _idle(run, {title: empty() for title, empty in chosen.items()})


async def _urgent(url, crowd):
    """The crowd has fallen due, and a job of a higher priority just after it."""
    async with hand_on(url) as hand:
        await hand.add(crowd, delay=1)
        await hand.store.add(QUEUE, [NewJob("wanted", "noop", PAYLOAD, priority=100, delay=1)])
        return await _time_to_claim(hand.store)


async def _newcomer(url, crowd):
    """Each group of the crowd has met its rate, and has another job waiting."""
    async with hand_on(url) as hand:
        await hand.store.set_limits(QUEUE, "declared", Limits(group_limit=Limit(rate="1/h")))
        held = ()
        for first in range(0, crowd, BATCH):
            size = min(BATCH, crowd - first)
            await hand.add(size, group=str)
            held = await hand.exchange(size, held)
        await hand.exchange(0, held)
        await hand.add(crowd, group=lambda number: str(number - crowd))
        await hand.store.add(QUEUE, [NewJob("wanted", "noop", PAYLOAD, group="new")])
        return await _time_to_claim(hand.store)


async def _time_to_claim(store):
    began, sequence, outcomes = time.monotonic(), 0, []
    while all(outcome.id != "wanted" for outcome in outcomes):
        sequence += 1
        request = Exchange("timed", sequence, outcomes, SLOTS, lease=HOUR)
        jobs = (await store.exchange(QUEUE, request)).jobs
        outcomes = [Outcome(job.id, request.token, "complete", keep=HOUR) for job in jobs]
    return time.monotonic() - began


def _idle(run, urls):
    """The stores are measured side by side, since a worker looks at such a queue once a minute."""
    queues = [f"queue-{number}" for number in range(run.scaled(1_000))]
    with ExitStack() as stack:
        workers = {}
        for title, url in urls.items():
            started = stack.enter_context(driving.Workers(OURS, url, flags=["--queues", *queues]))
            asyncio.run(_await_joining(url, queues))
            workers[title] = psutil.Process(started.processes[0].pid)
        time.sleep(SETTLING_TIME)
        for worker in workers.values():
            worker.cpu_percent()
        time.sleep(run.scaled(IDLE_TIME, 1))
        for title, worker in workers.items():
            run.record(title, idle=worker.cpu_percent())


async def _await_joining(url, queues):
    async def has_worker(queue):
        return (await hand.store.inspect(queue)).workers

    async with hand_on(url) as hand:
        for queue in queues:
            await eventually(partial(has_worker, queue), timeout=driving.DEADLINE)


def tables(run):
    return [grid(run, COLUMNS)]


def targets(run):
    bounds = {"urgent": 2, "newcomer": 2, "idle": 5}
    return [
        Target(f"{row}: {COLUMNS[metric]}", run.value(row, metric), "under", bound)
        for row in STORES
        for metric, bound in bounds.items()
    ]
