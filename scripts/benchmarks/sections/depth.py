"""What requeue, claim, cancel and counts cost Redis with 650,000 jobs waiting."""

import asyncio
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import product
from statistics import mean

from asyncqueue.stores.contract.changes import Change
from scripts.benchmarks.driving import percentile
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.verbs import HOUR, PAYLOAD, QUEUE, cost, hand_on
from tests.support import RedisServer

OFFSET, CALLS, TURNS = 42, 25, 20
VERBS = ("Claim", "Requeue", "Cancel", "Counts")
BASELINE = "`LINSERT` on a plain list"
COLUMNS = {
    "shallow": "Redis µs at 10,000",
    "deep": "At 650,000",
    "shallow ping": "Bystander's PING at 10,000, p99 ms",
    "deep ping": "At 650,000",
}


def measure(run):
    with RedisServer() as shallow, RedisServer() as deep:
        run.note_server("Redis", deep.info("server")["redis_version"])
        asyncio.run(_compare(run, shallow, deep))


async def _compare(run, shallow, deep):
    async with hand_on(shallow.url) as few, hand_on(deep.url) as many:
        sides = [
            ("shallow", shallow, few, run.scaled(10_000, 1_000)),
            ("deep", deep, many, run.scaled(650_000, 1_000)),
        ]
        for _, redis, hand, depth in sides:
            await hand.add(depth)
            _fill_list(redis, depth)
        for _ in range(run.rounds):
            # Many short turns, because a shared machine's speed drifts.
            costs, pings = defaultdict(list), defaultdict(list)
            for _, side in product(range(TURNS), sides):
                await _turn(costs, pings, *side)
            for (row, side), values in costs.items():
                slowest = percentile(pings[row, side], 99)
                run.record(row, **{side: mean(values), f"{side} ping": slowest})


async def _turn(costs, pings, side, redis, hand, depth):
    async def timed(row, calls, command="evalsha"):
        with _bystander(redis) as heard:
            microseconds, answers = await cost(redis, calls, command)
        costs[row, side].append(microseconds)
        pings[row, side] += heard
        return answers

    store, calls = hand.store, range(CALLS)
    await hand.expect(waiting=depth)
    locks = await timed("Claim", (hand.exchange(1) for _ in calls))
    await timed("Requeue", (hand.exchange(0, held, "requeue", offset=OFFSET) for held in locks))
    await timed("Counts", (store.inspect(QUEUE) for _ in calls))
    middle = hand.added - depth // 2
    ids = [hand.id_of(middle + n) for n in calls]
    await timed("Cancel", (store.change(QUEUE, Change("cancel", [id], keep=HOUR)) for id in ids))
    await hand.add(CALLS)

    # The usual way to requeue: jobs leave from the right, and LINSERT searches from the left.
    with redis.client() as client:
        pivot = client.lindex("list", -OFFSET - 1)
        insert = (client.linsert, "list", "BEFORE", pivot, PAYLOAD)
        await timed(BASELINE, (asyncio.to_thread(*insert) for _ in range(2)), "linsert")


def _fill_list(redis, depth):
    with redis.client() as client:
        for first in range(0, depth, 1000):
            numbers = range(first, min(first + 1000, depth))
            client.lpush("list", *(b"%0*d" % (len(PAYLOAD), n) for n in numbers))


@contextmanager
def _bystander(redis):
    """Another client, which sends a PING every millisecond and notes how long each takes."""
    pings, done = [], threading.Event()

    def ping():
        while not done.wait(0.001) or len(pings) < 2:
            began = time.perf_counter()
            client.ping()
            pings.append((time.perf_counter() - began) * 1000)

    with redis.client() as client:
        client.ping()
        thread = threading.Thread(target=ping)
        thread.start()
        try:
            yield pings
        finally:
            done.set()
            thread.join()


def tables(run):
    return [grid(run, COLUMNS, [*VERBS, BASELINE])]


def targets(run):
    growth = {verb: run.ratio(verb, "deep", verb, "shallow") for verb in VERBS}
    return [Target(f"{v} at 650,000 / at 10,000", growth[v], "at most", 1.5) for v in VERBS]
