"""The work that verbs do, as the database itself counts it, must not grow with the backlog."""

import pytest

from asyncqueue import Limit
from asyncqueue.stores.sql.schema import tables
from asyncqueue.stores.sql.store import SqlStore
from asyncqueue.values.limits import Limits
from tests.conformance.contract.driver import HOUR, LIVE, Claimer, add, job, listed
from tests.sql.helpers import DATABASES, opened
from tests.support import Postgres

pytestmark = pytest.mark.stores(*DATABASES)


class Meter:
    """Counts SQLite's instructions, or the rows that a server reads, in every transaction."""

    def __init__(self, kind, monkeypatch):
        self.total = 0
        read, run = getattr(self, kind), SqlStore.run

        def metered(store, work, mode="write"):
            async def counting(db):
                before = await read(db)
                result = await work(db)
                self.total += await read(db) - before
                return result

            return run(store, counting, mode)

        self._steps = 0
        monkeypatch.setattr(SqlStore, "run", metered)

    def _step(self):
        self._steps += 1

    async def sqlite(self, db):
        db.raw.set_progress_handler(self._step, 10)
        return self._steps

    async def postgres(self, db):
        [(rows,)] = await db.fetch(
            "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname ~ :name",
            name=f"^{db.dialect.prefix}",
        )
        return int(rows)

    async def mariadb(self, db):
        rows = await db.fetch(
            "SHOW SESSION STATUS WHERE Variable_name REGEXP '^Handler_(read|icp)'"
        )
        return sum(int(value) for _, value in rows)


async def fill(store, name, size):
    """Finished, active, scheduled and waiting jobs, and lanes that are blocked."""
    claimer = Claimer(store, name)
    for start in range(0, size, 200):
        ids = [f"{name}-{number}" for number in range(start, start + 200)]
        await store.add("q", [job(f"done {id}", priority=2) for id in ids])
        await claimer.settle(await claimer.take(200), keep=HOUR)
        await store.add("q", [job(f"{n} {id}", priority=1, group=id) for id in ids for n in "ab"])
        await claimer.take(200)
        await add(store, *(f"later {id}" for id in ids), delay=HOUR)
        await add(store, *ids)


def purge(admin):
    """MariaDB counts the index entries of dead rows, so wait until it has removed them."""
    if admin.kind == "mariadb":
        admin.sql("/*M! SET GLOBAL innodb_max_purge_lag_wait = 0 */")


async def costs(store, meter, name):
    claimer = Claimer(store, name)
    cursors = {}
    for state in ("waiting", "completed"):
        for reverse in (False, True):
            # A cursor near the far end, read from the other direction.
            _, cursors[state, reverse] = await store.scan("q", state, limit=20, reverse=not reverse)
    held = []

    async def claim():
        outcomes = [claimer.outcome(id, keep=0) for id in held]
        claim = await claimer.exchange(*outcomes, count=5, presence=LIVE)
        held[:] = [each.id for each in claim.jobs]
        assert len(held) == 5

    async def in_a_group():
        id = f"{name} {meter.total}"
        await add(store, id, priority=3, group="g")
        await claimer.settle(await claimer.take())

    async def scan():
        for (state, reverse), cursor in cursors.items():
            await store.scan("q", state, cursor=cursor, limit=5, reverse=reverse)
            await store.scan("q", state, limit=5, reverse=reverse)

    verbs = {
        "claim": claim,
        "in a group": in_a_group,
        "extend": lambda: store.extend("q", [(id, claimer.tokens[id]) for id in held], HOUR),
        "requeue": lambda: claimer.settle([held.pop()], "requeue", offset=42),
        "cancel": lambda: store.change("q", "cancel", [held.pop()]),
        "find": lambda: store.find("q", held, bodies=True),
        "inspect": lambda: store.inspect("q"),
        "scan": scan,
        "prune": lambda: store.prune("q"),
        "queues": store.queues,
    }
    # The first rounds let PostgreSQL mark the index entries of dead rows.
    for _ in range(3):
        found = {}
        for verb, call in verbs.items():
            before = meter.total
            await call()
            found[verb] = meter.total - before
    return found


@pytest.mark.slow
async def test_no_verb_costs_more_on_a_backlog_even_with_stale_statistics(
    store, admin, prefix, monkeypatch
):
    await store.set_limits("q", "declared", Limits(group_limit=Limit(concurrency=1)))
    await add(store, "first")
    await Claimer(store, "first").take()
    for table in tables.TABLES:
        name = f"{prefix}_{table.name}"
        if admin.kind == "postgres":
            admin.sql(f"ALTER TABLE {name} SET (autovacuum_enabled = off)")
        elif admin.kind == "mariadb":
            admin.sql(f"ALTER TABLE {name} STATS_AUTO_RECALC = 0")
        admin.sql(f"ANALYZE {'TABLE' if admin.kind == 'mariadb' else ''} {name}")
    meter = Meter(admin.kind, monkeypatch)

    await fill(store, "few", 200)
    purge(admin)
    small = await costs(store, meter, "small")
    await fill(store, "many", 2000)
    purge(admin)
    large = await costs(store, meter, "large")
    assert small["claim"] > 0
    assert {verb: (small[verb], n) for verb, n in large.items() if n > 1.5 * small[verb] + 20} == {}


async def test_an_exchange_is_a_handful_of_round_trips_whatever_its_size(store, admin, monkeypatch):
    await store.add("q", [job(str(number), group=str(number % 50)) for number in range(500)])
    claimer = Claimer(store)
    taken = await claimer.take(200)
    trips = []

    async def spy(db):
        # SQLite has no round trips; there, each call is a statement or an executemany.
        name = "run" if admin.kind == "sqlite" else "in_time"
        method = getattr(type(db), name)
        monkeypatch.setattr(type(db), name, lambda *args: trips.append(1) or method(*args))

    await store.run(spy)
    trips.clear()
    outcomes = [claimer.outcome(id, result=id.encode()) for id in taken]
    assert len((await claimer.exchange(*outcomes, count=200)).jobs) == 200
    assert 0 < len(trips) <= 12


async def test_rows_deleted_behind_the_stores_back_hold_up_nothing(store, admin, prefix):
    await store.set_limits("q", "declared", Limits(limit=Limit(concurrency=1)))
    await add(store, "running", "a", "gone", "b")
    await add(store, "alone", priority=-1)
    claimer = Claimer(store)
    assert await claimer.take() == ["running"]
    admin.sql(f"DELETE FROM {prefix}_jobs WHERE id IN ('running', 'gone', 'alone')")
    while taken := await claimer.take():
        await claimer.settle(taken)
    assert await listed(store, "completed") == ["a", "b"]
    counts = (await store.inspect("q")).counts
    assert (counts["waiting"], counts["active"]) == (0, 0)


async def test_large_payloads_are_claimed_a_few_at_a_time(store):
    payloads = {str(digit): b"%d" % digit * (6 << 20) for digit in range(1, 5)}
    for id, payload in payloads.items():
        await add(store, id, payload=payload)
    claimer = Claimer(store)
    first, second = await claimer.exchange(count=10), await claimer.exchange(count=10)
    assert (len(first.jobs), first.more) == (3, True)
    assert {each.id: each.payload for each in (*first.jobs, *second.jobs)} == payloads


@pytest.mark.slow
async def test_admitted_jobs_leave_no_trail_in_postgresqls_inbox():
    # A server of its own: another test's open transaction would keep the dead entries.
    with Postgres(autovacuum="off") as server:
        async with opened(server.url) as store:
            await add(store, *range(10_000))
        [(pages,)] = server.sql("SELECT pg_relation_size('asyncqueue_inbox') / 8192")
    assert pages <= 5
