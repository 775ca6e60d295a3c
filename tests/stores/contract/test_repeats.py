"""Changes that are sent again, and registers."""

import asyncio

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.contract.registers import RegisterWrite, register_topic
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, add, find, let_pass
from tests.stores.contract.test_signals import Ear


@pytest.mark.parametrize("action", ["cancel", "delete"])
async def test_a_repeated_change_gives_the_same_count_and_spares_newer_jobs(store, action):
    await add(store, "a")
    assert await store.change(QUEUE, Change(action, ["a", "b"], request="one")) == 1
    await add(store, "b")

    assert await store.change(QUEUE, Change(action, ["a", "b"], request="one")) == 1

    assert (await find(store, "b")).state == "waiting"
    assert await store.change(QUEUE, Change(action, ["b"], request="two")) == 1


async def test_a_repeated_retry_does_not_run_a_job_twice(store):
    worker = Claimer(store)
    await add(store, "job")
    for _ in range(2):
        await worker.settle(await worker.take(), "fail")
        assert await store.change(QUEUE, Change("retry", ["job"], request="one")) == 1
    assert (await find(store, "job")).state == "failed"


async def test_a_register_changes_only_from_the_revision_expected(store):
    async def swap(expect, revision, group=""):
        write = RegisterWrite(expect, revision, b'"%s"' % revision.encode(), HOUR)
        register = await store.swap("é limiter", group, write)
        return register.revision, register.data

    assert (await store.swap("é limiter", "", None)).revision == ""
    assert await swap("stale", "a") == ("", b"")
    assert await swap("", "a") == await swap("", "a") == await swap("", "b") == ("a", b'"a"')
    assert await swap("a", "c") == ("c", b'"c"')
    assert await swap("", "d", "tenant") == ("d", b'"d"')

    listed = sorted((each.name, each.group, each.revision) for each in await store.registers())
    assert listed == [("é limiter", "", "c"), ("é limiter", "tenant", "d")]
    assert await store.queues() == []


async def test_one_of_many_racing_writes_wins(store):
    writes = [RegisterWrite("", f"r{number}", b"{}", HOUR) for number in range(8)]
    answers = await asyncio.gather(*(store.swap("name", "", write) for write in writes))
    assert len({answer.revision for answer in answers}) == 1
    assert answers[0].revision in {write.revision for write in writes}


async def test_a_register_lapses(store):
    written = await store.swap("name", "", RegisterWrite("", "a", b"{}", 1))
    assert written.written_at == written.now
    await let_pass(store, 1)
    assert await store.registers() == []
    assert (await store.swap("name", "", RegisterWrite("a", "b", b"{}", HOUR))).revision == ""
    assert (await store.swap("name", "", RegisterWrite("", "c", b"{}", HOUR))).revision == "c"


async def test_a_write_to_a_register_can_signal_its_watchers(store):
    ear = Ear(store, register_topic("name"))
    await ear.hears(Notification.RESET)
    await store.swap("name", "tenant", RegisterWrite("", "a", b"{}", HOUR, signal=True))
    await ear.hears(Notification.CHANGED, job="tenant")
