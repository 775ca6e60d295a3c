"""What a store holds underneath: damage to it, and whether it shrinks back."""

import asyncio
import gc
import linecache
import sqlite3
from collections import deque
from contextlib import closing
from functools import partial

import pytest

from asyncqueue import Fail, JobFailed, Limit, Requeue, Retry, Snooze, Worker, current_job
from asyncqueue.stores.redis import keys
from asyncqueue.stores.sql.schema.tables import TABLES
from tests.conftest import SERVER_FIXTURES
from tests.support import eventually
from tests.support.jobs import HOUR, WAIT, counts, reaches, recorder

pytestmark = pytest.mark.stores(exclude=["memory", "mssql"])

REMEMBERED = ("recent", "recent_ends", "receipts")
DAMAGE = {
    "deleted": b"",
    "garbled": b"\xff\xfe{not json",
}


class RawRedis:
    def __init__(self, server, prefix):
        self.stem = keys.stem(prefix, "default").decode()
        is_cluster = hasattr(server, "owner")
        self.server = server.owner(server.slot(self.stem)) if is_cluster else server

    def damage(self, id, garbage):
        if garbage:
            assert self.server.command("HSET", f"{self.stem}jobs", id, garbage) == 0
        else:
            assert self.server.command("HDEL", f"{self.stem}jobs", id) == 1

    def sizes(self):
        """How many entries each key of the queue has."""
        with self.server.client() as client:
            length = {"hash": client.hlen, "zset": client.zcard, "set": client.scard}
            return {
                key.removeprefix(self.stem): length.get(client.type(key), client.exists)(key)
                for key in client.scan_iter(f"{self.stem}*", 10_000)
            }


class RawSql:
    def __init__(self, connect, prefix, mark="%s"):
        self.connect, self.prefix, self.mark = connect, prefix, mark

    def damage(self, id, garbage):
        change = f"UPDATE {self.prefix}_jobs SET payload = {self.mark} WHERE id = {self.mark}"
        with closing(self.connect()) as connection:
            cursor = connection.cursor()
            cursor.execute(change, (garbage or None, id))
            assert cursor.rowcount == 1

    def sizes(self):
        """How many rows each table has."""
        sizes = {}
        with closing(self.connect()) as connection:
            cursor = connection.cursor()
            for table in TABLES:
                cursor.execute(f"SELECT COUNT(*) FROM {self.prefix}_{table.name}")
                (sizes[table.name],) = cursor.fetchone()
        return sizes


@pytest.fixture
def raw(request, store_kind, store_url, prefix):
    """A way into the store that goes round the library."""
    if store_kind == "sqlite":
        path = store_url.removeprefix("sqlite:///")
        connect = partial(sqlite3.connect, path, timeout=WAIT, isolation_level=None)
        return RawSql(connect, prefix, "?")
    server = request.getfixturevalue(SERVER_FIXTURES[store_kind])
    if store_kind in ("redis", "cluster"):
        return RawRedis(server, prefix)
    return RawSql(server.connect, prefix)


@pytest.mark.parametrize("delay", [0, 0.001], ids=["waiting", "scheduled"])
@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_job_fails_visibly_and_later_ones_run(app, raw, damage, delay):
    record, ran = recorder(app)
    app.queue(group_limit=Limit(concurrency=1))
    calls = [record.options(group="g", delay=delay).call(number) for number in range(3)]
    _, damaged, last = await app.enqueue_many(calls)
    raw.damage(damaged.id, DAMAGE[damage])

    async with Worker(app, lease=HOUR):
        await last.result(WAIT)
        await eventually(app.queue().counts, counts(completed=2, failed=1))

    assert ran == [0, 2]
    assert (await reaches(damaged, "failed")).error.message
    with pytest.raises(JobFailed):
        await damaged.result(0)
    assert await app.queue().purge("failed") == 1


@pytest.mark.stores("redis")
@pytest.mark.parametrize("delay", [0, 0.001], ids=["waiting", "scheduled"])
async def test_an_id_enqueued_again_after_its_record_was_lost_runs_once(app, raw, delay):
    record, ran = recorder(app)
    await record.options(id="lost", delay=delay).enqueue(1)
    raw.damage("lost", DAMAGE["deleted"])
    job = await record.options(id="lost", delay=delay).enqueue(2)

    async with Worker(app):
        await job.result(WAIT)
        await eventually(app.queue().counts, counts(completed=1))

    assert ran == [2]


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_job_does_not_block_listing_or_pruning(app, raw, damage):
    record, _ = recorder(app, keep=0)
    jobs = await app.enqueue_many(record.options(delay=HOUR).call(n) for n in range(3))
    for job in jobs:
        await job.cancel()
    raw.damage(jobs[0].id, DAMAGE[damage])

    assert {jobs[1].id, jobs[2].id} <= {info.id async for info in app.queue().jobs("cancelled")}

    async def pruned():
        await app.prune()
        return await app.queue().counts()

    await eventually(pruned, counts())


@pytest.mark.slow
async def test_store_and_worker_shrink_back_once_retention_has_passed(app, raw, store_kind, caplog):
    caplog.set_level("CRITICAL", "asyncqueue")  # pytest would keep each failure, with its frames
    queue = app.queue(group_limit=Limit(concurrency=1, rate="100/100ms"))
    snoozed, cancels = set(), 0

    async def mixed(number: int, ballast: str) -> int:
        job = current_job()
        if number % 7 == 0:
            await job.progress(0.5)
        if number % 5 == 0 and job.attempt == 1:
            raise OSError("once")
        if number % 11 == 0:
            raise Fail("for good")
        if number % 13 == 0 and number not in snoozed:
            snoozed.add(number)
            raise Snooze(0.01)
        return number

    policies = {"retried": Retry(base=0.01), "requeued": Requeue(offset=3)}
    tasks = [app.task(mixed, name=n, retry=p, keep=0, keep_failed=0) for n, p in policies.items()]

    async def churn(numbers):
        nonlocal cancels
        jobs = await app.enqueue_many(
            tasks[n % 2]
            .options(
                id=f"id{n}" if n % 3 else None,
                group=f"g{n // 8}" if n % 4 == 0 else None,
                priority=n % 3,
                delay=HOUR * (n % 100 == 1),
            )
            .call(n, "x" * (5000 if n % 50 == 0 else 5))
            for n in numbers
        )
        for job in jobs[1::100]:
            await job.cancel()
            cancels += 1
        del jobs

        async def emptied():
            await app.prune()
            return await queue.counts()

        await eventually(emptied, counts(), timeout=3 * WAIT, interval=0.1)
        snoozed.clear()

    async def leftovers():
        await app.prune()
        # History grows by one entry a minute, whatever the number of jobs, and for a day at most.
        sizes = {
            name: size for name, size in raw.sizes().items() if name not in ("queue_stats", "stats")
        }
        # Each cancel is remembered for some minutes, in case it is sent again.
        spare = {name: cancels for name in sizes if name in REMEMBERED}
        return {name: size for name, size in sizes.items() if size > 20 + spare.get(name, 0)}

    async with Worker(app, concurrency=100, log_jobs=False):
        await churn(range(300))
        # Pools and caches of statements fill up at first. A leak shows in every round.
        census = [live_objects()]
        while len(census) < 2 or census[-1] - census[-2] > 300:
            assert len(census) < 10, f"each thousand jobs leave objects behind: {census}"
            await churn(range(1000 * len(census), 1000 * len(census) + 1000))
            census.append(live_objects())
        if store_kind == "redis":  # a leak too slow to show above; the others would take a minute
            await churn(range(10_000, 30_000))
            assert live_objects() - census[-1] < 1000
        await eventually(leftovers, {}, interval=0.1)


def live_objects():
    """The library's objects, tasks and futures, and the entries of all large containers."""
    linecache.clearcache()  # any logged stack loads its source files
    gc.collect()
    tracked = gc.get_objects()
    # The collector doesn't track a dict of plain values, which is just what a leak of ids is.
    plain = (each for each in gc.get_referents(*tracked) if type(each) is dict)
    total = sum({id(each): len(each) for each in plain if not gc.is_tracked(each)}.values())
    for each in tracked:
        kind = type(each)
        if kind in (dict, list, set, deque) and len(each) > 100:
            # The event loop sweeps its cancelled timers in its own time.
            total += 0 if type(next(iter(each), None)) is asyncio.TimerHandle else len(each)
        elif str(kind.__module__).startswith(("asyncqueue", "_asyncio")):
            total += 1
    return total
