"""The procedures answer as the portable verbs do, in one round trip, and may be done without."""

import asyncio
import collections
import contextlib
import dataclasses
import random

import pytest

from asyncqueue import ConfigurationError, Limit
from asyncqueue.stores.contract.records import Key
from asyncqueue.stores.sql.engines.connection import ServerConnection
from asyncqueue.stores.sql.procedures import floors
from asyncqueue.stores.sql.procedures import store as procedure_store
from asyncqueue.stores.sql.procedures.store import ProcedureStore
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import STATES
from tests.stores.contract.driver import HOUR, LIVE, Claimer, add, job, listed
from tests.stores.sql.helpers import SERVERS, opened
from tests.stores.sql.test_costs import purge
from tests.support import Postgres

pytestmark = pytest.mark.stores(*SERVERS)


def with_procedures(url, setting):
    return f"{url.partition('?')[0]}?procedures={setting}"


@pytest.fixture
async def store(store_url, prefix):
    async with opened(with_procedures(store_url, "on"), prefix=prefix) as store:
        yield store


@pytest.fixture
def trips(monkeypatch):
    """Gains an item for each round trip."""
    made, in_time = [], ServerConnection.in_time
    monkeypatch.setattr(ServerConnection, "in_time", lambda *args: made.append(1) or in_time(*args))
    return made


@pytest.fixture
def answered(monkeypatch):
    """How often each procedure has answered, rather than declined."""
    counts, call = collections.Counter(), ProcedureStore._call

    async def counting(self, verb, *args):
        answer = await call(self, verb, *args)
        counts[verb] += answer is not None
        return answer

    monkeypatch.setattr(ProcedureStore, "_call", counting)
    return counts


def finding(findings, check):
    return next(each for each in findings if each.check == check)


async def play(store, seed):
    """Random work by two workers. Returns all that was answered, apart from the times."""
    pick, seen = random.Random(seed), []
    claimers = [Claimer(store, "one"), Claimer(store, "two")]
    held = {claimer: [] for claimer in claimers}
    group_limit = Limit()
    ids = (f"é'{number}" for number in range(10_000))
    for _ in range(120):
        step = pick.random()
        if step < 0.3:
            jobs = [
                job(
                    next(ids),
                    priority=pick.choice([0, 0, 0, 1]),
                    group=pick.choice(["", "a", "a ", "ü"]),
                    payload=pick.choice([b"", b'"\\\\"', b"\xff\x00"]),
                    delay=HOUR * (pick.random() < 0.02),
                )
                for _ in range(pick.randint(1, 8))
            ]
            seen.append(await store.add("q", jobs))
        elif step < 0.35:
            own, group_limit = (Limit(concurrency=pick.choice([None, 1, 2, 9])) for _ in range(2))
            await store.set_limits("q", "declared", Limits(limit=own, group_limit=group_limit))
        else:
            claimer = pick.choice(claimers)
            ended = pick.sample(held[claimer], pick.randint(0, len(held[claimer])))
            outcomes = [
                claimer.outcome(
                    id,
                    "complete" if pick.random() < 0.95 else pick.choice(["retry", "release"]),
                    result=pick.choice([b"", id.encode(), b"\xfe"]),
                    keep=pick.choice([None, HOUR]),
                    waited=pick.randint(0, 9) * 1000,
                )
                for id in ended
            ]
            presence = LIVE if pick.random() < 0.3 else None
            claim = await claimer.exchange(*outcomes, count=pick.randint(0, 7), presence=presence)
            if pick.random() < 0.1:
                assert (await claimer.replay()).jobs == claim.jobs
            held[claimer] = [id for id in held[claimer] if id not in ended]
            held[claimer] += [each.id for each in claim.jobs]
            if group_limit.concurrency and claim.jobs:
                claim.more = None  # the portable verb may not yet have seen that no lane has room
            jobs = [dataclasses.replace(each, enqueued_at=0, ready_at=0) for each in claim.jobs]
            seen.append(dataclasses.replace(claim, now=0, jobs=jobs, wait=claim.wait is None))
    for state in STATES:
        ids = await listed(store, state)
        found = await store.find("q", ids, bodies=True)
        seen.append([(each.id, each.attempts, each.result, each.worker) for each in found])
    history = await store.queue_stats("q", 10)
    seen.append([sum(each.completed for each in history), sum(each.waited for each in history)])
    return [*seen, (await store.inspect("q")).counts]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
async def test_both_paths_give_the_same_answers(store, store_url, prefix, seed, answered):
    async with opened(with_procedures(store_url, "off"), prefix=f"{prefix}_b") as portable:
        expected = await play(portable, seed)
    assert not +answered
    assert await play(store, seed) == expected
    assert answered["exchange"] > 30
    assert answered["add"] > 15


async def test_the_common_verbs_take_one_round_trip(store, trips):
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
    assert (await cost(store.find("q", ["1"], bodies=False, results=True, watch=True)))[1] == 1


async def test_a_job_with_a_new_key_takes_one_round_trip_and_absorbs_the_next(store, trips):
    await add(store, "first")
    trips.clear()
    keyed = job("a", key=Key("k", debounce=HOUR))
    assert (await store.add("q", [keyed, job("plain")]), len(trips)) == ([True, True], 1)
    absorbed = job("b", key=Key("k", debounce=HOUR))
    assert await store.add("q", [job("beside"), absorbed]) == [True, "a"]
    assert await listed(store, "scheduled") == ["a"]
    await store.change("q", "delete", ["a"])
    assert await store.add("q", [absorbed]) == ["a"]
    assert await listed(store) == ["first", "plain", "beside"]


@pytest.mark.stores("postgres")
async def test_an_open_transaction_neither_slows_the_inbox_nor_loses_its_own_job(
    store, admin, prefix, monkeypatch
):
    monkeypatch.setattr(floors, "SECONDS", 0)
    claimer, ids = Claimer(store), iter(range(10_000))
    await claimer.exchange()

    async def entries_read():
        await store.run(lambda db: db.fetch("SELECT pg_stat_force_next_flush()"), "read")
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
async def test_the_procedures_cost_no_more_on_a_backlog_even_with_stale_statistics(
    store, admin, prefix, answered
):
    await store.set_limits("q", "declared", Limits(group_limit=Limit(concurrency=1)))
    claimer, ids = Claimer(store), map(str, range(100_000))
    await claimer.exchange(presence=LIVE)
    await add(store, "first")
    await claimer.take()
    for table in (f"{prefix}_{name}" for name in ("jobs", "lanes", "keys", "receipts")):
        if admin.kind == "postgres":
            admin.sql(f"ALTER TABLE {table} SET (autovacuum_enabled = off); ANALYZE {table}")
        else:
            admin.sql(f"ALTER TABLE {table} STATS_AUTO_RECALC = 0")

    async def rows_read(db):
        if admin.kind == "mariadb":
            sql = "SHOW SESSION STATUS WHERE Variable_name REGEXP '^Handler_(read|icp)'"
            return sum(int(value) for _, value in await db.fetch(sql))
        await db.fetch("SELECT pg_stat_force_next_flush()")
        sql = "SELECT sum(pg_stat_get_tuples_returned(oid)) FROM pg_class WHERE relname ~ :name"
        return int((await db.fetch(sql, name=f"^{prefix}"))[0][0])

    async def one_round():
        await store.add("q", [job(next(ids), priority=2, group=group) for group in "aabc"])
        await store.add("other", [job(id := next(ids), key=Key(id))])
        await store.change("other", "delete", [id])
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
        for _ in range(3):  # these let PostgreSQL mark the index entries of dead rows
            await one_round()
        purge(admin)
        answered.clear()
        before = await store.run(rows_read, "read")
        await one_round()
        assert answered["exchange"] >= 3
        return await store.run(rows_read, "read") - before

    small = await cost(1)
    assert 0 < await cost(7) < 1.5 * small + 50


async def test_a_queue_that_keeps_needing_the_portable_verb_seldom_tries_the_procedure(
    store, monkeypatch
):
    await store.set_limits("q", "declared", Limits(limit=Limit(rate="1000/s")))
    claimer, calls, call = Claimer(store), [], ServerConnection.call
    monkeypatch.setattr(ServerConnection, "call", lambda *args: calls.append(1) or call(*args))
    for _ in range(20):
        await claimer.exchange(count=1)
    assert 0 < len(calls) <= 6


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


async def test_procedures_that_are_dropped_in_use_are_done_without_and_come_back(
    store, admin, prefix, monkeypatch, answered
):
    monkeypatch.setattr(procedure_store, "LOOK_AGAIN", 0)
    claimer = Claimer(store)
    await add(store, "a", "b")
    await claimer.exchange()
    for (name,) in admin.sql(
        f"SELECT routine_name FROM information_schema.routines WHERE routine_name LIKE '{prefix}%'"
    ):
        admin.sql(f"DROP PROCEDURE {name}")
    assert (await claimer.take(), answered["exchange"]) == (["a"], 0)
    assert (await claimer.take(), answered["exchange"]) == (["b"], 1)


async def test_the_option_takes_only_on_and_off(store_url):
    with pytest.raises(ConfigurationError, match="on or off"):
        async with opened(with_procedures(store_url, "sometimes")):
            pass


@pytest.mark.slow
async def test_postgresql_answers_only_once_the_work_has_reached_the_disk(answered):
    # The background writer would hide a missing flush, so it is made as lazy as it can be.
    lazy = {"wal_writer_delay": "10s", "default_transaction_isolation": "serializable"}
    with Postgres(**lazy) as server:
        async with opened(server.url) as store:
            claimer = Claimer(store)
            await claimer.exchange()
            await add(store, "done", "held")
            await claimer.take(2)
            await claimer.settle(["done"])
            await asyncio.to_thread(server.restart, kill=True)
            await add(store, "added")
            await asyncio.to_thread(server.restart, kill=True)
            states = [await listed(store, state) for state in ("completed", "active", "waiting")]
    assert states == [["done"], ["held"], ["added"]]
    assert answered == {"add": 2, "exchange": 2}
