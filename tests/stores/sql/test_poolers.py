"""PostgreSQL behind PgBouncer, and in a schema of its own."""

import pytest

from asyncqueue import ConfigurationError
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Notification
from tests.stores.contract.driver import LIVE, Claimer, add, job, listed
from tests.stores.sql.helpers import hearing, opened
from tests.support import PgBouncer, eventually
from tests.support.programs import ROOT

SESSION = (
    "SELECT name, setting FROM pg_settings WHERE source = 'session' "
    # PgBouncer itself sets these for each client.
    "AND name NOT IN ('application_name', 'client_encoding') "
    "UNION ALL SELECT 'listening', pg_listening_channels() "
    "UNION ALL SELECT 'lock', objid::text FROM pg_locks WHERE pid = pg_backend_pid() "
    "AND locktype = 'advisory'"
)


async def levels(store):
    return {each.check: each.level for each in await store.diagnose()}


async def run_jobs(store, *ids):
    claimer = Claimer(store, f"w{ids[0]}")
    await claimer.exchange(presence=LIVE)
    await add(store, *ids)
    await claimer.settle(await claimer.take(len(ids)))


def schemas_with_tables(server, url):
    sql = "SELECT schemaname FROM pg_tables WHERE tablename = 'asyncqueue_jobs' ORDER BY 1"
    return [name for (name,) in server.sql(sql, database=url.rpartition("/")[2])]


async def test_a_pooler_in_session_mode_is_listened_through(postgres_server, prefix):
    with PgBouncer(postgres_server, pool_mode="session") as pooler:
        async with opened(pooler.url, prefix=prefix) as store:
            assert (await levels(store))["wake-ups"] == "ok"
            heard = await hearing(store)
            listeners = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND granted"
            assert postgres_server.sql(f"{listeners} AND mode = 'ExclusiveLock'")
            async with opened(postgres_server.url, prefix=prefix) as other:
                await add(other, "a")
            await eventually(lambda: heard, [Notification.ADDED])


@pytest.mark.parametrize("procedures", ["on", "off"])
async def test_nothing_stays_behind_in_a_pooled_session(postgres_server, prefix, procedures):
    with PgBouncer(postgres_server, default_pool_size=1) as pooler:
        url = f"{pooler.url}?schema={prefix}&procedures={procedures}"
        async with opened(url, prefix=prefix) as store:
            await hearing(store)
            await run_jobs(store, "a", "b")
            assert await listed(store, "completed") == ["a", "b"]
            found = await levels(store)
            assert (found["wake-ups"], found["procedures"]) == ("warning", "ok")
        assert pooler.sql(SESSION) == []


@pytest.mark.parametrize("query", ["options=-c%20search_path%3Djobs", "search_path=jobs"])
async def test_a_search_path_that_a_pooler_refuses_is_explained(postgres_server, query):
    with PgBouncer(postgres_server) as pooler:
        async with opened(f"{pooler.url}?{query}") as store:
            with pytest.raises(ConfigurationError, match=r"pooler.*\?schema="):
                await store.queues()


async def test_each_schema_is_a_store_of_its_own(postgres_server):
    url = postgres_server.create_database()
    for id, query in [("plain", ""), ("one", "?schema=jobs"), ("two", "?schema=My%20Jobs")]:
        async with opened(url + query) as store:
            await run_jobs(store, id)
            assert await listed(store, "completed") == [id]
            assert await store.change("q", Change("delete", [id])) == 1
            await add(store, "left")
            assert "warning" not in {(await levels(store)).get(c) for c in ("tables", "procedures")}
    assert schemas_with_tables(postgres_server, url) == ["My Jobs", "jobs", "public"]


async def test_a_callers_transaction_adds_to_the_schema(postgres_server):
    url = postgres_server.create_database()
    async with opened(f"{url}?schema=jobs") as store:
        with postgres_server.connect(url.rpartition("/")[2]) as connection:
            (await store.prepare_sync(connection)).add("q", [job("a")])
        assert await listed(store) == ["a"]


async def test_the_printed_migration_makes_the_schema(postgres_server):
    url = postgres_server.create_database()
    script = load_backend(f"{url}?schema=jobs", StoreOptions()).migration_sql()
    postgres_server.sql(script, database=url.rpartition("/")[2])
    async with opened(f"{url}?schema=jobs", migrate=False) as store:
        await run_jobs(store, "a")
    assert schemas_with_tables(postgres_server, url) == ["jobs"]


async def test_tables_that_format_1_left_outside_the_schema_are_reported(postgres_server):
    url = postgres_server.create_database()
    database = url.rpartition("/")[2]
    recorded = (ROOT / "tests/stores/formats/postgres-1.sql").read_text()
    postgres_server.sql(recorded, database=database)
    [(name,)] = postgres_server.sql(
        "SELECT tablename FROM pg_tables WHERE tablename LIKE '%\\_jobs'", database=database
    )
    prefix = name.removesuffix("_jobs")
    async with opened(f"{url}?schema=jobs", prefix=prefix) as store:
        with pytest.raises(ConfigurationError, match="schema=public in the URL"):
            await store.queues()
    async with opened(f"{url}?schema=public", prefix=prefix) as store:
        assert await store.queues()
