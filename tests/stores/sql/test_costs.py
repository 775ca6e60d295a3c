"""The work that verbs do, as the database itself counts it, must not grow with the backlog."""

import itertools
import re
import uuid

import pytest

from asyncqueue import Limit
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead
from asyncqueue.stores.contract.records import Amendment, Fill, Key, Suspension
from asyncqueue.stores.contract.registers import RegisterWrite
from asyncqueue.stores.sql.dialects.sqlite import SqliteConnection
from asyncqueue.stores.sql.schema import tables
from asyncqueue.stores.sql.store import SqlStore
from asyncqueue.values.limits import Limits
from tests.stores.contract.driver import HOUR, LIVE, Claimer, add, job, listed
from tests.stores.sql.helpers import DATABASES, opened
from tests.stores.sql.scenario import use_every_verb
from tests.support import Postgres

pytestmark = pytest.mark.stores(*DATABASES)


@pytest.fixture
async def store(admin, prefix):
    """The portable verbs alone, without the servers' stored procedures."""
    option = "" if admin.kind == "sqlite" else f"{'&' if '?' in admin.url else '?'}procedures=off"
    async with opened(admin.url + option, prefix=prefix) as store:
        yield store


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

            # PostgreSQL's counters hold for one transaction.
            return run(store, counting, "write" if mode in ("read", "autocommit") else mode)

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
        await fill_features(store, ids)


async def fill_features(store, ids):
    """Keys, sequences, merged jobs, journals, suspended jobs, holds, endings and registers."""
    claimer = Claimer(store, "".join(filter(str.isalnum, ids[0])), queue="f")
    for copy in "ab":
        await store.add("f", [job(f"{copy} {id}", key=Key(id), group=id, priority=1) for id in ids])
    taken = await claimer.take(200)
    await store.append("f", [Append(id, "t", "e", b"1") for id in taken])
    await claimer.settle(taken[:100], "suspend", suspension=Suspension({"t": 2}, None, b"1"))
    await claimer.settle(taken[100:], "retry", delay=HOUR, hold="group")
    await store.add("f", [job(id, expires_in=HOUR, callback=b"1", group="long") for id in ids])
    await store.add("f", [job(f"in line {id}", sequence="long", delay=HOUR) for id in ids])
    await store.add("f", [job(f"alone {id}", sequence=id, delay=HOUR) for id in ids])
    await store.add("f", [job("long history", delay=HOUR)])
    await store.append("f", [Append("long history", "t", id, b"1") for id in ids])
    await store.add_callbacks("f", [(f"nobody {id}", b"1") for id in ids])
    for id in ids[:10]:
        await store.swap("r", id, RegisterWrite("", "a", b"1", HOUR))


def feature_verbs(store, name):
    claimer, numbers, ids = Claimer(store, name, queue="f"), itertools.count(), []

    async def keyed():
        ids[:] = [f"{name} {next(numbers)}"]
        for copy in ("", "again"):
            key = Key(ids[0], debounce=0)
            await add(
                store, ids[0] + copy, queue="f", key=key, priority=2, group="g", callback=b"1"
            )

    async def suspend():
        assert await claimer.take(0, wanted=ids) == ids
        await store.amend("f", [Amendment(ids[0], claimer.tokens[ids[0]], "note", 1)])
        await store.progress("f", ids[0], claimer.tokens[ids[0]], b"1")
        await claimer.settle(ids, "suspend", suspension=Suspension({"t": 1}, None, b"1"))

    async def journal():
        await store.append("f", [Append(id, "t", ids[0], b"1") for id in (*ids, "long history")])
        await store.read_journal(
            "f", [JournalRead(*ids, "t"), JournalRead("long history", "t", 9**9)]
        )

    async def fill_and_end():
        assert await claimer.take(0, fills=[Fill("t", 2, "g", 1, 5)]) == ids
        await claimer.settle(ids)
        await store.acknowledge("f", ["0"])

    async def move():
        [copy] = await store.export("f", ids)
        await store.change("f", Change("delete", ids))
        assert await store.restore("f", [copy]) == [True]
        await add(store, f"{ids[0]} moves", queue="f", delay=HOUR)
        assert await store.move("f", "q", [f"{ids[0]} moves"], only="scheduled") == ["moved"]

    async def sequence():
        first, second = pair = [f"{ids[0]} {turn}" for turn in "12"]
        await add(store, *pair, queue="f", sequence=ids[0], priority=3)
        await add(store, f"{ids[0]} last", queue="f", sequence="long")
        await claimer.settle(await claimer.take(), "fail")
        assert (
            len(await store.sequences("f")) == await store.change("f", Change("skip", [first])) == 1
        )
        assert await claimer.take() == [second]
        await store.change("f", Change("cancel", [second, f"{ids[0]} last"]))
        await claimer.exchange(claimer.outcome(second))
        await store.scan("f", "scheduled", sequence="long", limit=5)

    return {
        "add with a key": keyed,
        "watch": lambda: store.find("f", [f"{ids[0]}again"], bodies=False, watch=True),
        "scan a group": lambda: store.scan("f", "waiting", group="g"),
        "suspend": suspend,
        "journal": journal,
        "fill and end": fill_and_end,
        "move": move,
        "sequence": sequence,
        "delete once": lambda: store.change(
            "f", Change("delete", ids, request=f"r{name}{next(numbers)}")
        ),
        "swap": lambda: store.swap("r", ids[0], RegisterWrite("", "a", b"1", HOUR)),
        "prune features": lambda: store.prune("f"),
        "remove": lambda: store.remove("f"),
    }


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
        "cancel": lambda: store.change("q", Change("cancel", [held.pop()])),
        "find": lambda: store.find("q", held, bodies=True),
        "inspect": lambda: store.inspect("q"),
        "scan": scan,
        "prune": lambda: store.prune("q"),
        "queues": store.queues,
        **feature_verbs(store, name),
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
    await fill(store, "many", 1000)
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
        if int(server.sql("SHOW server_version_num")[0][0]) < 130_000:
            pytest.skip("equal keys share an index entry only from PostgreSQL 13")
        async with opened(server.url) as store:
            await add(store, *range(10_000))
        [(pages,)] = server.sql("SELECT pg_relation_size('asyncqueue_inbox') / 8192")
    assert pages <= 5


async def test_no_plan_on_sqlite_depends_on_statistics(monkeypatch):
    backend = load_backend("memory://", StoreOptions())
    store, sent = backend.open(), {}
    await store.migrate()

    def recording(send):
        def record(db, statement):
            sent[statement.text] = statement.args[0] if statement.many else statement.args
            return send(db, statement)

        return record

    with monkeypatch.context() as patch:
        for name in ("query", "run"):
            patch.setattr(SqliteConnection, name, recording(getattr(SqliteConnection, name)))
        await use_every_verb(store, backend.advance)

    async def searches(db):
        """How each statement reads our tables, apart from the single row of the format."""
        # The comment keeps a plan from being cached.
        explain = f"EXPLAIN QUERY PLAN /* {uuid.uuid4()} */ "
        return {
            text: sorted(
                step
                for *_, step in db.raw.execute(explain + text, args)
                if re.match(r"(SCAN|SEARCH) (TABLE )?asyncqueue_(?!format)", step)
            )
            for text, args in sent.items()
        }

    async def mislead(db, rows):
        db.raw.execute("ANALYZE")
        db.raw.execute("DELETE FROM sqlite_stat1")
        for table in tables.TABLES:
            name = db.dialect.name(table.name)
            indexes = db.raw.execute("SELECT name, origin FROM pragma_index_list(?)", [name])
            for index, origin in indexes.fetchall():
                figures = [name, name if origin == "pk" else index, rows]
                db.raw.execute("INSERT INTO sqlite_stat1 VALUES (?, ?, ?)", figures)
        db.raw.execute("ANALYZE sqlite_master")

    plans = await store.run(searches)
    scanning = [text for text, steps in plans.items() if any("SCAN" in step for step in steps)]
    assert all(re.match("SELECT (DISTINCT queue|name) FROM", text) for text in scanning), scanning
    for rows in ("1 1 1 1 1", "3 3 3 3 3", "40 40 40 1 1"):
        await store.run(lambda db, rows=rows: mislead(db, rows))
        misled = await store.run(searches)
        # A task's history may be read with or without skipping, but only ever from one queue's day.
        changed = {text for text, steps in misled.items() if steps != plans[text]}
        assert {text: misled[text] for text in changed if "_stats" not in text} == {}
