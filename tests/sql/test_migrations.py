import pytest

from asyncqueue import IncompatibleStore, StoreError
from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.sql.schema import migrations
from tests.conformance.contract.driver import Claimer, add, listed
from tests.sql.helpers import DATABASES, opened, program, succeed

pytestmark = pytest.mark.stores(*DATABASES)


def add_a_column(dialect):
    jobs = dialect.name("jobs")
    return [f"ALTER TABLE {jobs} ADD COLUMN weight BIGINT", f"UPDATE {jobs} SET weight = 7"]


def next_release(patch, migration=add_a_column):
    patch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, migration])


@pytest.mark.slow
async def test_ten_processes_start_on_an_empty_database(store, admin, prefix):
    with program("start_together", admin.url, prefix, 10) as parent:
        await succeed([parent])
    assert admin.sql(f"SELECT version FROM {prefix}_format") == [(1,)]
    assert sorted(await listed(store)) == list("0123456789")


async def test_a_second_migration_keeps_every_job(store, admin, prefix, monkeypatch):
    await add(store, "done", "running", "waiting")
    await add(store, "later", delay=3_600_000)
    claimer = Claimer(store)
    await claimer.settle((await claimer.take(2))[:1])
    counts = (await store.inspect("q")).counts

    with monkeypatch.context() as patch:
        next_release(patch)
        async with opened(admin.url, prefix=prefix, migrate=False) as cautious:
            with pytest.raises(IncompatibleStore, match=r"has format 1.*needs format 2"):
                await cautious.queues()
        async with opened(admin.url, prefix=prefix) as newer:
            assert (await newer.inspect("q")).counts == counts
            assert await newer.migrate() == 2
            claimer.store = newer
            await claimer.settle(["running"])
            assert await claimer.take(5) == ["waiting"]
    assert admin.sql(f"SELECT weight FROM {prefix}_jobs") == [(7,)] * 4
    assert admin.sql(f"SELECT version FROM {prefix}_format ORDER BY version") == [(1,), (2,)]

    # The older release refuses it, whether it was already running or starts now.
    async with opened(admin.url, prefix=prefix) as fresh:
        for verb in (add(store, "x"), Claimer(store).take(), fresh.queues(), fresh.migrate()):
            with pytest.raises(IncompatibleStore, match=r"format 2.*upgrade asyncqueue"):
                await verb


async def test_a_failed_migration_leaves_the_format_and_frees_the_lock(
    store, store_url, prefix, monkeypatch
):
    await add(store, "a")
    with monkeypatch.context() as patch:
        next_release(patch, lambda dialect: ["this is not SQL"])
        with pytest.raises(StoreError):
            await store.migrate()
    async with opened(store_url, prefix=prefix) as other:
        assert await other.migrate() == 1
        assert await listed(other) == ["a"]


async def test_the_printed_sql_serves_an_app_that_may_not_migrate(admin, prefix):
    async with opened(admin.url, prefix=prefix, migrate=False) as store:
        with pytest.raises(IncompatibleStore, match=r"is missing.*asyncqueue migrate"):
            await add(store, "a")
        script = load_backend(admin.url, StoreOptions(prefix=prefix)).migration_sql()
        for statement in script.split(";")[:-1]:
            admin.sql(statement)
        await add(store, "a")
        assert await Claimer(store).take() == ["a"]


async def test_migrating_by_hand_overrides_the_option(store_url, prefix):
    async with opened(store_url, prefix=prefix, migrate=False) as store:
        assert await store.migrate() == 1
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
    for table in ("format", *(table.name for table in migrations.TABLES)):
        admin.sql(f"DROP TABLE {prefix}_{table}")
    await app.enqueue("t")
    assert (await app.queue("default").counts())["waiting"] == 1
