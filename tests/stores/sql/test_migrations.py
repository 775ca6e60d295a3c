"""What is particular to SQL in a migration. tests/stores/formats has what all stores share."""

import asyncio
import contextlib
import itertools
import json
import re

import pytest

from asyncqueue import ConfigurationError, IncompatibleStore, StoreError
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead
from asyncqueue.stores.contract.records import Key
from asyncqueue.stores.contract.store import FORMAT
from asyncqueue.stores.sql.dialects.base import Statement
from asyncqueue.stores.sql.schema import migrations, tables
from asyncqueue.stores.sql.schema.migrations import old_jobs
from tests.stores.contract.driver import HOUR, Claimer, add, find, job, listed
from tests.stores.sql.helpers import DATABASES, SERVERS, opened, program, succeed
from tests.support import Python, eventually, releases

pytestmark = pytest.mark.stores(*DATABASES)

PRINT_SCHEMAS = """
import json
from asyncqueue.stores import StoreOptions, load_backend

urls = {"sqlite": "sqlite:///x", "postgres": "postgresql://h/d", "mariadb": "mysql://h/d"}
options = StoreOptions(prefix="theprefix")
print(json.dumps({kind: load_backend(url, options).migration_sql() for kind, url in urls.items()}))
"""
FILL_FORMAT_2 = """
import asyncio, sys
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.journal import Append, Handover
from asyncqueue.stores.contract.records import *
from asyncqueue.stores.sql.verbs import adding

HOUR, numbers = 3_600_000, iter(range(1, 100))

def job(id, **fields):
    return NewJob(id, "t", b"{}", **fields)

async def main(store):
    async def take(queue):
        request = Exchange("old", next(numbers), count=1, lease=HOUR)
        [claimed] = (await store.exchange(queue, request)).jobs
        return claimed.id, request.token

    async def run(queue, verdict, **fields):
        outcome = Outcome(*await take(queue), verdict, **fields)
        await store.exchange(queue, Exchange("old", next(numbers), [outcome]))

    for queue, group in ("same group", "a"), ("other group", "b"):
        await store.add(queue, [job("running", key=Key("k"), group="a")])
        await run(queue, "retry", delay=HOUR, refund=True)
        await store.add(queue, [job("pending", key=Key("k"), group=group)])
    await store.add("retrying", [job("old", key=Key("k"))])
    await run("retrying", "retry", delay=HOUR)
    await store.add("throttled", [job("done", key=Key("k", throttle=HOUR), group="g")])
    await run("throttled", "complete")
    await store.add("held", [job("first", group="g"), job("second", group="g")])
    await run("held", "retry", delay=HOUR, hold="group")
    await store.add("merged", [job("pending", key=Key("k"))])
    await store.run(lambda db: adding.add_in(db, "merged", [job("alias", key=Key("k"))], None))
    await store.inspect("merged")
    await store.add("inbox", [job("new", key=Key("k"), expires_in=HOUR, follower=b'"f"')])
    await store.add("journal", [job("job")])
    await store.append("journal", [Append("job", "t", id, b"1") for id in "ab"])
    await run("journal", "suspend", suspension=Suspension({"t": 3}, None, b'"why"'))
    await store.add("moving", [job("damaged")])
    [copy] = await store.export("moving", ["damaged"])
    await store.hand_over("moving", [Handover("damaged", "waiting", 0, copy.job.enqueued_at, b"{")])
    await store.close()

asyncio.run(main(load_backend(sys.argv[1], StoreOptions(prefix=sys.argv[2])).open()))
"""


def backend(url, prefix):
    return load_backend(url, StoreOptions(prefix=prefix))


def run_script(admin, script):
    with contextlib.closing(admin.connect()) as connection:
        for statement in script.removesuffix(";\n").split(";\n\n"):
            connection.cursor().execute(statement)
        connection.commit()


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """For each format, the environment in which Python imports the release that wrote it."""
    return {
        number: releases.unpack(commit, tmp_path_factory.mktemp(commit))
        for number, commit in enumerate(releases.RELEASES, 1)
    }


@pytest.fixture(scope="session")
def old_schemas(released):
    async def printed(env):
        with Python("-c", PRINT_SCHEMAS, env=env) as process:
            await succeed([process])
            return json.loads(process.output)

    return {number: asyncio.run(printed(env)) for number, env in released.items()}


@pytest.fixture
def create_format(old_schemas, admin, prefix):
    def create(number):
        if number:
            run_script(admin, old_schemas[number][admin.kind].replace("theprefix", prefix))

    return create


def insert_job(prefix, id):
    """What a producer of an earlier format sends."""
    return (
        f"INSERT INTO {prefix}_jobs (queue_key, queue, state, attempts, enqueued_at, ready_at, id, "
        f"task, tier, grp) VALUES ({tables.key_of('q')}, 'q', 'new', 0, 1, 1, '{id}', 't', 0, '')"
    )


def described(admin, prefix):
    """Every column, index and trigger, as the database itself reports them."""
    queries = {
        "sqlite": [
            'SELECT t.name, c.name, c.type, c."notnull", c.dflt_value, c.pk '
            "FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.name {}",
            "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND tbl_name {}",
        ],
        "postgres": [
            "SELECT table_name, column_name, data_type, is_nullable, column_default, "
            "collation_name FROM information_schema.columns WHERE table_name {}",
            "SELECT indexdef FROM pg_indexes WHERE tablename {}",
            "SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid::regclass::text {}",
        ],
        "mariadb": [
            "SELECT table_name, column_name, column_type, is_nullable, column_default, "
            "collation_name FROM information_schema.columns WHERE table_name {}",
            "SELECT table_name, index_name, non_unique, seq_in_index, column_name "
            "FROM information_schema.statistics WHERE table_name {}",
        ],
    }
    own = f"LIKE '{prefix}!_%' ESCAPE '!'"
    rows = [row for sql in queries[admin.kind] for row in admin.sql(sql.format(own))]
    # A primary key keeps its name when its table is renamed, and SQLite quotes what it renames.
    return sorted(re.sub(rf'\w+_pkey|"|{prefix}', "", str(row)) for row in rows)


async def assert_like_a_fresh_schema(admin, prefix):
    run_script(admin, backend(admin.url, f"{prefix}f").migration_sql())
    migrated = described(admin, prefix)
    assert len(migrated) > 150
    assert migrated == described(admin, f"{prefix}f")


@pytest.mark.slow
async def test_ten_processes_start_on_an_empty_database(store, admin, prefix):
    with program("start_together", admin.url, prefix, 10) as parent:
        await succeed([parent])
    assert sorted(await listed(store)) == list("0123456789")


@pytest.mark.slow
@pytest.mark.parametrize("number", range(FORMAT))
async def test_a_migration_that_is_cut_short_anywhere_ends_with_a_fresh_schema(
    store, admin, prefix, create_format, monkeypatch, number
):
    create_format(number)
    if number:
        admin.sql(insert_job(prefix, "old"))
    sent, turns = set(), itertools.count()

    async def fail_after_new_statements(db, texts):
        for text in texts:
            await db.run(Statement(text))
            # MySQL has committed the statement by now, and the others roll it back.
            if text not in sent and next(turns) % 4 == 0:
                sent.add(text)
                raise StoreError("cut short")
            sent.add(text)

    monkeypatch.setattr(migrations, "_run", fail_after_new_statements)
    for _ in range(200):
        with contextlib.suppress(StoreError):
            await store.migrate()
            break
    assert len(sent) > 15
    await add(store, "new")
    assert await Claimer(store).take(2) == ["old", "new"][not number :]
    await assert_like_a_fresh_schema(admin, prefix)


@pytest.mark.parametrize("since", range(FORMAT))
async def test_the_printed_sql_serves_an_app_that_may_not_migrate(
    admin, prefix, create_format, since
):
    create_format(since)
    async with opened(admin.url, prefix=prefix, migrate=False) as store:
        problem = f"has format {since}" if since else "is missing"
        with pytest.raises(IncompatibleStore, match=rf"{problem}.*asyncqueue migrate"):
            await add(store, "a")
        run_script(admin, backend(admin.url, prefix).migration_sql(since))
        before = described(admin, prefix)
        await add(store, "a")
        assert await Claimer(store).take() == ["a"]
    assert described(admin, prefix) == before
    run_script(admin, backend(admin.url, prefix).migration_sql(FORMAT))
    await assert_like_a_fresh_schema(admin, prefix)


@pytest.mark.slow
async def test_what_format_2_kept_beside_its_jobs_carries_on(
    store, admin, prefix, released, monkeypatch
):
    url = admin.url + ("" if admin.kind == "sqlite" else "?procedures=off")
    with Python("-c", FILL_FORMAT_2, url, prefix, env=released[2]) as process:
        await succeed([process])
    minute = "[7,1,2,3,4000]"
    key = tables.key_of("held")
    admin.sql(f"INSERT INTO {prefix}_history VALUES ({key}, 7, '{minute}')")
    monkeypatch.setattr(old_jobs, "BATCH", 1)

    async def send(queue, key=Key("k"), **fields):
        return (await store.add(queue, [job("later", key=key, **fields)]))[0]

    assert await Claimer(store, queue="other group").take(5) == ["pending"]
    assert (await store.inspect("other group")).behind_key == 0
    assert await send("same group", group="a") == "pending"
    assert await Claimer(store, queue="same group").take(5) == []
    await store.change("same group", Change("cancel", ["running"]))
    assert await listed(store, queue="same group") == ["pending"]

    assert await send("retrying") is True
    assert (await find(store, "old", queue="retrying")).superseded_by == "later"
    await send("throttled", Key("k", throttle=HOUR), group="g")
    done, later = await store.find("throttled", ["done", "later"], bodies=False)
    assert later.ready_at == done.started_at + HOUR
    assert await Claimer(store, queue="held").take(5) == []
    assert (await store.queue_stats("held", 10**9))[0].retried == 3
    assert admin.sql(f"SELECT kind FROM {prefix}_receipts WHERE id = 'alias'") == [("alias",)]
    assert (await find(store, "alias", queue="merged")).id == "pending"

    assert await send("inbox", expires_in=1) == "new"
    [copy] = await store.export("inbox", ["new"])
    assert (copy.callbacks, copy.job.expires_at - copy.job.enqueued_at) == ((b'"f"',), HOUR)

    suspended = await find(store, "job", queue="journal")
    assert (suspended.waiting_for, suspended.topics) == (b'"why"', {"t": 2})
    appends = [Append("job", "t", id, b"1") for id in "bc"]
    assert await store.append("journal", appends) == ["repeated", "added"]
    _, [page] = await store.read_journal("journal", [JournalRead("job", "t")])
    assert (page.state, [each.order for each in page.entries]) == ("waiting", [0, 0, 1])

    letter = await find(store, *await listed(store, "failed", queue="moving"), queue="moving")
    assert (letter.payload, await store.endings("moving")) == (b"{", [])
    assert re.search("'damaged' was being moved.*is damaged", letter.errors[0].message)


@pytest.mark.stores(*SERVERS)
async def test_a_migration_that_waits_for_an_open_transaction_lets_others_by(
    store, admin, prefix, create_format
):
    create_format(1)
    with contextlib.closing(admin.connect()) as caller:
        caller.cursor().execute(insert_job(prefix, "uncommitted"))
        migrating = asyncio.create_task(store.migrate())
        column = f"table_name = '{prefix}_queuestate' AND column_name = 'blocked_sequences'"
        await eventually(
            lambda: admin.sql(f"SELECT 1 FROM information_schema.columns WHERE {column}")
        )
        await asyncio.wait([migrating], timeout=0.2)
        await asyncio.wait_for(asyncio.to_thread(admin.sql, insert_job(prefix, "passing")), 4)
        assert not migrating.done()
        caller.commit()
    assert await migrating == FORMAT
    assert sorted(await listed(store)) == ["passing", "uncommitted"]


async def test_a_later_format_is_refused(store, admin, prefix):
    await add(store, "a")
    claimer = Claimer(store)
    await claimer.take()
    admin.sql(f"INSERT INTO {prefix}_format (version) VALUES ({FORMAT + 1})")
    entry = Append("a", "t", "1", b"1", claimer.tokens["a"])
    async with opened(admin.url, prefix=prefix) as fresh:
        for verb in (
            *(add(store, "x"), claimer.take(), store.append("q", [entry])),
            *(fresh.queues(), fresh.migrate()),
        ):
            with pytest.raises(
                IncompatibleStore, match=rf"format {FORMAT + 1}.*upgrade asyncqueue"
            ):
                await verb


def test_there_is_no_sql_for_an_unknown_format():
    with pytest.raises(ConfigurationError, match=f"no format 7; give one from 0 to {FORMAT}"):
        backend("sqlite:///jobs.db", "asyncqueue").migration_sql(7)


async def test_migrating_by_hand_overrides_the_option(store_url, prefix):
    async with opened(store_url, prefix=prefix, migrate=False) as store:
        assert await store.migrate() == FORMAT
        assert await store.queues() == []


async def test_prefixes_that_look_alike_stay_apart(store_url, prefix):
    longest = prefix.ljust(39, "x")
    prefixes = [f"{longest}{end}" for end in "aA-._"] + [f"1{prefix}", f"sqlite_{prefix}"]
    for each in prefixes:
        async with opened(store_url, prefix=each) as store:
            await add(store, each)
            assert await listed(store) == [each]


async def test_tables_that_were_dropped_come_back(app, admin, prefix):
    await app.enqueue("t")
    for table in tables.TABLES:
        admin.sql(f"DROP TABLE {prefix}_{table.name}")
    await app.enqueue("t")
    assert (await app.queue("default").counts())["waiting"] == 1
