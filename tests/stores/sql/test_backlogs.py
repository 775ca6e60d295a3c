"""Nothing urgent waits behind the store's own bookkeeping, and no reply grows with its jobs."""

import contextlib
import random

import pytest

from asyncqueue import Limit
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead, Trim
from asyncqueue.stores.contract.records import Failure, Key
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES, REPEAT_TIME
from asyncqueue.stores.sql.dialects.sqlite import SqliteConnection
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.verbs import change_log, journal, promotion, reclaiming
from asyncqueue.values.limits import Limits
from tests.stores.contract.driver import HOUR, LIVE, Claimer, add, find, job, listed
from tests.stores.sql.helpers import DATABASES, SERVERS
from tests.stores.sql.scenario import as_caller
from tests.support import eventually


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
async def test_progress_and_a_holders_entries_need_no_lock_on_the_queue(store, admin, prefix):
    claimer = Claimer(store)
    await add(store, "job")
    await claimer.take()
    await store.find("q", ["job"], bodies=False, watch=True)
    with contextlib.closing(admin.connect()) as other:
        other.cursor().execute(f"SELECT 1 FROM {prefix}_queuestate FOR UPDATE")
        assert await store.progress("q", "job", claimer.tokens["job"], b"1")
        token = claimer.tokens["job"]
        writes = [Append("job", "t", "a", b"1", token), Trim("job", "t", 1, token)]
        assert await store.append("q", writes) == ["added"] * 2
        assert (await find(store, "job")).progress == b"1"


@pytest.mark.stores(*SERVERS)
async def test_a_lock_is_renewed_though_its_row_is_never_free(store, admin, prefix):
    claimer = Claimer(store)
    await add(store, "job")
    await claimer.take()
    stored = f"SELECT locked_until FROM {prefix}_jobs"
    [(before,)] = admin.sql(stored)
    with contextlib.closing(admin.connect()) as writer:
        writer.cursor().execute(f"{stored} FOR UPDATE")
        assert await store.extend("q", [("job", claimer.tokens["job"])], 2 * HOUR) == []
        # The renewal is in line for the row, and so comes before the next writer.
        writer.commit()
    await eventually(lambda: admin.sql(stored)[0][0] >= before + HOUR)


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

    its_journal = {"topics": 1, "entries": 1}

    async def rows():
        names = ("sequences", "turns", "receipts", "groups", "topics", "entries", "changes")
        sql = "SELECT " + ", ".join(f"(SELECT COUNT(*) FROM {{{name}}})" for name in names)
        [counts] = await store.run(lambda db: db.fetch(sql))
        return {name: count for name, count in zip(names, counts, strict=True) if count}

    await add(store, "job", "merged", key=key, group="g")
    await as_caller(store, "q", "add", [job("joined", key=key, group="g")])
    await store.find("q", ["job"], bodies=False, watch=True)
    await store.append("q", [Append("job", "t", "a", b"1")])
    await claimer.settle(await claimer.take(), "retry", delay=10, hold="group")
    await store.change("q", Change("cancel", ["job"], keep=2 * REPEAT_TIME, request="r"))
    assert await rows() == {"sequences": 1, "receipts": 3, "groups": 1, "changes": 4, **its_journal}

    backend.advance(REPEAT_TIME + 1)
    await store.prune("q")
    await store.run(change_log.trim)
    assert await rows() == {"receipts": 1, "changes": 1, **its_journal}
    assert (await find(store, "joined")).id == "job"
    assert await find(store, "merged") is None

    backend.advance(48 * HOUR)
    await store.prune("q")
    await store.prune("q")
    assert await rows() == {"changes": 1}


@pytest.mark.stores(*DATABASES)
@pytest.mark.parametrize("how", ["trim", "delete"])
async def test_a_long_journal_goes_a_batch_at_a_time(store, monkeypatch, how):
    for module in (journal, reclaiming):
        monkeypatch.setattr(module, "AT_ONCE", 100)

    async def stored():
        [(entries,)] = await store.run(lambda db: db.fetch("SELECT COUNT(*) FROM {entries}"))
        return entries

    await add(store, "job")
    await store.append("q", [Append("job", "t", str(n), b"1") for n in range(450)])
    if how == "trim":
        await store.append("q", [Trim("job", "t", None)])
    else:
        await store.change("q", Change("delete", ["job"]))
        await add(store, "job")  # on SQLite, with the same row id
    assert await store.append("q", [Append("job", "t", "7", b"2")]) == ["added"]
    before = await stored()
    assert before >= 450
    assert await store.run(lambda db: reclaiming.reclaim(db, key_of("q")))
    assert before - await stored() in (99, 100)
    assert (await Claimer(store).exchange(presence=LIVE)).prunable

    await store.prune("q")

    _, [page] = await store.read_journal("q", [JournalRead("job", "t")])
    assert ([each.data for each in page.entries], page.total, await stored()) == ([b"2"], 1, 1)
    assert not (await Claimer(store, "w2").exchange(presence=LIVE)).prunable
