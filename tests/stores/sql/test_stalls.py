"""A client that freezes or falls silent, at whatever point and for good, stops nobody for long.

With the routines on PostgreSQL, it stops nobody at all: see `procedures/test_round_trips.py`.
"""

import asyncio
import contextlib
import re

import pytest

from asyncqueue import StoreUnavailable
from asyncqueue.stores.sql.dialects import postgres
from asyncqueue.stores.sql.engines import pool
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from tests.stores.contract.driver import Claimer, add
from tests.stores.sql.helpers import SERVERS, opened
from tests.support import eventually


def url_with(url, procedures):
    return f"{url.partition('?')[0]}?procedures={procedures}"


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


@pytest.mark.stores("postgres")
async def test_a_transaction_that_has_long_been_open_is_named(store, admin, monkeypatch):
    monkeypatch.setattr(postgres, "OLD_TRANSACTION", 0)
    await store.queues()
    with contextlib.closing(admin.connect()) as connection:
        connection.execute("SELECT txid_current()")
        [found] = [each for each in await store.diagnose() if each.check == "transactions"]
        assert found.level == "warning"
        assert re.search(r"process \d+ \(user postgres.* pg_terminate_backend", found.message)
