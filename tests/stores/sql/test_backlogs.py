"""Nothing urgent waits behind the store's own bookkeeping, and no reply grows with its jobs."""

import contextlib
import random

import pytest

from asyncqueue import Limit
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import Failure, Key
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES, REPEAT_TIME
from asyncqueue.stores.sql.dialects.sqlite import SqliteConnection
from asyncqueue.stores.sql.verbs import adding, change_log, promotion
from asyncqueue.values.limits import Limits
from tests.stores.contract.driver import HOUR, Claimer, add, find, job, listed
from tests.stores.sql.helpers import DATABASES, SERVERS


@pytest.fixture
def backend():
    return load_backend("memory://", StoreOptions())


@pytest.mark.stores(*DATABASES)
async def test_an_urgent_job_overtakes_a_backlog_that_fell_due_before_it(store, monkeypatch):
    monkeypatch.setattr(promotion, "LOOKAHEAD", 4 * BATCH)
    await add(store, *range(10 * BATCH), delay=1)
    await add(store, "urgent", priority=100, delay=1)
    await add(store, "after", delay=1)
    while (await find(store, "after")).ready_at > (await store.inspect("q")).now:
        pass
    claimer = Claimer(store)
    assert "urgent" in [id for _ in range(3) for id in await claimer.take()]


async def test_looking_ahead_keeps_every_lane_in_order(backend, monkeypatch):
    monkeypatch.setattr(promotion, "LOOKAHEAD", 2 * BATCH)
    store, rng = backend.open(), random.Random(7)
    jobs = []
    for weights in ([99, 1, 0], [20, 80, 1], [1, 0, 0], [5, 5, 90], [90, 9, 1]):
        for priority in rng.choices([0, 1, 2], weights, k=2 * BATCH):
            jobs.append(job(str(len(jobs)), priority=priority, delay=HOUR))
    for start in range(0, len(jobs), BATCH):
        await store.add("q", jobs[start : start + BATCH])
    backend.advance(2 * HOUR)
    claimer = Claimer(store)
    while (await store.inspect("q")).counts["scheduled"]:
        await claimer.exchange()
    assert await listed(store) == [each.id for each in sorted(jobs, key=lambda j: -j.priority)]


async def test_a_new_group_does_not_wait_behind_groups_that_have_met_their_rate(backend):
    store = backend.open()
    claimer = Claimer(store)
    await store.set_limits("q", "declared", Limits(group_limit=Limit(rate="1/h")))
    batches = [range(start, start + BATCH) for start in range(0, 6 * BATCH, BATCH)]
    for batch in batches:
        await store.add("q", [job(f"first {n}", group=str(n)) for n in batch])
        await claimer.settle(await claimer.take(BATCH))
    for batch in batches:
        await store.add("q", [job(f"second {n}", group=str(n)) for n in batch])
    await add(store, "newcomer", group="new")
    assert await claimer.take(5) == ["newcomer"]

    backend.advance(2 * HOUR)
    assert await claimer.take(2) == ["second 0", "second 1"]


@pytest.mark.stores(*SERVERS)
async def test_progress_and_a_new_key_need_no_lock_on_the_queue(store, admin, prefix):
    claimer = Claimer(store)
    await add(store, "job")
    await claimer.take()
    await store.find("q", ["job"], bodies=False, watch=True)
    with contextlib.closing(admin.connect()) as other:
        other.cursor().execute(f"SELECT 1 FROM {prefix}_queues FOR UPDATE")
        assert await store.progress("q", "job", claimer.tokens["job"], b"1")
        assert await store.add("q", [job("keyed", key=Key("k"))]) == [True]
        assert (await find(store, "job")).progress == b"1"


async def test_no_reply_holds_much_more_than_a_batch_of_bytes(backend, monkeypatch):
    store, ids, large = backend.open(), list("abcdef"), b"7" * (BATCH_BYTES // 2)
    claimer, sizes, query = Claimer(store), [], SqliteConnection.query
    for id in ids:
        await add(store, id, payload=large)
        error = Failure("E", "", large.decode())
        await claimer.settle(await claimer.take(), "fail", error=error)

    async def measured(db, statement):
        rows = await query(db, statement)
        sizes.append(sum(len(value) for row in rows for value in row if isinstance(value, bytes)))
        return rows

    monkeypatch.setattr(SqliteConnection, "query", measured)
    assert await listed(store, "failed") == ids
    assert all(await store.find("q", ids, bodies=False, results=True))
    assert all(copy.job.payload == large for copy in await store.export("q", ids))
    assert BATCH_BYTES <= max(sizes) < 2 * BATCH_BYTES


async def test_bookkeeping_goes_once_it_is_of_no_use(backend, monkeypatch):
    monkeypatch.setattr(type(backend.dialect), "shared", True)
    store = backend.open()
    claimer, key = Claimer(store), Key("k", throttle=1000)

    async def rows():
        names = ("keys", "receipts", "holds", "entries", "changes")
        sql = "SELECT " + ", ".join(f"(SELECT COUNT(*) FROM {{{name}}})" for name in names)
        [counts] = await store.run(lambda db: db.fetch(sql))
        return {name: count for name, count in zip(names, counts, strict=True) if count}

    await add(store, "job", "absorbed", key=key, group="g")
    await store.run(lambda db: adding.add_in(db, "q", [job("joined", key=key)], None))
    await store.find("q", ["job"], bodies=False, watch=True)
    await store.append("q", [Append("job", "t", "a", b"1")])
    await claimer.settle(await claimer.take(), "retry", delay=10, hold="group")
    await store.change("q", "cancel", ["job"], keep=2 * REPEAT_TIME, request="r")
    assert await rows() == {"keys": 1, "receipts": 3, "holds": 1, "entries": 1, "changes": 3}

    backend.advance(REPEAT_TIME + 1)
    await store.prune("q")
    await store.run(change_log.trim)
    assert await rows() == {"receipts": 1, "entries": 1, "changes": 1}
    assert (await find(store, "joined")).id == "job"
    assert await find(store, "absorbed") is None

    backend.advance(48 * HOUR)
    await store.prune("q")
    await store.prune("q")
    assert await rows() == {"changes": 1}
