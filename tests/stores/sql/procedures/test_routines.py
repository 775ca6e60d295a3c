"""The routines answer as the portable verbs do, work beside them, and may be done without."""

import asyncio
import collections
import contextlib
import os

import pytest

from asyncqueue import ConfigurationError, IncompatibleStore, Limit, StoreUnavailable
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Key
from asyncqueue.stores.sql.engines.connection import ServerConnection
from asyncqueue.stores.sql.procedures.postgres import floors
from asyncqueue.values.limits import Limits, window_of
from tests.stores.contract.driver import HOUR, LIVE, Claimer, add, job, listed
from tests.stores.sql.helpers import SERVERS, opened, with_procedures
from tests.stores.sql.procedures.play import Play
from tests.stores.sql.test_costs import purge
from tests.support import PgBouncer, Postgres, eventually

pytestmark = pytest.mark.stores(*SERVERS)
on_postgres = pytest.mark.stores("postgres")
SEEDS = int(os.environ.get("ASYNCQUEUE_TEST_SEEDS", "1"))


async def flush_statistics(db):
    if not await db.fetch("SELECT 1 FROM pg_proc WHERE proname = 'pg_stat_force_next_flush'"):
        pytest.skip("PostgreSQL can flush its statistics on demand only from version 15")
    await db.fetch("SELECT pg_stat_force_next_flush()")


def finding(findings, check):
    return next(each for each in findings if each.check == check)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
async def test_routines_and_portable_verbs_in_turn_answer_as_sqlite_does(
    store, admin, prefix, seed
):
    plain = admin.kind == "mariadb"  # whose routine declines anything else
    async with opened("memory://") as memory:
        expected = await Play([memory], seed, plain=plain).run(200)
    async with opened(with_procedures(admin.url, "off"), prefix=prefix) as portable:
        seen = await Play([store] * 4 + [portable], seed, plain=plain).run(200)
    for step, (ours, theirs) in enumerate(zip(seen, expected, strict=True)):
        assert ours == theirs, step


@on_postgres
async def test_a_rate_is_read_as_python_reads_it(store):
    rates = ["100/s", "7 PER Minute", " 5/10s ", "1/1.5 hours", "3/250ms", "2 per 2 milliseconds"]
    routines = await store._routines()
    sql = f"SELECT {routines._name('read_rate')}(:rate)"
    for rate in [*rates, "9\u00a0/\u00a0day", "4/0.0025 secs", "6/m"]:
        [(read,)] = await store.run(lambda db, rate=rate: db.fetch(sql, rate=rate), "read")
        assert tuple(read) == window_of(Limit(rate=rate)), rate


@on_postgres
async def test_an_open_transaction_neither_slows_the_inbox_nor_loses_its_own_job(
    store, admin, prefix, monkeypatch
):
    monkeypatch.setattr(floors, "SECONDS", 0)
    claimer, ids = Claimer(store), iter(range(10_000))
    await claimer.exchange()

    async def entries_read():
        await store.run(flush_statistics, "read")
        sql = f"SELECT idx_tup_read FROM pg_stat_user_indexes WHERE indexrelname = '{prefix}_inbox'"
        return (await store.run(lambda db: db.fetch(sql), "read"))[0][0]

    async def work(rounds):
        before = await entries_read()
        for _ in range(rounds):
            await add(store, *(next(ids) for _ in range(50)))
            await claimer.settle(await claimer.take(50))
        return await entries_read() - before

    with contextlib.closing(admin.connect()) as connection:
        connection.execute("SELECT txid_current()")
        _, early, _, late = [await work(rounds) for rounds in (10, 10, 30, 10)]
        assert late < 1.5 * early
        (await store.prepare_sync(connection)).add("q", [job("late")])
        await work(20)
        connection.commit()
    assert await claimer.take() == ["late"]


@pytest.mark.slow
async def test_the_routines_cost_no_more_on_a_backlog_even_with_stale_statistics(
    store, admin, prefix
):
    await store.set_limits("q", "declared", Limits(group_limit=Limit(concurrency=1)))
    claimer, ids = Claimer(store), map(str, range(100_000))
    await claimer.exchange(presence=LIVE)
    await add(store, "first")
    await claimer.take()
    for table in (
        f"{prefix}_{name}" for name in ("jobs", "lanes", "sequences", "turns", "receipts")
    ):
        if admin.kind == "postgres":
            admin.sql(f"ALTER TABLE {table} SET (autovacuum_enabled = off); ANALYZE {table}")
        else:
            admin.sql(f"ALTER TABLE {table} STATS_AUTO_RECALC = 0")

    async def rows_read(db):
        if admin.kind == "mariadb":
            sql = "SHOW SESSION STATUS WHERE Variable_name REGEXP '^Handler_(read|icp)'"
            return sum(int(value) for _, value in await db.fetch(sql))
        await flush_statistics(db)
        sql = "SELECT sum(pg_stat_get_tuples_returned(oid)) FROM pg_class WHERE relname ~ :name"
        return int((await db.fetch(sql, name=f"^{prefix}"))[0][0])

    async def one_round():
        await store.add("q", [job(next(ids), priority=2, group=group) for group in "aabc"])
        await store.add("other", [job(id := next(ids), key=Key(id))])
        await store.add("q", [job(next(ids), priority=2, sequence="s") for _ in range(2)])
        await store.change("other", Change("delete", [id]))
        while taken := await claimer.take(2, presence=LIVE):
            await store.find("q", taken, bodies=False, watch=True)
            await claimer.settle(taken, keep=HOUR)

    async def cost(batches):
        for _ in range(batches):
            # Each group gets an active job, and a lane that is blocked behind it.
            groups = [next(ids) for _ in range(200)]
            await store.add("q", [job(next(ids), group=group) for group in groups * 2])
            await Claimer(store, f"w{groups[0]}").take(200)
            await add(store, *(next(ids) for _ in range(200)), delay=HOUR)
            await add(store, *(next(ids) for _ in range(200)), delay=HOUR, sequence=groups[0])
        for _ in range(3):  # these let PostgreSQL mark the index entries of dead rows
            await one_round()
        purge(admin)
        before = await store.run(rows_read, "read")
        await one_round()
        return await store.run(rows_read, "read") - before

    small = await cost(1)
    assert 0 < await cost(7) < 1.5 * small + 50


@pytest.mark.slow
async def test_workers_on_both_paths_keep_a_limit_exact(store, store_url, prefix):
    await store.set_limits("q", "declared", Limits(group_limit=Limit(concurrency=2)))
    await store.add("q", [job(str(number), group=str(number % 3)) for number in range(240)])
    running, done = collections.Counter(), []

    async def work(name, setting):
        async with opened(with_procedures(store_url, setting), prefix=prefix) as own:
            claimer, outcomes = Claimer(own, name), []
            while len(done) < 240:
                jobs = (await claimer.exchange(*outcomes, count=3)).jobs
                running.update(each.group for each in jobs)
                assert max(running.values(), default=0) <= 2
                await asyncio.sleep(0.001)
                running.subtract(each.group for each in jobs)
                outcomes = [claimer.outcome(each.id) for each in jobs]
                done.extend(each.id for each in jobs)

    await asyncio.gather(*(work(f"w{n}", ("on", "off")[n % 2]) for n in range(4)))
    assert sorted(done, key=int) == [str(number) for number in range(240)]


async def test_a_user_who_may_not_create_or_call_procedures_works_without(admin, prefix):
    async with opened(with_procedures(admin.url, "off"), prefix=prefix) as owner:
        await owner.migrate()
    if admin.kind == "postgres":
        account, tables = prefix, "ALL TABLES IN SCHEMA public"
    else:
        account, tables = f"{prefix}@localhost", "jobs.*"
    admin.sql(f"CREATE USER {account}")
    if admin.kind == "postgres":  # as is the default from version 15
        admin.sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    admin.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {account}")
    url = with_procedures(admin.url.replace(admin.server.user + "@", f"{prefix}@"), "on")

    async def level(id):
        async with opened(url, prefix=prefix) as limited:
            claimer = Claimer(limited, id)
            await add(limited, id)
            await claimer.exchange()
            await claimer.settle(await claimer.take())
            assert id in await listed(limited, "completed")
            return finding(await limited.diagnose(), "procedures").level

    assert await level("before") == "warning"
    async with opened(with_procedures(admin.url, "on"), prefix=prefix) as owner:
        await owner.migrate()
    if admin.kind == "mariadb":
        assert await level("denied") == "warning"
        admin.sql(f"GRANT EXECUTE ON {tables} TO {account}")
    assert await level("after") == "ok"


async def test_routines_that_are_dropped_in_use_come_back(store, admin, prefix):
    claimer = Claimer(store)
    await add(store, "a")
    await claimer.exchange()
    await claimer.exchange()
    named = f"routine_name LIKE '{prefix}%exchange'"
    [(name,)] = admin.sql(f"SELECT routine_name FROM information_schema.routines WHERE {named}")
    admin.sql(f"DROP PROCEDURE {name}")
    await eventually(claimer.take, ["a"], ignore=[StoreUnavailable])
    assert admin.sql(f"SELECT routine_name FROM information_schema.routines WHERE {named}")


@on_postgres
async def test_what_format_2_installed_goes_and_nothing_is_granted_to_everyone(
    store, admin, prefix
):
    admin.sql(
        f"CREATE SEQUENCE {prefix}_flush; GRANT UPDATE ON {prefix}_flush TO PUBLIC; "
        f"CREATE PROCEDURE {prefix}_exch_1a2b3c4() LANGUAGE sql AS ''"
    )
    await add(store, "a")
    granted = f"SELECT relname FROM pg_class WHERE relname LIKE '{prefix}%' AND relacl IS NOT NULL"
    suspect = f"proname LIKE '{prefix}%' AND (prosecdef OR proname LIKE '%1a2b3c4')"
    assert admin.sql(f"{granted} UNION ALL SELECT proname FROM pg_proc WHERE {suspect}") == []


async def test_a_newer_format_stops_the_routines(store, admin, prefix):
    await add(store, "a")
    await Claimer(store).exchange()
    admin.sql(f"INSERT INTO {prefix}_format (version) VALUES (99)")
    for verb in (add(store, "b"), Claimer(store, "other").take()):
        with pytest.raises(IncompatibleStore, match="format 99"):
            await verb


@pytest.mark.stores("mariadb")
async def test_on_mysql_plain_work_takes_one_round_trip_for_each_verb(store, trips):
    claimer = Claimer(store)
    await store.set_limits("q", "declared", Limits(group_limit=Limit(concurrency=1)))
    await claimer.exchange(presence=LIVE)
    jobs = [job(str(n), group=str(n % 3), priority=n % 2) for n in range(9)]

    async def cost(verb):
        trips.clear()
        return await verb, len(trips)

    assert await cost(store.add("q", jobs)) == ([True] * 9, 1)
    assert await cost(claimer.take(5, presence=LIVE)) == (["1", "3", "5"], 1)
    assert (await cost(store.find("q", ["1"], bodies=False, results=True, watch=True)))[1] == 3
    claim, count = await cost(claimer.exchange(claimer.outcome("1"), count=5))
    assert ([each.id for each in claim.jobs], count) == (["7"], 1)


@pytest.mark.stores("mariadb")
async def test_a_queue_whose_routine_keeps_declining_seldom_tries_it(store, monkeypatch):
    await store.set_limits("q", "declared", Limits(limit=Limit(rate="1000/s")))
    claimer, calls, call = Claimer(store), [], ServerConnection.call
    monkeypatch.setattr(ServerConnection, "call", lambda *args: calls.append(1) or call(*args))
    for _ in range(20):
        await claimer.exchange(count=1)
    assert 0 < len(calls) <= 6


async def test_a_database_that_is_not_in_unicode_works_without(postgres_server):
    postgres_server.sql("CREATE DATABASE ascii ENCODING SQL_ASCII TEMPLATE template0")
    async with opened(postgres_server.url_for("ascii")) as store:
        await add(store, "é")
        assert await Claimer(store).take() == ["é"]
        assert "UTF8" in finding(await store.diagnose(), "procedures").message


async def test_the_option_takes_only_on_and_off(store_url):
    with pytest.raises(ConfigurationError, match="on or off"):
        async with opened(with_procedures(store_url, "sometimes")):
            pass


@pytest.mark.slow
async def test_postgresql_answers_only_once_the_work_has_reached_the_disk():
    # The background writer would hide a missing flush, so it is made as lazy as it can be.
    lazy = {"wal_writer_delay": "10s", "default_transaction_isolation": "serializable"}
    # Behind a pooler, the routines can't count on any setting of the session's.
    with (
        Postgres(**lazy, synchronous_commit="off") as server,
        PgBouncer(server, server_login_retry=0) as pooler,
    ):
        async with opened(pooler.url) as store:
            claimer = Claimer(store)
            await claimer.exchange()
            await add(store, "done", "held")
            await claimer.take(2)
            await claimer.settle(["done"])
            await asyncio.to_thread(server.restart, kill=True)
            await eventually(lambda: store.add("q", [job("added")]), ignore=[StoreUnavailable])
            await asyncio.to_thread(server.restart, kill=True)
            await eventually(store.queues, ignore=[StoreUnavailable])
            states = [await listed(store, state) for state in ("completed", "active", "waiting")]
    assert states == [["done"], ["held"], ["added"]]
