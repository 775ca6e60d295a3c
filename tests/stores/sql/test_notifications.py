"""Who is woken, and what a poll tells."""

import asyncio
import contextlib

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.contract.registers import RegisterWrite, register_topic
from asyncqueue.stores.sql.notifications import polling, subscribers
from asyncqueue.stores.sql.schema.tables import key_of
from tests.stores.contract.driver import HOUR, LIVE, Claimer, add, job
from tests.stores.sql.helpers import DATABASES, SERVERS, hearing, opened
from tests.support import eventually

on_postgres = pytest.mark.stores("postgres")
on_both_paths = pytest.mark.parametrize("procedures", ["on", "off"])


@pytest.fixture(autouse=True)
def as_if_in_other_processes(monkeypatch):
    monkeypatch.setattr(subscribers, "publish", lambda *_: None)


@pytest.fixture
async def open_store(store_url, prefix):
    async with contextlib.AsyncExitStack() as stack:

        def open_store(procedures="on"):
            url = f"{store_url.partition('?')[0]}?procedures={procedures}"
            return stack.enter_async_context(opened(url, prefix=prefix))

        yield open_store


async def idle_workers(store, names):
    """What each hears from now on. They went idle in this order."""
    heard, claimers = {}, {name: Claimer(store, name) for name in names}
    for name, claimer in claimers.items():
        await claimer.exchange(count=1, presence=LIVE)
        heard[name] = await hearing(store, worker=name)
        await asyncio.sleep(0.002)  # so that the store's clock tells them apart
    for signals in heard.values():
        signals.clear()
    return heard, claimers


def told(heard):
    return {name: signals for name, signals in heard.items() if signals}


@on_postgres
@on_both_paths
async def test_a_job_wakes_one_idle_worker_and_a_second_stands_by(open_store, procedures):
    store = await open_store(procedures)
    heard, _ = await idle_workers(store, "abcd")
    await add(store, "job")
    await eventually(lambda: told(heard), {"d": [Notification.ADDED], "c": [Notification.STANDBY]})


@on_postgres
@on_both_paths
async def test_a_worker_that_leaves_work_behind_wakes_the_next_and_the_last_wakes_nobody(
    open_store, procedures
):
    store = await open_store(procedures)
    heard, claimers = await idle_workers(store, "abc")
    await add(store, *range(9))
    for name in "cba":
        await eventually(lambda name=name: Notification.ADDED in heard[name])
        heard[name].clear()
        assert (await claimers[name].exchange(count=name == "b")).more
    # Notifications keep their order, so whatever came before this one has been heard.
    await store.change("q", Change("cancel", list(claimers["b"].tokens)))
    await eventually(lambda: told(heard), {"b": [Notification.REVOKED]})


@on_postgres
async def test_a_job_from_a_callers_transaction_wakes_one_worker(store, admin):
    heard, _ = await idle_workers(store, "abcd")
    with contextlib.closing(admin.connect()) as connection:
        (await store.prepare_sync(connection)).add("q", [job("job")])
        connection.commit()
    await eventually(lambda: told(heard), {"d": [Notification.ADDED], "c": [Notification.STANDBY]})


@on_postgres
async def test_a_worker_that_has_died_is_passed_over(open_store, admin):
    store, dying = await open_store(), await open_store()
    heard, _ = await idle_workers(store, "a")
    await idle_workers(dying, "bc")
    held = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock'"
    [(before,)] = admin.sql(held)
    await dying.close()
    await eventually(lambda: admin.sql(held)[0][0] <= before - 2)
    await add(store, "job")
    await eventually(lambda: heard["a"], [Notification.ADDED])


async def watching(store, topic="q"):
    heard = []
    store.listen(topic, lambda signal, names: heard.append((signal, *names)))
    await eventually(lambda: heard, [(Notification.RESET,)])
    heard.clear()
    return heard


@pytest.mark.stores(*DATABASES)
async def test_a_watcher_is_told_of_the_awaited_job_by_name_and_of_no_other(open_store):
    watcher, claimer = await open_store(), Claimer(await open_store())
    await add(watcher, "other", "awaited", "third")
    heard = await watching(watcher)
    await watcher.find("q", ["awaited"], bodies=False, results=True, watch=True)
    for _ in range(3):
        await claimer.settle(await claimer.take())
    await eventually(lambda: heard, [(Notification.CHANGED, "awaited")])


@pytest.mark.stores(*DATABASES)
async def test_a_register_has_watchers_too(open_store):
    heard = await watching(await open_store(), register_topic("quota"))
    write = RegisterWrite("", "r1", b"{}", HOUR, signal=True)
    await (await open_store()).swap("quota", "tenant", write)
    await eventually(lambda: heard, [(Notification.CHANGED, "tenant")])


@pytest.mark.stores("mariadb")
async def test_a_poll_finds_a_change_that_commits_after_a_later_one(store, admin, prefix):
    heard = await watching(store)
    insert = f"INSERT INTO {prefix}_changes (queue_key, names) VALUES ({key_of('q')}, '%s')"
    with contextlib.closing(admin.connect()) as slow:
        slow.cursor().execute(insert % "early")
        admin.sql(insert % "late")
        await eventually(lambda: heard, [(Notification.CHANGED, "late")])
        slow.commit()
    await eventually(
        lambda: heard, [(Notification.CHANGED, "late"), (Notification.CHANGED, "early")]
    )


@pytest.mark.stores("sqlite", *SERVERS)
async def test_a_worker_on_many_queues_hears_of_the_one_that_has_a_job(open_store):
    store, heard = await open_store(), []
    queues = [f"q{number}" for number in range(2 * polling.MANY_QUEUES)]
    for queue in queues:
        store.listen(queue, lambda signal, _, q=queue: heard.append((q, signal)), worker="w")
    await eventually(lambda: len(heard), len(queues))
    heard.clear()
    await add(await open_store(), "job", queue="q7")
    await eventually(lambda: heard, [("q7", Notification.ADDED)])
