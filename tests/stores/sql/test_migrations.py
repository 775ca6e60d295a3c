import asyncio
import contextlib
import hashlib
import re

import pytest

from asyncqueue import ConfigurationError, IncompatibleStore, StoreError
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.records import StoreFormat
from asyncqueue.stores.sql.dialects.base import Statement
from asyncqueue.stores.sql.schema import migrations, tables
from tests.stores.contract.driver import HOUR, Claimer, add, find, listed
from tests.stores.sql.helpers import DATABASES, SERVERS, opened, program, succeed

pytestmark = pytest.mark.stores(*DATABASES)


def backend(url, prefix):
    return load_backend(url, StoreOptions(prefix=prefix))


def run_script(admin, script):
    for statement in script.removesuffix(";\n").split(";\n\n"):
        admin.sql(statement)


def create_format_1(admin, prefix):
    for statement in migrations._format_1(backend(admin.url, prefix).dialect):
        admin.sql(statement)
    admin.sql(f"INSERT INTO {prefix}_format (version) VALUES (1)")


def insert_job(prefix, id):
    """What a producer of format 1 sends."""
    return (
        f"INSERT INTO {prefix}_jobs (queue_key, queue, state, attempts, enqueued_at, ready_at, id, "
        f"task, tier, grp) VALUES ({tables.key_of('q')}, 'q', 'new', 0, 1, 1, '{id}', 't', 0, '')"
    )


def described(admin, prefix):
    """Every column and index, as the database itself reports them."""
    queries = {
        "sqlite": [
            "SELECT t.name, c.* FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.name {}",
            "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND tbl_name {}",
        ],
        "postgres": [
            "SELECT table_name, column_name, data_type, is_nullable, column_default, "
            "collation_name FROM information_schema.columns WHERE table_name {}",
            "SELECT indexdef FROM pg_indexes WHERE tablename {}",
        ],
        "mariadb": [
            "SELECT table_name, column_name, column_type, is_nullable, column_default, "
            "collation_name FROM information_schema.columns WHERE table_name {}",
            "SELECT table_name, index_name, non_unique, seq_in_index, column_name "
            "FROM information_schema.statistics WHERE table_name {}",
        ],
    }
    names = ", ".join(f"'{prefix}_{table.name}'" for table in tables.TABLES)
    rows = [row for sql in queries[admin.kind] for row in admin.sql(sql.format(f"IN ({names})"))]
    return sorted(str(row).replace(prefix, "") for row in rows)


@pytest.mark.parametrize(
    ("url", "digest"),
    [
        ("sqlite:///jobs.db", "109e43ba4c7bb68e"),
        ("postgresql://host/db", "34b4b53e60f09fb5"),
        ("mysql://host/db", "375dd5e9eeb29c73"),
        ("mssql://host/db", "9aa044fde8b8339b"),
    ],
)
def test_the_first_migration_is_still_the_text_that_was_released(url, digest):
    text = ";".join(migrations._format_1(backend(url, "asyncqueue").dialect))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == digest


@pytest.mark.slow
async def test_ten_processes_start_on_an_empty_database(store, admin, prefix):
    with program("start_together", admin.url, prefix, 10) as parent:
        await succeed([parent])
    assert await store.format() == StoreFormat(2, 2)
    assert sorted(await listed(store)) == list("0123456789")


async def test_a_migrated_schema_equals_a_fresh_one_and_the_definitions(store, admin, prefix):
    create_format_1(admin, prefix)
    await store.migrate()
    async with opened(admin.url, prefix=f"{prefix}f") as fresh:
        await fresh.migrate()
    dialect = backend(admin.url, f"{prefix}d").dialect
    for table in tables.TABLES:
        for statement in dialect.create(table):
            admin.sql(statement)
    migrated = described(admin, prefix)
    assert len(migrated) > 130
    assert migrated == described(admin, f"{prefix}f") == described(admin, f"{prefix}d")


async def test_an_existing_store_admits_older_code_until_it_is_finished(store, admin, prefix):
    create_format_1(admin, prefix)
    admin.sql(insert_job(prefix, "before"))
    assert await store.format() == StoreFormat(1, 1)
    async with opened(admin.url, prefix=prefix, migrate=False) as cautious:
        with pytest.raises(IncompatibleStore, match=r"has format 1.*needs format 2"):
            await cautious.queues()

    await add(store, "ours")
    assert await store.format() == StoreFormat(2, 1)
    assert admin.sql(f"SELECT version FROM {prefix}_format") == [(1,)]
    admin.sql(insert_job(prefix, "after"))
    assert await Claimer(store).take(3) == ["before", "ours", "after"]

    for _ in range(2):
        assert await store.migrate(finish=True) == 2
        assert await store.format() == StoreFormat(2, 2)
    assert admin.sql(f"SELECT MAX(version) FROM {prefix}_format") == [(2,)]


@pytest.mark.parametrize("in_use", [False, True])
async def test_a_migration_that_is_cut_short_anywhere_can_be_run_again(
    store, admin, prefix, monkeypatch, in_use
):
    if in_use:
        create_format_1(admin, prefix)
        admin.sql(insert_job(prefix, "old"))
    sent = set()

    async def fail_after_each_new_statement(db, texts):
        for text in texts:
            await db.run(Statement(text))
            # MySQL has committed the statement by now, and the others roll it back.
            if text not in sent and not text.startswith("CREATE INDEX"):
                sent.add(text)
                raise StoreError("cut short")

    monkeypatch.setattr(migrations, "_run", fail_after_each_new_statement)
    for _ in range(100):
        with contextlib.suppress(StoreError):
            await store.migrate()
            break
    assert len(sent) > 10
    assert await store.format() == StoreFormat(2, 1 if in_use else 2)
    await add(store, "new")
    assert await Claimer(store).take(2) == ["old", "new"][not in_use :]


@pytest.mark.stores(*SERVERS)
async def test_a_migration_that_waits_for_an_open_transaction_lets_others_by(store, admin, prefix):
    create_format_1(admin, prefix)
    with contextlib.closing(admin.connect()) as caller:
        caller.cursor().execute(insert_job(prefix, "uncommitted"))
        migrating = asyncio.create_task(store.migrate())
        column = f"table_name = '{prefix}_queues' AND column_name = 'riders'"
        while not admin.sql(f"SELECT 1 FROM information_schema.columns WHERE {column}"):
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.2)
        await asyncio.wait_for(asyncio.to_thread(admin.sql, insert_job(prefix, "passing")), 4)
        assert not migrating.done()
        caller.commit()
    assert await migrating == 2
    assert sorted(await listed(store)) == ["passing", "uncommitted"]


async def test_a_later_format_is_refused_only_once_it_is_finished(store, admin, prefix):
    await add(store, "a", delay=HOUR)
    admin.sql(f"INSERT INTO {prefix}_layout (version) VALUES (3)")
    async with opened(admin.url, prefix=prefix) as fresh:
        assert (await find(fresh, "a")).state == "scheduled"
        assert await fresh.migrate(finish=True) == 3
        assert await fresh.format() == StoreFormat(3, 2)

    admin.sql(f"INSERT INTO {prefix}_format (version) VALUES (3)")
    async with opened(admin.url, prefix=prefix) as fresh:
        for verb in (add(store, "x"), Claimer(store).take(), fresh.queues(), fresh.migrate()):
            with pytest.raises(IncompatibleStore, match=r"format 3.*upgrade asyncqueue"):
                await verb


async def test_asking_an_empty_database_for_its_format_creates_nothing(store, admin, prefix):
    assert await store.format() == StoreFormat(2, 2)
    assert described(admin, prefix) == []


@pytest.mark.parametrize("since", [0, 1])
async def test_the_printed_sql_serves_an_app_that_may_not_migrate(admin, prefix, since):
    if since:
        create_format_1(admin, prefix)
    async with opened(admin.url, prefix=prefix, migrate=False) as store:
        problem = "has format 1" if since else "is missing"
        with pytest.raises(IncompatibleStore, match=rf"{problem}.*asyncqueue migrate"):
            await add(store, "a")
        run_script(admin, backend(admin.url, prefix).migration_sql(since))
        await add(store, "a")
        assert await Claimer(store).take() == ["a"]
        if since:
            assert await store.format() == StoreFormat(2, 1)
            run_script(admin, backend(admin.url, prefix).migration_sql(2))
        assert await store.format() == StoreFormat(2, 2)


def test_there_is_no_sql_for_an_unknown_format():
    with pytest.raises(ConfigurationError, match=re.escape("no format 7; give one from 0 to 2")):
        backend("sqlite:///jobs.db", "asyncqueue").migration_sql(7)


async def test_migrating_by_hand_overrides_the_option(store_url, prefix):
    async with opened(store_url, prefix=prefix, migrate=False) as store:
        assert await store.migrate() == 2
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
