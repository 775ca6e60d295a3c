import asyncio
import contextlib
import sqlite3

import aiosqlite
import asyncmy
import asyncpg
import psycopg
import pymysql
import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.pool import NullPool

from asyncqueue import App, ConfigurationError, JobNotFound, Worker
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Notification
from tests.stores.contract.driver import Claimer, add, job, listed
from tests.stores.sql.helpers import DATABASES, SERVERS, hearing
from tests.support import eventually

TEXT = "é😀 'quoted' \\ %s ? $1 :name"


async def settle(value):
    return await value if asyncio.iscoroutine(value) else value


class AsyncpgTransaction:
    def __init__(self, connection):
        self.connection = connection

    async def commit(self):
        await self.connection.execute("COMMIT; BEGIN")

    async def rollback(self):
        await self.connection.execute("ROLLBACK; BEGIN")


@contextlib.asynccontextmanager
async def transaction(admin, how):
    """Yields what to pass as tx=, and what commits or rolls it back."""
    async with contextlib.AsyncExitStack() as stack:
        if how.startswith("async "):
            engine = create_async_engine(admin.alchemy_url(blocking=False), poolclass=NullPool)
            tx = AsyncSession(engine) if how == "async session" else engine.connect()
            tx = await stack.enter_async_context(tx)
        elif how in ("sync session", "sync connection"):
            engine = create_engine(admin.alchemy_url(blocking=True), poolclass=NullPool)
            tx = stack.enter_context(Session(engine) if "session" in how else engine.connect())
        elif how == "sync driver":
            tx = stack.enter_context(contextlib.closing(admin.connect()))
        elif admin.kind == "sqlite":
            tx = await stack.enter_async_context(aiosqlite.connect(admin.url[len("sqlite:///") :]))
        elif admin.kind == "mariadb":
            server = admin.server
            tx = await asyncmy.connect(unix_socket=str(server.socket), user="root", db="jobs")
            stack.push_async_callback(tx.ensure_closed)
        elif how == "psycopg":
            rows = psycopg.rows.dict_row
            tx = await psycopg.AsyncConnection.connect(admin.url, row_factory=rows)
            stack.push_async_callback(tx.close)
        else:
            pool = await stack.enter_async_context(asyncpg.create_pool(admin.url, min_size=1))
            tx = await stack.enter_async_context(pool.acquire())
            await tx.execute("BEGIN")
            stack.push_async_callback(tx.execute, "ROLLBACK")
            yield tx, AsyncpgTransaction(tx)
            return
        yield tx, tx


def echo_on(app):
    @app.task(name="echo", queue="q")
    async def echo(text: str) -> str:
        return text

    return echo


WAYS = [
    *("async session", "async connection", "driver"),
    *("sync session", "sync connection", "sync driver"),
]


@pytest.mark.stores(*DATABASES)
@pytest.mark.parametrize("how", WAYS)
async def test_a_job_exists_exactly_when_the_transaction_commits(app, admin, how):
    await check_commit_and_rollback(app, admin, how)


@pytest.mark.stores("postgres")
async def test_an_async_psycopg_connection_may_return_dicts(app, admin):
    await check_commit_and_rollback(app, admin, "psycopg")


async def check_commit_and_rollback(app, admin, how):
    echo = echo_on(app)
    async with transaction(admin, how) as (tx, control):

        async def enqueue(*ids):
            calls = [echo.options(tx=tx, id=id).call(TEXT) for id in ids]
            many = app.enqueue_many_sync if how.startswith("sync") else app.enqueue_many
            return await settle(many(calls))

        [undone] = await enqueue("undone")
        await settle(control.rollback())
        jobs = await enqueue(TEXT, "b", TEXT)
        assert [each.created for each in (*jobs, *await enqueue("b"))] == [True, True, False, False]
        await settle(control.commit())
    async with Worker(app, log_jobs=False):
        assert await jobs[0].result(30) == TEXT
    with pytest.raises(JobNotFound):
        await undone.info()


@pytest.mark.stores(*DATABASES)
async def test_a_rollback_of_the_first_statement_leaves_no_job_and_no_wake_up(store, admin):
    heard, later = await hearing(store), await hearing(store, "later")
    async with transaction(admin, "async session") as (session, _):
        await store.add_in(session, "q", [job("a")])
        assert await store.find("q", ["a"], bodies=False) == [None]
        await session.rollback()
        await store.add_in(session, "later", [job("b")])
        await session.commit()
    await eventually(lambda: Notification.ADDED in later)
    assert heard == []
    assert await store.queues() == ["later"]


@pytest.mark.stores(*SERVERS)
async def test_an_open_transaction_blocks_nobody_and_its_jobs_run_when_it_commits(store, admin):
    await add(store, "old", group="g")
    claimer = Claimer(store)
    async with transaction(admin, "async session") as (session, _):
        jobs = [job("late", group="g"), job("old", meta=b"1"), job("late too")]
        assert await store.add_in(session, "q", jobs) == [True, False, True]
        await store.add_in(session, "brand new", [job("first")])

        await add(store, "second", queue="brand new")
        await add(store, "lat", "latte", group="g")
        taken = await claimer.take(10)
        assert taken == ["old", "lat", "latte"]
        await claimer.settle(taken, keep=0)
        assert await store.prune("q") == 3
        await store.set_paused("q", False)
        assert sum((await store.inspect("q")).counts.values()) == 0

        heard = await hearing(store)
        await session.commit()
    await eventually(lambda: Notification.ADDED in heard)
    assert await claimer.take(10) == ["late", "late too"]


@pytest.mark.stores(*DATABASES)
async def test_thousands_of_jobs_in_one_transaction_are_counted_and_keep_their_order(store, admin):
    ids = [str(number) for number in range(2500)]
    async with transaction(admin, "async connection") as (connection, _):
        for start in range(0, len(ids), 500):
            await store.add_in(connection, "q", [job(id) for id in ids[start : start + 500]])
        await connection.commit()
    assert (await store.inspect("q")).counts["waiting"] == 2500
    assert await store.change("q", Change("cancel", [ids.pop()])) == 1
    assert await listed(store) == ids


@pytest.mark.stores("sqlite")
async def test_the_first_job_may_come_from_a_transaction_that_has_the_write_lock(app, admin):
    with contextlib.closing(admin.connect()) as connection:
        connection.execute("CREATE TABLE orders (id)")
        connection.execute("INSERT INTO orders VALUES (1)")
        app.enqueue_sync("t", tx=connection, id="undone")
        connection.rollback()
        connection.execute("INSERT INTO orders VALUES (2)")
        app.enqueue_sync("t", tx=connection, id="kept")
        connection.commit()
    assert admin.sql("SELECT id FROM orders") == [(2,)]
    assert [info.id async for info in app.queue("default").jobs(state="waiting")] == ["kept"]


@pytest.mark.stores("postgres")
async def test_the_callers_search_path_does_not_matter(app, admin):
    with contextlib.closing(admin.connect()) as connection:
        connection.execute("SET search_path = pg_catalog")
        added = app.enqueue_sync("t", tx=connection)
        connection.commit()
    assert (await added.info()).state == "waiting"


@pytest.mark.stores(*DATABASES)
async def test_the_wrong_sort_of_tx_is_refused(app, admin):
    async with transaction(admin, "sync session") as (session, _):
        with pytest.raises(ConfigurationError, match=r"blocking; .* ends in _sync"):
            await app.enqueue("t", tx=session)
    async with transaction(admin, "driver") as (connection, _):
        with pytest.raises(ConfigurationError, match=r"asynchronous; .* is awaited"):
            app.enqueue_sync("t", tx=connection)
    with pytest.raises(ConfigurationError, match=r"session or connection.*got Engine"):
        app.enqueue_sync("t", tx=create_engine("sqlite://"))
    assert await app.queues() == []


@pytest.mark.stores(*SERVERS)
async def test_a_tx_on_another_database_is_refused(app, admin):
    for tx in (
        sqlite3.connect(":memory:"),
        Session(create_engine("sqlite://", poolclass=NullPool)),
    ):
        with contextlib.closing(tx), pytest.raises(ConfigurationError, match="to SQLite, but"):
            app.enqueue_sync("t", tx=tx)
    other = admin.server.create_database().rpartition("/")[2]
    with admin.server.connect(other) as connection, pytest.raises(ConfigurationError, match=other):
        app.enqueue_sync("t", tx=connection)


async def test_a_tx_on_another_sqlite_database_is_refused(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        with pytest.raises(ConfigurationError, match=r"other.db"):
            App(f"sqlite:///{tmp_path}/jobs.db").enqueue_sync("t", tx=connection)
        with pytest.raises(ConfigurationError, match="memory://"):
            App("memory://").enqueue_sync("t", tx=connection)
        assert connection.execute("SELECT name FROM sqlite_master").fetchall() == []


@pytest.mark.stores("mariadb")
async def test_a_mysql_connection_that_would_garble_text_is_refused(app, admin):
    socket = str(admin.server.socket)
    connection = pymysql.connect(unix_socket=socket, user="root", database="jobs", charset="latin1")
    with connection, pytest.raises(ConfigurationError, match="charset=utf8mb4"):
        app.enqueue_sync("t", {"text": "é"}, tx=connection)
