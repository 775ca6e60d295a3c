"""A schedule's cursor moves atomically with the jobs of its tick."""

import asyncio

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import ScheduleWrite, StoredSchedule
from asyncqueue.stores.contract.store import BATCH
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, job, listed


def write(id, expect, revision, due_at=0, jobs=()):
    schedule = revision and StoredSchedule(id, revision, due_at, '{"é":1}'.encode())
    return ScheduleWrite(id, expect, schedule, jobs)


async def apply(store, *writes):
    return await store.write_schedules(QUEUE, writes)


async def test_a_write_applies_only_to_the_revision_it_expects(store):
    first = write("s", None, "r1")
    assert await apply(store, first) == [True]
    assert await apply(store, write("s", None, "r2", jobs=[job("a")])) == [False]
    assert await apply(store, write("s", "r0", "r2", jobs=[job("b")])) == [False]
    assert await apply(store, write("s", "r0", None)) == [False]
    assert (await store.schedules(QUEUE, ids=["s", "absent"]))[1] == [first.schedule]
    assert await listed(store) == []

    assert await apply(store, write("s", "r1", None)) == [True]
    assert await apply(store, write("s", "r1", "r2")) == [False]
    assert (await store.schedules(QUEUE))[1] == []


async def test_one_of_many_racing_writers_fires_the_tick(store):
    await apply(store, write("s", None, "r"))
    racers = [write("s", "r", f"r{n}", jobs=[job(str(n))]) for n in range(10)]

    answers = await asyncio.gather(*(apply(store, racer) for racer in racers))

    assert answers.count([True]) == 1
    assert await listed(store) == [str(answers.index([True]))]


async def test_a_replayed_tick_adds_nothing_even_if_its_job_is_gone(store):
    tick = write("s", None, "r1", jobs=[job("tick")])
    await apply(store, tick)
    await store.change(QUEUE, Change("delete", ["tick"]))
    assert await apply(store, tick) == [True]
    assert await listed(store) == []


async def test_due_schedules_come_earliest_first_and_a_claim_reports_them(store):
    now, _ = await store.schedules(QUEUE)
    worker = Claimer(store)
    await apply(store, write("later", None, "r", now + HOUR))
    claim = await worker.exchange(count=1)
    assert (claim.schedules_due, claim.now + claim.wait) == (False, now + HOUR)

    await apply(store, write("a", None, "r", now - 1), write("b", None, "r", now - 2))

    assert (await worker.exchange()).schedules_due
    assert [schedule.id for schedule in (await store.schedules(QUEUE, due=True))[1]] == ["b", "a"]
    assert await store.queues() == [QUEUE]


async def test_schedules_are_listed_a_batch_at_a_time(store):
    ids = [f"{stem}{n}" for stem in ["a", "A", "é"] for n in range(BATCH // 2)]
    for chunk in (ids[:BATCH], ids[BATCH:]):
        await apply(store, *(write(id, None, "r") for id in chunk))

    _, first = await store.schedules(QUEUE)
    _, second = await store.schedules(QUEUE, after=first[-1].id)

    assert len(first) == BATCH
    assert sorted(schedule.id for schedule in first + second) == sorted(ids)
