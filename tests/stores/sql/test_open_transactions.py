"""What a caller's transaction does to everyone else while it stays open."""

import asyncio
import contextlib
import sqlite3
import threading

import pytest

from asyncqueue import StoreUnavailable
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import ScheduleWrite, StoredSchedule
from tests.stores.contract.driver import Claimer, add, job, listed
from tests.stores.sql.helpers import SERVERS
from tests.support import eventually

on_servers = pytest.mark.stores(*SERVERS)


@pytest.fixture
def tx(admin):
    with contextlib.closing(admin.connect()) as connection:
        yield connection


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["commit", "rollback"])
@on_servers
async def test_enqueues_that_wait_for_an_id_hold_up_no_others(make_app, tx, ending):
    # Less than a server waits for a lock, so none of these can get by through outlasting one.
    app = make_app(store_timeout=5)
    app.enqueue_sync("t", id="held", tx=tx)

    async def insist():
        while True:
            with contextlib.suppress(StoreUnavailable):
                return await app.enqueue("t", id="held")

    async with asyncio.TaskGroup() as group:
        waiting = [group.create_task(insist()) for _ in range(3)]
        for _ in range(20):
            await asyncio.gather(*(app.enqueue("t") for _ in range(5)))
        assert not any(each.done() for each in waiting)
        getattr(tx, ending)()
    assert sum(each.result().created for each in waiting) == (ending == "rollback")
    assert (await app.queue("default").counts())["waiting"] == 101


@on_servers
async def test_adds_that_wait_for_an_id_leave_a_worker_its_connections(store, tx):
    await add(store, "a")
    (await store.prepare_sync(tx)).add("q", [job("held")])
    adding = [asyncio.create_task(add(store, "held", *range(200))) for _ in range(8)]
    claimer = Claimer(store)
    await claimer.exchange()
    assert await claimer.take() == ["a"]
    assert not any(each.done() for each in adding)
    tx.commit()
    await asyncio.gather(*adding)
    assert len(await listed(store)) == 201


@on_servers
async def test_an_enqueue_that_gives_up_on_an_id_says_why(store, tx):
    (await store.prepare_sync(tx)).add("q", [job("held")])
    with pytest.raises(StoreUnavailable, match="open transaction"):
        await add(store, "free", "held")
    assert await listed(store) == []


@on_servers
async def test_a_schedule_whose_job_waits_for_an_id_does_not_stall_its_queue(store, tx):
    await add(store, "a", "b")
    (await store.prepare_sync(tx)).add("q", [job("held")])
    tick = ScheduleWrite("s", None, StoredSchedule("s", "r", 1, b""), [job("held")])
    firing = asyncio.create_task(store.write_schedules("q", [tick]))
    claimer = Claimer(store)
    assert [await claimer.take(), await claimer.take()] == [["a"], ["b"]]
    assert not firing.done()
    tx.rollback()
    assert await firing == [True]
    assert await claimer.take() == ["held"]


@pytest.mark.stores("mariadb")
async def test_a_duplicate_in_an_open_transaction_does_not_stall_pruning(store, tx, prefix):
    add_in = (await store.prepare_sync(tx)).add
    tx.cursor().execute(f"SELECT * FROM {prefix}_jobs")  # its snapshot has no jobs
    await add(store, "a", "b", "c")
    assert await asyncio.to_thread(add_in, "q", [job("a", meta=b"1")]) == [False]
    claimer = Claimer(store)
    await claimer.settle(await claimer.take(2), keep=0)
    assert await store.prune("q") == 1

    deleting = asyncio.create_task(store.change("q", Change("delete", ["a"])))
    await claimer.exchange()
    assert await claimer.take() == ["c"]
    assert not deleting.done()
    tx.commit()
    assert await deleting == 1


@on_servers
async def test_the_first_job_may_come_after_a_read(app, admin, tx, prefix):
    table = f"{prefix}orders"
    admin.sql(f"CREATE TABLE {table} (id int)")
    tx.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    tx.cursor().execute(f"SELECT * FROM {table}")
    added = app.enqueue_sync("t", tx=tx)
    tx.commit()
    assert (await added.info()).state == "waiting"


@pytest.mark.stores("sqlite")
async def test_an_enqueue_that_starts_a_sqlite_transaction_waits_for_the_write_lock(app, admin):
    await app.queues()
    path = admin.url.removeprefix("sqlite:///")
    options = {"timeout": 30, "isolation_level": None, "check_same_thread": False}
    with (
        contextlib.closing(sqlite3.connect(path, **options)) as tx,
        contextlib.closing(admin.connect()) as worker,
    ):
        writing = threading.Event()
        tx.execute("BEGIN")
        tx.set_trace_callback(lambda sql: sql.startswith(("INSERT", "DELETE")) and writing.set())
        worker.execute("BEGIN IMMEDIATE")
        worker.execute("CREATE TABLE orders (id)")
        adding = asyncio.create_task(asyncio.to_thread(app.enqueue_sync, "t", tx=tx))
        await eventually(writing.is_set)
        worker.commit()
        added = await adding
        tx.commit()
    assert (await added.info()).state == "waiting"
