"""A client that freezes or falls silent, at whatever point and for good, stops nobody for long.

With the routines on PostgreSQL, it stops nobody at all: see `procedures/test_round_trips.py`.
"""

import asyncio
import contextlib
import re
import sys

import pytest

from asyncqueue import StoreUnavailable
from asyncqueue.stores.sql.dialects import postgres
from asyncqueue.stores.sql.engines import pool
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from tests.stores.contract.driver import Claimer, add
from tests.stores.sql.helpers import SERVERS, opened, with_procedures
from tests.support import Process, eventually
from tests.support.programs import ROOT

# It stops itself as soon as the server begins to answer with the jobs.
FREEZE_AMID_THE_REPLY = """
import asyncio, os, signal, sys
from asyncqueue.stores.sql.engines.mysql import MySqlConnection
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
MySqlConnection.query = freezing(MySqlConnection.query)
asyncio.run(main(*sys.argv[1:]))
"""


async def count_active(store):
    return (await store.inspect("q")).counts["active"]


@pytest.mark.slow
@pytest.mark.stores("mariadb")
@pytest.mark.parametrize("procedures", ["on", "off"])
async def test_a_worker_that_freezes_while_it_receives_jobs(store, admin, prefix, procedures):
    for number in range(22):
        await add(store, number, payload=b"x" * 700_000)
    await add(store, "small")
    command = [
        sys.executable,
        "-c",
        FREEZE_AMID_THE_REPLY,
        with_procedures(admin.url, procedures),
        prefix,
    ]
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

    async with opened(with_procedures(admin.url, "off"), prefix=prefix) as frozen:
        with monkeypatch.context() as patch:
            patch.setattr(LockedQueue, "lock_existing", lock_and_freeze)
            stuck = asyncio.gather(
                *(Claimer(frozen, name).take() for name in "xyz"), return_exceptions=True
            )
            await eventually(lambda: len(asked), 3)
        async with opened(with_procedures(admin.url, "off"), prefix=prefix) as healthy:
            assert await Claimer(healthy, "healthy").take() == ["a"]
    assert {type(error) for error in await stuck} == {StoreUnavailable}


@pytest.mark.slow
@pytest.mark.stores(*SERVERS)
async def test_a_lock_that_is_only_busy_is_waited_for_in_one_go(store, admin, prefix, monkeypatch):
    monkeypatch.setattr(pool, "ABANDONED", 0.5)
    await add(store, "a")
    await Claimer(store).exchange()
    lock, tries = LockedQueue.lock_existing, []
    async with opened(with_procedures(admin.url, "off"), prefix=prefix) as portable:
        monkeypatch.setattr(LockedQueue, "lock_existing", lambda q: tries.append(q) or lock(q))
        with contextlib.closing(admin.connect()) as other:
            other.cursor().execute(f"SELECT 1 FROM {prefix}_queuestate FOR UPDATE")
            taking = asyncio.create_task(Claimer(portable, "waiter").take())
            await eventually(lambda: len(tries), 2)
            await asyncio.sleep(1.2)  # longer than a short wait
        assert (await taking, len(tries)) == (["a"], 2)


@pytest.mark.stores("postgres")
async def test_a_transaction_that_has_long_been_open_is_named(store, admin, monkeypatch):
    monkeypatch.setattr(postgres, "OLD_TRANSACTION", 0)
    await store.queues()
    with contextlib.closing(admin.connect()) as connection:
        connection.execute("SELECT txid_current()")
        [found] = [each for each in await store.diagnose() if each.check == "transactions"]
        assert found.level == "warning"
        assert re.search(r"process \d+ \(user postgres.* pg_terminate_backend", found.message)
