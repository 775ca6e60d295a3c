"""Streams: from write to reader, one writer beside XADD and DBOS, idle readers, and memory."""

import asyncio
import time

import uvloop
from redis.asyncio import Redis

from asyncqueue import App
from asyncqueue.api.app import state_of
from asyncqueue.streams.chunks import size_of, topic_of
from asyncqueue.streams.stored import StoredStreams
from scripts.benchmarks import driving
from scripts.benchmarks.environments import OURS, Contender, Ours
from scripts.benchmarks.report import Target, grid
from tests.support import Postgres, RedisServer

CODE = Ours("asyncqueue", "asyncqueue", "asyncqueue_streams", (), 0)
DBOS = Contender("dbos", "DBOS", "dbos_streams", ("dbos",), 1_000)
STORES = {"Redis": RedisServer, "PostgreSQL": lambda: Postgres(fsync="on")}
ITEMS, MANY_ITEMS, READERS, PIPELINE = 200_000, 1_000_000, 1_000, 1_000
IDLE_SECONDS = 6
"""Long enough for the safety poll to look at each of the readers' jobs."""
SPEED = {
    "wake": "A job's wake-up, ms",
    "lag": "Write to reader, ms",
    "rate": "One writer, items/s",
    "stalled": "With a stalled reader",
    "peer": "XADD, or DBOS",
}
COST = {
    "cpu": "1,000 idle readers, % of a core",
    "connections": "Their connections",
    "early": "Worker at 100,000 items with keep_last, MB",
    "late": "At 1,000,000",
    "stored": "Left in the store, KB",
}


def measure(run):
    run.versions[OURS.title] = OURS.prepare()
    has_dbos = bool(run.enter([DBOS]))
    for store, launcher in STORES.items():
        with run.attempt(store), launcher() as server, driving.Workers(CODE, server.url):
            url = server.url
            figures = _ask(url, "memory", run.scaled(MANY_ITEMS))  # while the worker is fresh
            run.record(store, stored=asyncio.run(_stored(url, figures.pop("job"))), **figures)
            for _ in range(run.rounds):
                run.record(store, **_ask(url, "lags", run.scaled(100)))
                run.record(store, **_ask(url, "rates", run.scaled(ITEMS)))
                if store == "Redis":
                    run.record(store, peer=uvloop.run(_xadd(url, run.scaled(ITEMS // 4, PIPELINE))))
                elif has_dbos:
                    with driving.Workers(DBOS, url, count=run.scaled(DBOS.jobs)) as dbos:
                        run.record(store, peer=dbos.wait_for(1)[0]["rate"])
            run.record(store, **_ask(url, "idle", run.scaled(READERS), watch=IDLE_SECONDS))


def _ask(url, routine, count, **orders):
    with driving.Workers(CODE, url, steps=[(routine, count)], **orders) as producer:
        return producer.wait_for(1)[0]


async def _xadd(url, count):
    """Items a second, through redis-py's pipelines with no transaction."""
    async with Redis.from_url(url) as redis:
        await redis.ping()
        began, rounds = time.monotonic(), count // PIPELINE
        for _ in range(rounds):
            pipeline = redis.pipeline(transaction=False)
            for _ in range(PIPELINE):
                pipeline.xadd("plain", {"value": "sixteen letters."})
            await pipeline.execute()
        took = time.monotonic() - began
        await redis.delete("plain")
    return rounds * PIPELINE / took


async def _stored(url, job):
    async with App(url) as app:
        stored = StoredStreams(state_of(app).client, "default", job)
        total = (await stored.page(topic_of("recent"), 0)).total
        chunks = await stored.chunks("recent", 0, total)
    return sum(size_of(chunk.items) for _, chunk in chunks) / 1024


def tables(run):
    return [grid(run, SPEED), grid(run, COST)]


def targets(run):
    def of(store, what, metric, base, *goal):
        return Target(f"{store}: {what}", run.ratio(store, metric, store, base), *goal)

    peers = {"Redis": ("pipelined XADD", 0.5), "PostgreSQL": ("DBOS's streams", 5)}
    return [
        target
        for store, (peer, least) in peers.items()
        for target in (
            of(store, "write to reader / a job's wake-up", "lag", "wake", "at most", 2),
            of(store, f"one writer / {peer}", "rate", "peer", "at least", least),
            # The same, with an allowance for noise.
            of(store, "with a stalled reader / with none", "stalled", "rate", "at least", 0.9),
            of(store, "memory at 1,000,000 items / at 100,000", "late", "early", "at most", 1.05),
            Target(f"{store}: idle readers, % of a core", run.value(store, "cpu"), "under", 5),
            Target(f"{store}: their connections", run.value(store, "connections"), "under", 20),
        )
    ]
