"""What is acknowledged is stored, and `diagnose` reports the settings that break that."""

import asyncio
import contextlib
import threading

import pytest

from tests.stores.contract.driver import add, job
from tests.stores.sql.helpers import opened
from tests.support import MariaDB, Postgres, eventually


async def persistence(url):
    async with opened(url) as store:
        return next(each for each in await store.diagnose() if each.check == "persistence")


@pytest.mark.parametrize(
    ("query", "pragma", "level"),
    [("", 2, "ok"), ("?synchronous=extra", 3, "ok"), ("?synchronous=NORMAL", 1, "warning")],
)
async def test_sqlite_syncs_each_commit_unless_the_url_says_otherwise(
    tmp_path, query, pragma, level
):
    url = f"sqlite:///{tmp_path}/jobs.db{query}"
    async with opened(url) as store:
        assert await store.run(lambda db: db.fetch("PRAGMA synchronous")) == [(pragma,)]
    assert (await persistence(url)).level == level


@pytest.mark.slow
async def test_mysql_with_a_binary_log_that_is_not_synced_is_reported():
    with MariaDB(innodb_flush_log_at_trx_commit=1, log_bin="log", sync_binlog=0) as server:
        found = await persistence(server.url)
        assert (found.level, "sync_binlog is 0" in found.message) == ("warning", True)
        server.sql("SET GLOBAL sync_binlog = 1")
        assert (await persistence(server.url)).level == "ok"


@pytest.mark.parametrize(
    ("default", "query", "used"),
    [
        ("off", "", "on"),
        ("remote_apply", "", "remote_apply"),
        ("on", "?synchronous_commit=off", "off"),
        ("on", "?options=-c%20synchronous_commit%3Dlocal", "local"),
    ],
)
async def test_only_the_url_turns_off_synchronous_commits(postgres_server, default, query, used):
    url = postgres_server.create_database()
    name = url.rpartition("/")[2]
    postgres_server.sql(f"ALTER DATABASE {name} SET synchronous_commit = {default}")
    async with opened(url + query) as store:
        [(level,)] = await store.run(lambda db: db.fetch("SHOW synchronous_commit"))
    assert level == used


@pytest.mark.slow
async def test_a_duplicate_enqueue_waits_for_the_replica_as_the_first_one_does():
    with Postgres() as server:

        def name_replica(name):
            server.sql(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
            server.sql("SELECT pg_reload_conf()")

        def waiting():
            return len(server.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))

        released = threading.Event()

        def write_while_there_is_no_wait():
            while not released.is_set():
                server.sql("SELECT pg_logical_emit_message(true, 'test', '')")

        def in_a_transaction(writes, connection):
            with connection.transaction():
                return writes.add("q", [job("a")])

        async with contextlib.AsyncExitStack() as stack:
            stores = [
                await stack.enter_async_context(opened(f"{server.url}?procedures={setting}"))
                for setting in ("on", "off")
            ]
            await add(stores[0], "a")
            await stores[1].queues()
            connection = stack.enter_context(server.connect())
            writes = await stores[0].prepare_sync(connection)
            for duplicate in (
                lambda: stores[0].add("q", [job("a")]),
                lambda: stores[1].add("q", [job("a")]),
                lambda: asyncio.to_thread(in_a_transaction, writes, connection),
            ):
                name_replica("absent")
                # The setting takes a moment to reach the whole server.
                first = asyncio.create_task(asyncio.to_thread(write_while_there_is_no_wait))
                await eventually(waiting, 1)
                adding = asyncio.create_task(duplicate())
                try:
                    await eventually(waiting, 2, timeout=5)
                finally:
                    released.set()
                    name_replica("")
                assert await adding == [True]
                await first
                released.clear()
