"""A client that freezes or falls silent, at whatever point and for good, stops nobody for long."""

import asyncio
import contextlib
import re
import sys

import pytest
from psycopg.errors import LockNotAvailable

from asyncqueue import StoreUnavailable
from asyncqueue.stores.sql.dialects import postgres
from asyncqueue.stores.sql.engines import pool, postgres_connection
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from tests.stores.contract.driver import HOUR, Claimer, add
from tests.stores.sql.helpers import SERVERS, opened
from tests.support import Process, Proxy, eventually
from tests.support.programs import ROOT

# It stops itself as soon as the server begins to answer with the jobs.
FREEZE_AMID_THE_REPLY = """
import asyncio, os, signal, sys
from asyncqueue.stores.sql.engines.connection import ServerConnection
from tests.stores.contract.driver import Claimer
from tests.stores.sql.helpers import opened

async def main(url, prefix):
    async with opened(url, prefix=prefix) as store:
        claimer = Claimer(store, "frozen")
        await claimer.take(1)
        await claimer.take(1)
        armed.append(True)
        await claimer.take(20)

def freezing(send):
    async def sending(db, statement):
        if armed and (statement.text.startswith("CALL") or "seq, payload" in statement.text):
            print("freezing", flush=True)
            asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGSTOP)
        return await send(db, statement)
    return sending

armed = []
import asyncqueue.stores.sql.engines.mysql, asyncqueue.stores.sql.engines.postgres
for kind in ServerConnection.__subclasses__():
    kind.query = freezing(kind.query)
asyncio.run(main(*sys.argv[1:]))
"""


def url_with(url, procedures):
    return f"{url.partition('?')[0]}?procedures={procedures}"


@pytest.mark.slow
@pytest.mark.stores(*SERVERS)
@pytest.mark.parametrize("procedures", ["on", "off"])
async def test_a_worker_that_freezes_while_it_receives_jobs(store, admin, prefix, procedures):
    for number in range(22):
        await add(store, number, payload=b"x" * 700_000)
    await add(store, "small")
    command = [sys.executable, "-c", FREEZE_AMID_THE_REPLY, url_with(admin.url, procedures), prefix]
    with Process(command, cwd=ROOT) as frozen:
        await eventually(lambda: "freezing" in frozen.output)
        if procedures == "on":
            # The claim is committed, and so the queue is free, though the jobs never arrive.
            await eventually(lambda: count_active(store), 22)
            assert await Claimer(store).take() == ["small"]
        else:
            # One try: it would fail if the wait for the queue's lock timed out.
            assert await Claimer(store).take() == ["2"]


@pytest.mark.slow
@pytest.mark.stores(*SERVERS)
@pytest.mark.parametrize("waits", ["short", "long"])
async def test_the_pauses_of_workers_that_freeze_while_they_wait_do_not_add_up(
    store, admin, prefix, monkeypatch, waits
):
    await add(store, "a")
    await Claimer(store).exchange()
    if waits == "long":
        monkeypatch.setattr(pool, "ABANDONED", -1)
    lock, asked = LockedQueue.lock_existing, []

    async def lock_and_freeze(locked):
        asked.append(locked)
        try:
            await lock(locked)
        finally:
            await asyncio.Event().wait()

    async with opened(url_with(admin.url, "off"), prefix=prefix) as frozen:
        with monkeypatch.context() as patch:
            patch.setattr(LockedQueue, "lock_existing", lock_and_freeze)
            stuck = asyncio.gather(
                *(Claimer(frozen, name).take() for name in "xyz"), return_exceptions=True
            )
            await eventually(lambda: len(asked), 3)
        async with opened(url_with(admin.url, "off"), prefix=prefix) as healthy:
            assert await Claimer(healthy, "healthy").take() == ["a"]
    assert {type(error) for error in await stuck} == {StoreUnavailable}


@pytest.mark.slow
@pytest.mark.stores(*SERVERS)
async def test_a_lock_that_is_only_busy_is_waited_for_in_one_go(store, admin, prefix, monkeypatch):
    monkeypatch.setattr(pool, "ABANDONED", 0.5)
    await add(store, "a")
    await Claimer(store).exchange()
    lock, tries = LockedQueue.lock_existing, []
    async with opened(url_with(admin.url, "off"), prefix=prefix) as portable:
        monkeypatch.setattr(LockedQueue, "lock_existing", lambda q: tries.append(q) or lock(q))
        with contextlib.closing(admin.connect()) as other:
            other.cursor().execute(f"SELECT 1 FROM {prefix}_queuestate FOR UPDATE")
            taking = asyncio.create_task(Claimer(portable, "waiter").take())
            await eventually(lambda: len(tries), 2)
            await asyncio.sleep(1.2)  # longer than a short wait
        assert (await taking, len(tries)) == (["a"], 2)


async def count_active(store):
    return (await store.inspect("q")).counts["active"]


@pytest.mark.slow
@pytest.mark.stores("postgres")
async def test_a_link_that_falls_silent_in_the_middle_of_a_statement(store, admin, prefix):
    await add(store, "a")
    with Proxy(admin.server) as proxy:
        async with opened(url_with(proxy.url, "off"), prefix=prefix) as silent:
            await silent.queues()
            # The statement is prepared under the queue's lock, and never run.
            rule = proxy.drop_reply(b"last_exchange", cut=False)
            stuck = asyncio.create_task(Claimer(silent, "silent").take())
            await eventually(lambda: rule.hits)
            assert await Claimer(store).take() == ["a"]
        with pytest.raises(StoreUnavailable):
            await stuck


@pytest.fixture
def stalls_end_sooner(monkeypatch):
    monkeypatch.setattr(pool, "IDLE_TIME", 0.5)
    sooner = re.sub(r"'\d seconds'", "'0.5 seconds'", postgres_connection._END_STALLED)
    monkeypatch.setattr(postgres_connection, "_END_STALLED", sooner)


@pytest.mark.slow
@pytest.mark.stores("postgres")
@pytest.mark.usefixtures("stalls_end_sooner")
async def test_a_renewal_that_stalls_is_ended_though_nobody_waits_for_it(admin, prefix):
    with Proxy(admin.server) as proxy:
        async with opened(admin.url, prefix=prefix) as store:
            claimer = Claimer(store)
            await add(store, "a")
            await claimer.take(lease=1)
            async with opened(proxy.url, prefix=prefix) as silent:
                rule = proxy.drop_reply(b"SET locked_until", cut=False)
                stuck = asyncio.create_task(silent.extend("q", [*claimer.tokens.items()], HOUR))
                await eventually(lambda: rule.hits)
                await eventually(claimer.take, ["a"])
            with pytest.raises(StoreUnavailable):
                await stuck


@pytest.mark.slow
@pytest.mark.stores("postgres")
@pytest.mark.usefixtures("stalls_end_sooner")
async def test_a_read_that_stalls_does_not_keep_the_tables_from_a_migration(admin, prefix):
    def lock_as_a_migration_does():
        with contextlib.closing(admin.connect()) as other:
            return other.execute(f"LOCK {prefix}_jobs NOWAIT")

    with Proxy(admin.server) as proxy:
        async with (
            opened(admin.url, prefix=prefix) as store,
            opened(proxy.url, prefix=prefix) as silent,
        ):
            await add(store, "a")
            await silent.queues()
            rule = proxy.drop_reply(f"{prefix}_jobs".encode(), cut=False)
            stuck = asyncio.create_task(silent.find("q", ["a"], bodies=True))
            await eventually(lambda: rule.hits)
            await Claimer(store).take()
            await eventually(lock_as_a_migration_does, ignore=[LockNotAvailable], timeout=6)
        with pytest.raises(StoreUnavailable):
            await stuck


@pytest.mark.stores("postgres")
async def test_a_transaction_that_has_long_been_open_is_named(store, admin, monkeypatch):
    monkeypatch.setattr(postgres, "OLD_TRANSACTION", 0)
    await store.queues()
    with contextlib.closing(admin.connect()) as connection:
        connection.execute("SELECT txid_current()")
        [found] = [each for each in await store.diagnose() if each.check == "transactions"]
        assert found.level == "warning"
        assert re.search(r"process \d+ \(user postgres.* pg_terminate_backend", found.message)
