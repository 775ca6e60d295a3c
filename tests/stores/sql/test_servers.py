import asyncio
import collections
import contextlib
import random

import pytest
import structlog

from asyncqueue import (
    App,
    ConfigurationError,
    JobFailed,
    PayloadTooLarge,
    StoreAccessDenied,
    StoreError,
    StoreFull,
    StoreUnavailable,
    Worker,
    current_job,
)
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Exchange, Notification
from asyncqueue.stores.sql.dialects.base import Statement
from asyncqueue.stores.sql.engines import connection, pool
from asyncqueue.stores.sql.notifications import listening
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from tests.stores.contract.driver import HOUR, Claimer, add, find, job, let_pass, listed
from tests.stores.sql.helpers import SERVERS, hearing, opened, program
from tests.support import MariaDB, PgBouncer, Port, Postgres, Proxy, eventually

pytestmark = pytest.mark.stores(*SERVERS)


@pytest.mark.slow
async def test_eight_producers_and_eight_workers_lose_and_double_nothing(store_url, prefix):
    ids = [str(number) for number in range(600)]
    created, completed = collections.Counter(), collections.Counter()

    async def produce(number):
        # The same ids in different orders: the inserts deadlock, and nobody here tries again.
        shuffle = random.Random(number).sample
        async with opened(store_url, prefix=prefix) as store:
            for start in range(0, len(ids), 150):
                batch = shuffle(ids[start : start + 150], 150)
                jobs = [job(id, meta=b"%d" % number, group=id[-1]) for id in batch]
                answers = await store.add("q", jobs)
                created.update(id for id, ours in zip(batch, answers, strict=True) if ours)

    async def work(number):
        async with opened(store_url, prefix=prefix) as store:
            claimer = Claimer(store, f"w{number}")
            while len(completed) < len(ids):
                taken = await claimer.take(7)
                locks = [(id, claimer.tokens[id]) for id in taken]
                await asyncio.gather(claimer.settle(taken), store.extend("q", locks, HOUR))
                completed.update(taken)
                await asyncio.sleep(0 if taken else 0.05)

    async with asyncio.TaskGroup() as group:
        for number in range(8):
            group.create_task(produce(number))
            group.create_task(work(number))
    assert created == completed == collections.Counter(ids)


@pytest.mark.slow
async def test_a_deadlock_is_retried_inside_the_store(store, store_url, prefix):
    await store.set_paused("a", False)
    await store.set_paused("b", False)
    tries, holding = [], set()

    async def lock(db, first, second):
        tries.append(first)
        await LockedQueue(db, first).lock()
        holding.add(first)
        await eventually(lambda: len(holding), 2)
        await LockedQueue(db, second).lock()
        return first

    both = store.run(lambda db: lock(db, "a", "b")), store.run(lambda db: lock(db, "b", "a"))
    assert await asyncio.gather(*both) == ["a", "b"]
    assert len(tries) >= 3


@pytest.mark.stores("mariadb")
async def test_a_transaction_that_was_rolled_back_unnoticed_runs_again_whole(store):
    tries = []

    async def work(db):
        tries.append(len(tries) + 1)
        insert = "INSERT INTO {stats} (queue_key, at_minute, task) VALUES (:key, :minute, '')"
        await db.execute(insert, key=tries[-1], minute=1)
        if tries == [1]:
            await db.execute("ROLLBACK")
        await db.execute(insert, key=tries[-1], minute=2)

    await store.run(work)
    rows = await store.run(lambda db: db.fetch("SELECT queue_key, at_minute FROM {stats}"))
    assert sorted(rows) == [(2, 1), (2, 2)]


@pytest.mark.stores("mariadb")
async def test_an_error_amid_several_statements_is_not_missed(store):
    for texts in (["DO 1", "DO nothing()", "DO 2"], ["SELECT 1", "DO 1", "DO nothing()"]):
        with pytest.raises(StoreError, match="nothing"):
            await store.run(lambda db, texts=texts: db.run_all([*map(Statement, texts)]))


@pytest.mark.slow
async def test_behind_pgbouncer_everything_works_by_polling(postgres_server, prefix):
    with PgBouncer(postgres_server, default_pool_size=3) as pooler:
        app = App(pooler.url, prefix=prefix)
        # Another URL, so that nothing can pass between the two inside this process.
        client = App(pooler.url.replace("127.0.0.1", "localhost"), prefix=prefix)
        started, cancelled = asyncio.Event(), asyncio.Event()

        @app.task(name="double")
        async def double(number: int) -> int:
            return 2 * number

        @app.task(name="hang")
        async def hang() -> None:
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        with structlog.testing.capture_logs() as logs:
            async with client, Worker(app, lease=600):
                jobs = [await client.enqueue("double", {"number": n}) for n in range(20)]
                assert [await each.result(30) for each in jobs] == list(range(0, 40, 2))
                hung = await client.enqueue("hang")
                await eventually(started.is_set)
                assert await hung.cancel()
                await eventually(cancelled.is_set)
                await eventually(lambda: any("PgBouncer" in line["event"] for line in logs))
        structlog.reset_defaults()
    assert [line["log_level"] for line in logs if "PgBouncer" in line["event"]] == ["warning"]


@pytest.mark.stores("postgres")
async def test_long_queue_names_that_differ_at_the_end_have_their_own_wake_ups(store):
    one, other = "é" * 254 + "1", "é" * 254 + "2"
    heard, unrelated = await hearing(store, one), await hearing(store, other)
    await add(store, "a", queue=one)
    await eventually(lambda: heard, [Notification.ADDED])
    assert unrelated == []


@pytest.mark.stores("postgres")
async def test_watchers_hear_every_id_of_a_batch_too_large_for_one_notification(store):
    ids = [f"{number}'{'😀' * 250}" for number in range(100)]
    await add(store, *ids)
    await store.find("q", ids, bodies=False, watch=True)
    changed = []
    store.listen("q", lambda signal, names: changed.extend(names or [signal]))
    await eventually(lambda: changed)
    await Claimer(store).take(100)
    await eventually(lambda: changed, [Notification.RESET, *ids])
    changed.clear()
    await store.change("q", Change("cancel", ids))
    await eventually(lambda: changed, ids)


@pytest.mark.slow
@pytest.mark.parametrize("launch", [Postgres, MariaDB])
async def test_a_server_that_crashes_under_load_loses_nothing(launch):
    with launch() as database:
        app = App(database.url, store_timeout=90)
        runs = collections.Counter()

        @app.task(name="note")
        async def note() -> None:
            runs[current_job().id] += 1

        acknowledged, done = [], asyncio.Event()

        async def produce():
            while not done.is_set():
                acknowledged.append((await note.enqueue()).id)

        async def finished():
            return (await app.queue("default").counts())["completed"]

        async with Worker(app, lease=600, log_jobs=False), asyncio.TaskGroup() as group:
            producers = [group.create_task(produce()) for _ in range(4)]
            await eventually(lambda: len(runs) > 100)
            await asyncio.to_thread(database.restart, kill=True)
            before = len(runs)
            await eventually(lambda: len(runs) > before + 100)
            done.set()
            await asyncio.wait(producers)
            await eventually(finished, len(acknowledged))
    assert runs == collections.Counter(acknowledged)


@pytest.mark.slow
async def test_a_frozen_process_loses_the_queues_lock_and_renewals_never_wait_for_it(
    store, store_url, prefix
):
    await add(store, "a", "b")
    claimer = Claimer(store)
    await claimer.take()
    with program("freeze_with_the_lock", store_url, prefix) as frozen:
        await eventually(lambda: "locked" in frozen.output)
        taking = asyncio.create_task(eventually(claimer.take, ignore=[StoreUnavailable]))
        assert await store.extend("q", [("a", claimer.tokens["a"])], HOUR) == []
        await add(store, "c")
        assert not taking.done()
        assert await taking == ["b"]


@pytest.mark.slow
async def test_a_silent_server_costs_a_bounded_time(admin, prefix, monkeypatch):
    with Proxy(admin.server) as proxy:
        async with opened(proxy.url, prefix=prefix) as store:
            await asyncio.gather(*(add(store, number) for number in range(4)))
            heard = await hearing(store)
            with monkeypatch.context() as patch:
                patch.setattr(connection, "PATIENCE", 0.3)
                patch.setattr(pool, "PATIENCE", 0.3)
                patch.setattr(listening, "PING_DEADLINE", 0.3)
                proxy.silence()
                verbs = [store.inspect("q") for _ in range(20)]
                for error in await asyncio.gather(*verbs, return_exceptions=True):
                    assert isinstance(error, StoreUnavailable)
                await eventually(lambda: Notification.RESET in heard)
            proxy.restore()
            proxy.cut()
            heard.clear()
            await eventually(lambda: Notification.RESET in heard)
            async with opened(admin.url, prefix=prefix) as other:
                await add(other, "after")
            await eventually(lambda: Notification.ADDED in heard)
            proxy.silence()
            stuck = asyncio.create_task(store.queues())
            await asyncio.sleep(0.05)
        with pytest.raises(StoreUnavailable, match="was closed"):
            await stuck


async def test_an_exchange_that_its_own_replay_has_overtaken_claims_nothing(store):
    await add(store, "a")
    await store.exchange("q", Exchange("w", 1, replay=True))
    assert (await store.exchange("q", Exchange("w", 1, count=1))).jobs == []


async def test_connections_cut_while_idle_cost_no_error(admin, prefix):
    with Proxy(admin.server) as proxy:
        async with opened(proxy.url, prefix=prefix) as store:
            await add(store, "a")
            proxy.cut()
            assert await Claimer(store).take() == ["a"]


async def test_a_claim_skips_a_row_that_someone_has_locked_and_comes_back_to_it(
    store, admin, prefix
):
    await add(store, "a", "b", "c")
    claimer = Claimer(store)
    await claimer.exchange()
    with contextlib.closing(admin.connect()) as connection:
        [(seq,)] = admin.sql(f"SELECT seq FROM {prefix}_jobs WHERE id = 'a'")
        connection.cursor().execute(f"SELECT 1 FROM {prefix}_jobs WHERE seq = {seq} FOR UPDATE")
        assert await claimer.take() == ["b"]
        claim = await claimer.exchange(count=5)
        assert [each.id for each in claim.jobs] == ["c"]
        assert (claim.more, claim.backlog, claim.wait) == (False, True, 1000)
    await eventually(claimer.take, ["a"])


async def test_an_expired_job_whose_row_is_locked_makes_nobody_spin(store, admin, prefix):
    await add(store, "a")
    claimer = Claimer(store)
    await claimer.take(lease=1)
    await let_pass(store, 1)
    with contextlib.closing(admin.connect()) as connection:
        connection.cursor().execute(f"SELECT * FROM {prefix}_jobs FOR UPDATE")
        claim = await claimer.exchange(count=1)
        assert (claim.jobs, claim.more, claim.wait) == ([], False, 1000)
    await eventually(claimer.take, ["a"])


async def test_an_absent_server_is_named_without_its_password(admin):
    with Port() as port:
        url = f"{admin.server.scheme}://me:s3cret@127.0.0.1:{port.number}/jobs"
        async with opened(url) as store:
            with pytest.raises(StoreUnavailable, match=f"cannot reach .*{port.number}") as error:
                await store.queues()
    assert "s3cret" not in str(error.value)


@pytest.mark.slow
@pytest.mark.stores("postgres", "mariadb")
async def test_a_transaction_on_a_database_of_the_same_name_elsewhere_is_refused(
    store, prefix, admin
):
    with type(admin.server)() as elsewhere, elsewhere.connect() as connection:
        async with opened(elsewhere.url, prefix=prefix) as other:
            await other.migrate()
        with pytest.raises(ConfigurationError, match="on another server"):
            (await store.prepare_sync(connection)).add("q", [job("a")])


async def test_an_unknown_database_is_a_configuration_error(admin):
    async with opened(admin.server.url_for("nowhere")) as store:
        with pytest.raises(ConfigurationError, match="nowhere"):
            await store.queues()


async def test_wrong_credentials_are_denied(admin):
    async with opened(admin.url.replace(admin.server.user + "@", "nobody:s3cret@")) as store:
        with pytest.raises(StoreAccessDenied) as error:
            await store.queues()
    assert "s3cret" not in str(error.value)


async def test_rights_on_the_rows_are_enough_once_the_schema_exists(store, admin, prefix):
    user, password = prefix, "p@ss/w:é#"
    if admin.kind == "postgres":
        account, tables = user, "ALL TABLES IN SCHEMA public"
        admin.sql(f"CREATE USER {user} PASSWORD '{password}'")
        admin.sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC")  # the default from PostgreSQL 15
    else:
        account, tables = f"{user}@localhost", "jobs.*"
        admin.sql(f"CREATE USER {account} IDENTIFIED BY '{password}'")
    grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {account}"
    admin.sql(grant)
    url = admin.url.replace(admin.server.user + "@", f"{user}:p%40ss%2Fw:%C3%A9%23@")
    async with opened(url, prefix=prefix) as limited:
        with pytest.raises(StoreAccessDenied, match="denied"):
            await add(limited, "a")
        await store.migrate()
        admin.sql(grant)
        await hearing(limited)
        await add(limited, "a")
        claimer = Claimer(limited)
        await claimer.settle(await claimer.take(), keep=0)
        assert await limited.prune("q") == 1
        assert await limited.diagnose()


async def test_a_server_that_reports_a_full_disk_refuses_the_whole_batch(store, admin, prefix):
    await add(store, "kept")
    trigger = f"CREATE TRIGGER {prefix} BEFORE INSERT ON {prefix}_jobs FOR EACH ROW"
    if admin.kind == "postgres":
        admin.sql(
            f"CREATE FUNCTION {prefix}() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN RAISE disk_full; END'"
        )
        admin.sql(f"{trigger} WHEN (NEW.id = 'b') EXECUTE FUNCTION {prefix}()")
    else:
        full = "SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1114"
        admin.sql(f"{trigger} IF NEW.id = 'b' THEN {full}; END IF")
    with pytest.raises(StoreFull):
        await add(store, "a", "b")
    assert await listed(store) == ["kept"]


@pytest.mark.slow
async def test_mysql_refuses_clearly_what_exceeds_its_packet_size():
    with MariaDB(max_allowed_packet="2M", character_set_server="latin1") as database:
        app = App(database.url)

        @app.task(name="repeat")
        async def repeat(text: str, times: int) -> str:
            return text * times

        with pytest.raises(PayloadTooLarge, match="max_allowed_packet"):
            await repeat.enqueue("x" * (3 << 20), 1)
        together = (repeat.enqueue("x" * size, 1) for size in [1, 1, 3 << 20, 1])
        answers = await asyncio.gather(*together, return_exceptions=True)
        assert [isinstance(each, Exception) for each in answers] == [False, False, True, False]
        large = ["é" * 900_000, "'" * 900_000, "x" * 1_900_000] * 2
        jobs = await app.enqueue_many(repeat.call(text, 1) for text in large)
        too_much = await repeat.enqueue("x", 3 << 20)
        async with Worker(app, log_jobs=False):
            assert [await each.result(30) for each in jobs] == large
            with pytest.raises(JobFailed, match="max_allowed_packet"):
                await too_much.result(30)


async def test_the_driver_logs_nothing_in_ordinary_work(store, caplog):
    await add(store, "a")
    await add(store, "a")
    claimer = Claimer(store)
    await claimer.settle(await claimer.take())
    assert [each.message for each in caplog.records if each.name != "asyncio"] == []


async def test_ids_compare_exactly_whatever_the_collation(store):
    ids = ["a", "A", "a ", "á", "ß", "ss", "😀", "😁"]
    assert await store.add("q", [job(id, meta=id.encode()) for id in ids]) == [True] * len(ids)
    assert [(await find(store, id)).meta.decode() for id in ids] == ids
