import asyncio
import contextlib
import os
import sqlite3
import stat

import pytest

from asyncqueue import App, ConfigurationError, StoreFull, StoreUnavailable
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.sql.engines import file
from tests.stores.contract.driver import HOUR, Claimer, add, find, job, listed
from tests.stores.sql.helpers import hearing, opened, program, succeed
from tests.support import eventually

on_a_file = pytest.mark.stores("sqlite")


@pytest.mark.slow
@on_a_file
async def test_four_processes_outwait_a_write_lock_without_an_error(store, admin, prefix, tmp_path):
    go = tmp_path / "go"
    await store.queues()
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(program("churn", admin.url, prefix, f"w{n}", 50, go))
            for n in range(4)
        ]
        await eventually(lambda: all("ready" in process.output for process in processes))
        with contextlib.closing(admin.connect()) as holder:
            holder.execute("BEGIN IMMEDIATE")
            go.touch()
            adding = asyncio.create_task(add(store, "ours", queue="other"))
            # The loop that releases the lock is the one that waits for it, and reads go on.
            await asyncio.sleep(1)
            assert (await store.inspect("q")).counts["completed"] == 0
            assert not adding.done()
            holder.commit()
        await adding
        await succeed(processes)
    assert (await store.inspect("q")).counts["completed"] == 200


@on_a_file
async def test_closing_does_not_wait_for_a_write_lock(store, admin):
    await store.queues()
    with contextlib.closing(admin.connect()) as holder:
        holder.execute("BEGIN IMMEDIATE")
        adding = asyncio.create_task(add(store, "a"))
        await store.queues()
        await store.close()
        with pytest.raises(StoreUnavailable, match="was closed"):
            await adding


@on_a_file
async def test_an_enqueue_on_another_thread_needs_no_poll(store, store_url, prefix, monkeypatch):
    monkeypatch.setattr(file, "POLL", HOUR)
    heard = await hearing(store)

    async def elsewhere():
        async with App(store_url, prefix=prefix) as app:
            await app.enqueue("t", queue="q")

    await asyncio.to_thread(asyncio.run, elsewhere())
    await eventually(lambda: heard, [Notification.ADDED])


@on_a_file
async def test_a_full_database_refuses_the_whole_batch(store):
    await add(store, "kept")
    await store.run(lambda db: db.fetch("PRAGMA max_page_count = 60"))
    with pytest.raises(StoreFull, match="disk space"):
        await store.add("q", [job("small"), job("large", payload=b"1" * (1 << 20))])
    assert await listed(store) == ["kept"]


@pytest.mark.slow
@on_a_file
async def test_an_acknowledged_job_survives_its_producer_being_killed(store, store_url, prefix):
    with program("enqueue_and_die", store_url, prefix, "a") as producer:
        assert await producer.wait() == -9
    assert await listed(store) == ["a"]


async def test_a_memory_store_lives_as_long_as_its_backend():
    backend = load_backend("memory://", StoreOptions())

    async def elsewhere():
        store = backend.open()
        await add(store, "a")
        await store.close()

    await asyncio.to_thread(asyncio.run, elsewhere())
    assert await listed(backend.open()) == ["a"]
    async with opened("memory://") as fresh:
        assert await listed(fresh) == []


async def test_advancing_the_memory_clock_makes_jobs_due_and_wakes_workers():
    backend = load_backend("memory://", StoreOptions())
    store = backend.open()
    await add(store, "a", delay=HOUR)
    claimer = Claimer(store)
    assert await claimer.take() == []
    heard = await hearing(store)
    backend.advance(HOUR)
    await eventually(lambda: heard, [Notification.ADDED])
    assert await claimer.take() == ["a"]
    await store.close()


async def test_a_relative_path_is_fixed_when_the_url_is_loaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backend = load_backend("sqlite:///my%20jobs.db", StoreOptions())
    monkeypatch.chdir(tmp_path.parent)
    store = backend.open()
    await add(store, "a")
    await store.close()
    async with opened(f"sqlite+aiosqlite:///{tmp_path}/my jobs.db") as again:
        assert await find(again, "a")
    with contextlib.closing(sqlite3.connect(tmp_path / "my jobs.db")) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)


async def test_a_path_that_cannot_hold_a_database_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database\n" * 100)
    for name, problem in [("missing/jobs.db", "cannot open"), ("notes.txt", "not a SQLite")]:
        async with opened(f"sqlite:///{tmp_path}/{name}") as store:
            with pytest.raises(ConfigurationError, match=problem) as refusal:
                await add(store, "a")
            assert name in str(refusal.value)
    assert (tmp_path / "notes.txt").read_text() == "not a database\n" * 100


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@pytest.mark.usefixtures("usual_umask")
async def test_the_file_and_its_side_files_are_private(tmp_path):
    private = dict.fromkeys(["jobs.db", "jobs.db-wal", "jobs.db-shm"], 0o600)
    for mode in (None, 0o644):
        if mode:
            (tmp_path / "jobs.db").chmod(mode)
        async with opened(f"sqlite:///{tmp_path}/jobs.db") as store:
            await add(store, "a")
            assert modes(tmp_path) == private


@pytest.mark.usefixtures("usual_umask")
async def test_a_file_that_is_shared_on_purpose_keeps_its_mode(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
    (tmp_path / "group.db").touch()
    (tmp_path / "group.db").chmod(0o660)
    for name in ("shop.db", "group.db") * 2:
        async with opened(f"sqlite:///{tmp_path}/{name}") as store:
            await add(store, "a")
    assert modes(tmp_path) == {"shop.db": 0o644, "group.db": 0o660}


@pytest.mark.parametrize("query", ["mode=ro", "uri=true", "key=s3cret", "synchronous=ful"])
def test_an_option_that_cannot_be_honoured_is_refused(query):
    with pytest.raises(ConfigurationError, match=query.partition("=")[0]) as refusal:
        load_backend(f"sqlite:///jobs.db?timeout=5&{query}", StoreOptions())
    assert "s3cret" not in str(refusal.value)


def test_a_database_in_memory_stays_there_whatever_its_options():
    backend = load_backend("sqlite:///:memory:?cache=shared", StoreOptions())
    assert backend.description == "memory://"
