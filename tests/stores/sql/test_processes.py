import asyncio
import threading

import pytest

from asyncqueue.stores.contract.records import Notification
from tests.stores.contract.driver import LIVE, Claimer, add, listed
from tests.stores.sql.helpers import DATABASES, hearing, opened, program, succeed
from tests.support import eventually


@pytest.mark.slow
@pytest.mark.stores(*DATABASES)
async def test_parent_and_child_of_a_fork_both_keep_their_jobs(store, store_url, prefix):
    with program("fork", store_url, prefix) as process:
        await succeed([process])
    assert await listed(store) == ["parent", "child before", "parent again", "child after"]


@pytest.mark.slow
async def test_a_forked_child_gets_a_copy_of_a_memory_store():
    with program("fork", "memory://", "p") as process:
        await succeed([process])
        assert "child sees 3" in process.output


@pytest.mark.slow
@pytest.mark.stores(*DATABASES)
async def test_signals_cross_processes(store, store_url, prefix):
    worker, watcher = await hearing(store, worker="w1"), await hearing(store, worker="")
    with program("enqueue", store_url, prefix, "a") as process:
        await succeed([process])
    await eventually(lambda: Notification.ADDED in worker)
    await store.find("q", ["a"], bodies=False, watch=True)
    assert await Claimer(store, "w1").take() == ["a"]
    await eventually(lambda: Notification.CHANGED in watcher)
    await asyncio.sleep(0.3)
    watcher.clear()
    with program("cancel", store_url, prefix, "a") as process:
        await succeed([process])
    await eventually(lambda: Notification.REVOKED in worker and Notification.CHANGED in watcher)


@pytest.mark.stores(*DATABASES)
async def test_heartbeats_wake_nobody(store, store_url, prefix):
    queues = [f"q{n}" for n in range(20)]
    heard = await asyncio.gather(*(hearing(store, queue) for queue in queues))
    last = await hearing(store, "last")
    async with opened(store_url, prefix=prefix) as other:
        for claimer in [Claimer(other, "idle", queue) for queue in queues] * 2:
            await claimer.exchange(count=1, presence=LIVE)
        await add(other, "a", queue="last")
    await eventually(lambda: last)
    await asyncio.sleep(0.3)
    assert not any(heard)


@pytest.mark.stores("memory", *DATABASES)
async def test_no_thread_outlives_a_store(store_url, prefix):
    before = set(threading.enumerate())
    async with opened(store_url, prefix=prefix) as store:
        await hearing(store)
        await add(store, "a")
    assert [t for t in set(threading.enumerate()) - before if "asyncqueue" in t.name] == []
