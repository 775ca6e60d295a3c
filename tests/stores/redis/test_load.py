"""Crowds of jobs, callers and queues; and clocks that disagree."""

import asyncio
import time
from itertools import pairwise

import pytest
import time_machine

from asyncqueue import Worker
from asyncqueue.api.app import state_of
from asyncqueue.stores.contract.records import Exchange
from asyncqueue.stores.contract.store import BATCH
from tests.support import RedisServer, eventually
from tests.support.faults import TARGET, calls, echo, idle_workers, key
from tests.support.jobs import WAIT, Gate, counts, live_workers, reaches

pytestmark = pytest.mark.slow
CROWD = 100_000


@pytest.mark.timeout(300)
async def test_a_hundred_thousand_jobs_move_in_bounded_batches(connect, prefix):
    """Another client is served between any two scripts, so a bound on each is what it needs."""

    async def in_batches(work):
        before = calls(redis, "evalsha")
        await work
        assert calls(redis, "evalsha") - before >= CROWD / BATCH

    async def tidied(store, worker):
        for sequence in range(1, CROWD):
            await store.exchange("default", Exchange(worker, sequence))
            waiting = redis.command("ZCARD", key(prefix, "waiting"))
            assert waiting == sequence * BATCH
            if waiting == CROWD:
                return

    with RedisServer() as redis:
        async with connect(redis.url, store_timeout=WAIT) as app:
            queue, store = app.queue(), state_of(app).client.session().store
            await in_batches(app.enqueue_many([app.call("echo", delay=0.001)] * CROWD))
            assert await queue.counts() == counts(scheduled=CROWD)

            await tidied(store, "due")

            for sequence in range(1, CROWD // BATCH + 1):
                await store.exchange("default", Exchange("dead", sequence, (), BATCH, 3_600_000))
            active = key(prefix, "active")
            redis.command("ZUNIONSTORE", active, 1, active, "WEIGHTS", 0)  # every lock expires
            redis.command("HSET", key(prefix, "meta"), "deadline", 0)
            await tidied(store, "expired")

            await in_batches(queue.purge("waiting"))
            assert await queue.counts() == counts()


async def test_a_thousand_callers_share_three_connections_and_locks_stay_fresh(
    redis, proxy, connect
):
    app, rival = connect(proxy.url, store_timeout=WAIT), connect(redis.url)
    (task, _), gate, thief = echo(app), Gate(app, queue="long"), Gate(rival, queue="long")

    async def call(value):
        return await (await task.enqueue(value)).result(timeout=2 * WAIT)

    async with Worker(app, lease=2, log_jobs=False):
        long = await gate.task.enqueue()
        await gate.holds(1)
        async with Worker(rival, lease=0.5, grace=0):
            until = time.monotonic() + 3
            while time.monotonic() < until:
                assert await asyncio.gather(*map(call, range(1000))) == list(range(1000))
            await eventually(lambda: proxy.connections <= 3)
            gate.open()
            await reaches(long, "completed", attempts=1)
    assert thief.started == []
    assert proxy.accepted < 20


async def test_an_idle_worker_on_twenty_queues_barely_touches_redis(redis, proxy, connect, prefix):
    queues = [f"q{number}" for number in range(20)]
    app, polls = connect(proxy.url), {queue: [] for queue in queues}

    def count(data):
        for queue in queues:
            polls[queue] += [time.monotonic()] * data.count(key(prefix, "meta", queue).encode())

    async with Worker(app, queues=queues):
        for queue in queues:
            await idle_workers(redis, prefix, 1, queue)
        await asyncio.sleep(2)  # for the chores of joining
        proxy.drop_reply(count)

        await eventually(lambda: all(len(times) >= 2 for times in polls.values()))

        assert proxy.connections <= proxy.accepted <= 3
        assert min(b - a for times in polls.values() for a, b in pairwise(times)) >= 5


@pytest.mark.stores("redis", "postgres")
async def test_only_the_stores_clock_counts(app, ledger, spawn_worker):
    behind = spawn_worker(TARGET, "--lease", "2", env={"CLOCK_SKEW": -600})
    await live_workers(app.queue(), 1)
    with time_machine.travel(time.time() + 600):
        began = time.monotonic()
        job = await app.enqueue("work", {"seconds": 3}, delay=1)
        (start,) = await eventually(lambda: ledger.entries("start"))
        assert 1 <= start["clock"] - began < 4
        assert time.time() - start["at"] > 1190

        thief = Gate(app, name="work")
        async with Worker(app, lease=0.5):
            await reaches(job, "completed", attempts=1, result=behind.pid)
    assert thief.started == []
