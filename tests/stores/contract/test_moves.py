"""A job is in exactly one queue before, during and after a move."""

import asyncio
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead, Trim
from asyncqueue.stores.contract.records import Failure, Key, Notification, Suspension
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, add, find, job, let_pass, listed
from tests.stores.contract.test_signals import LOOK, idle
from tests.stores.contract.test_watch import watching

TO = "target"


async def test_a_job_arrives_whole_in_any_state_but_active(store):
    worker, ids = Claimer(store), ["completed", "failed", "cancelled", "scheduled", "waiting"]
    await add(store, *ids, group="g", priority=2, meta=b"1", payload=b"7" * 5000, expires_in=HOUR)
    await worker.take(4)
    await store.progress(QUEUE, "failed", worker.tokens["failed"], b"0.5")
    await worker.settle(["completed"], result=b"42", keep=HOUR)
    await worker.settle(["failed"], "fail", error=Failure("E", "é", "a\nb"))
    await worker.settle(["cancelled"], "cancel")
    await worker.settle(["scheduled"], "retry", delay=HOUR, note="a note")
    copies = await store.export(QUEUE, ids)
    before = (await store.inspect(QUEUE)).now
    await let_pass(store, 1)

    for id in ids:
        assert await store.move(QUEUE, TO, [id], only=id) == ["moved"]

    for old, new in zip(copies, await store.export(TO, ids), strict=True):
        assert new.job.since > before
        assert replace(new, job=replace(new.job, since=old.job.since)) == old
    assert not any((await store.inspect(QUEUE)).counts.values())
    assert list((await store.inspect(TO)).counts.values()) == [1, 1, 0, 1, 1, 1]
    assert TO in await store.queues()


async def test_waiting_jobs_join_the_back_in_order_and_everyone_is_told(store):
    await add(store, *"abc")
    worker, watcher = await idle(store, TO), await watching(store, "a", results=True)
    assert await store.move(QUEUE, TO, ["c", "a"], only="waiting") == ["moved"] * 2
    await worker.hears(*LOOK)
    await watcher.hears(Notification.CHANGED, job="a")
    await store.move(QUEUE, TO, ["b"], only="waiting")
    assert await Claimer(store, queue=TO).take(5) == ["c", "a", "b"]


async def test_a_journal_moves_with_its_job(store):
    await add(store, "job")
    await store.append(QUEUE, [Append("job", "t", str(n), b"%d" % n) for n in range(400)])
    await store.append(QUEUE, [Append("job", "t", str(n), b"%d" % n) for n in range(400, 700)])
    await store.append(QUEUE, [Append("job", "u", "a", b"1"), Trim("job", "t", 3)])
    reads = [JournalRead("job", "t"), JournalRead("job", "t", 600), JournalRead("job", "u")]
    _, pages = await store.read_journal(QUEUE, reads)

    assert await store.move(QUEUE, TO, ["job"], only="waiting") == ["moved"]

    assert (await store.read_journal(TO, reads))[1] == pages
    again = [Append("job", "u", id, b"1") for id in "ab"]
    assert await store.append(TO, again) == ["repeated", "added"]
    first, second = (await store.read_journal(TO, reads[2:]))[1][0].entries
    assert first.order < second.order
    await add(store, "job")
    assert [page.total for page in (await store.read_journal(QUEUE, reads))[1]] == [0, 0, 0]


async def test_a_job_that_cannot_move_stays_as_it_is(store):
    worker = Claimer(store)
    await add(store, "suspended", "active", "taken")
    await worker.take(2)
    await worker.settle(["suspended"], "suspend", suspension=Suspension({"t": 1}, None, b"1"))
    await add(store, "taken", queue=TO, meta=b"2")
    await add(store, "keyed", key=Key("k"))
    await add(store, "sequenced", sequence="s")
    await add(store, "awaited", callback=b"1")
    before = (await store.inspect(QUEUE)).now
    await let_pass(store, 1)
    await add(store, "late")
    ids = ["taken", "keyed", "sequenced", "awaited", "late", "active", "suspended", "nobody"]
    found = await store.find(QUEUE, ids, bodies=True)

    answers = await store.move(QUEUE, TO, ids, only="waiting", before=before)

    assert answers == ["taken", *["tied"] * 3, *["changed"] * 4]
    assert await store.move(QUEUE, TO, ["active"], only="active") == ["changed"]
    assert await store.move(QUEUE, TO, ["suspended"], only="scheduled") == ["tied"]
    assert await store.find(QUEUE, ids, bodies=True) == found
    assert (await listed(store, queue=TO), (await find(store, "taken", queue=TO)).meta) == (
        ["taken"],
        b"2",
    )
    await store.change(QUEUE, Change("cancel", ["active"]))
    assert await store.move(QUEUE, TO, ["active"], only="cancelled") == ["tied"]


async def test_a_repeated_move_gives_the_same_answer_and_moves_nothing(store):
    await add(store, "a")
    answers = await store.move(QUEUE, TO, ["a", "b"], only="waiting", request="one")
    there = Claimer(store, queue=TO)
    await there.settle(await there.take(), keep=0)
    await let_pass(store, 1)
    await store.prune(TO)
    await add(store, "a", "b")

    assert await store.move(QUEUE, TO, ["a", "b"], only="waiting", request="one") == answers

    assert (await listed(store), await listed(store, queue=TO)) == (["a", "b"], [])


@pytest.mark.slow
async def test_racing_moves_producers_and_workers_lose_and_double_nothing(store):
    queues, ids = [QUEUE, TO, "third"], [str(n) for n in range(12)]
    added, ran = set(), Counter()

    async def produce(random):
        for number in range(40):
            mark = b"%d" % random.getrandbits(60)
            new = job(ids[number % len(ids)], meta=mark, payload=mark)
            if await store.add(random.choice(queues), [new]) == [True]:
                added.add(mark)

    async def move(random):
        for _ in range(30):
            await store.move(*random.sample(queues, 2), random.sample(ids, 6), only="waiting")

    async def run_some(worker, count):
        jobs = (await worker.exchange(count=count)).jobs
        ran.update(each.payload for each in jobs)
        await worker.settle([each.id for each in jobs], keep=0)

    async def work(worker):
        for _ in range(12):
            await run_some(worker, 1)

    workers = [Claimer(store, queue=queue) for queue in queues]
    await asyncio.gather(
        *(role(Random(seed)) for seed, role in enumerate([produce, produce, move, move, move])),
        *map(work, workers),
    )
    for worker in workers:
        await run_some(worker, 100)
    assert ran == Counter(added)
