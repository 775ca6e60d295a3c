"""What is acknowledged is stored, and `diagnose` reports the settings that break that."""

import asyncio
import contextlib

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
            name_replica("absent")
            first = asyncio.create_task(eventually(lambda: write_once(stores[0])))
            await eventually(waiting, 1)
            duplicates = asyncio.gather(
                *(store.add("q", [job("a")]) for store in stores),
                asyncio.to_thread(in_a_transaction, writes, connection),
            )
            try:
                await eventually(waiting, 4, timeout=5)
            finally:
                first.cancel()
                name_replica("")
            assert await duplicates == [[True]] * 3


async def write_once(store):
    """The new setting takes a moment to reach every process of the server."""
    await store.set_paused("other", False)
