"""Requeue by offset, and passing over one's own job, against a plain list."""

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Presence
from asyncqueue.stores.contract.store import PASS_OVER_COUNT, PASS_OVER_TIME
from tests.stores.contract.driver import LIVE, QUEUE, Claimer, add, find, let_pass, listed
from tests.stores.contract.model import requeued
from tests.support import eventually

OFFSETS = range(-1, 46)
BOUNDARIES = [
    *((length, [offset]) for length in range(5) for offset in [-1, 0, 1, 2]),
    *((length, [42]) for length in [*range(39, 46), 100]),
]
"""Each case is the length of a lane, and the offsets of jobs that go into it one after another."""


def every_case(in_a_row=1):
    """Cases in which every offset, `in_a_row` times over, meets a lane of each length up to 60,
    and two long ones. A lane grows with each job that goes in, so one case checks many pairs."""
    left = {length: list(OFFSETS) for length in [*range(61), 100, 1000]}
    for length in left:
        while left[length]:
            offsets = []
            while len(offsets) + in_a_row < PASS_OVER_COUNT:
                choices = left.get(length if length > 60 else length + len(offsets), [])
                # Requeued into an empty lane, these jobs stay behind those chosen before them.
                fits = [o for o in choices if not offsets or o <= 0 or o >= len(offsets) + in_a_row]
                if not fits:
                    break
                choices.remove(fits[0])
                offsets += [fits[0]] * in_a_row
            yield length, offsets


async def take_own(store, worker, offsets):
    """Have the worker hold a new job for each offset, and return the outcomes that requeue them."""
    own = {f"own{number}": offset for number, offset in enumerate(offsets)}
    await add(store, *own, queue=worker.queue)
    assert await worker.take(len(own)) == list(own)
    return own, [worker.outcome(id, "requeue", offset=offset) for id, offset in own.items()]


async def check_requeue(store, cases):
    for number, (length, offsets) in enumerate(cases):
        worker, lane = Claimer(store, queue=f"q{number}"), list(map(str, range(length)))
        own, outcomes = await take_own(store, worker, offsets)
        await add(store, *lane, queue=worker.queue)

        await worker.exchange(*outcomes)

        for id, offset in own.items():
            lane = requeued(lane, id, offset)
        assert await listed(store, queue=worker.queue) == lane, f"{offsets}, {length} waiting"


async def check_pass_over(store, cases):
    for number, (length, offsets) in enumerate(cases):
        worker, _ = await two_live_workers(store, f"q{number}")
        own, outcomes = await take_own(store, worker, offsets)
        await worker.exchange(*outcomes)
        first, *lane = map(str, range(length + 1))
        await add(store, first, *lane, queue=worker.queue)

        assert await worker.take() == [first]

        met = []
        for id, offset in own.items():
            met = requeued(met, id, offset)
        for id in met:
            lane = requeued(lane, id, own[id])
        assert await listed(store, queue=worker.queue) == lane, f"{offsets}, {length} waiting"


async def two_live_workers(store, queue=QUEUE):
    workers = Claimer(store, "me", queue), Claimer(store, "peer", queue)
    for worker in workers:
        await worker.exchange(presence=LIVE)
    return workers


async def requeue_own(store, worker, *ids, offset=42):
    await add(store, *ids)
    await worker.settle(await worker.take(len(ids)), "requeue", offset=offset)


async def test_a_requeued_job_lands_behind_the_next_offset_plus_one(store):
    await check_requeue(store, BOUNDARIES)


@pytest.mark.parametrize("own_count", [1, 2, 4])
async def test_own_jobs_are_put_back_by_the_same_rule(store, own_count):
    await check_pass_over(store, [(length, one * own_count) for length, one in BOUNDARIES])


@pytest.mark.slow
@pytest.mark.stores("memory", "redis")
async def test_requeue_agrees_with_a_list_at_every_offset_and_length(store):
    await check_requeue(store, every_case())


@pytest.mark.slow
@pytest.mark.stores("memory", "redis")
@pytest.mark.parametrize("own_count", [1, 2, 4])
async def test_passing_over_agrees_with_a_list_at_every_offset_and_length(store, own_count):
    await check_pass_over(store, every_case(own_count))


@pytest.mark.slow
@pytest.mark.parametrize(
    "offsets",
    [[3] * 100, range(3, 103), [3, *[4] * 99], [3 + n // 2 for n in range(100)]],
    ids=["each first", "each last", "each second", "each in the middle"],
)
async def test_a_hundred_requeues_into_one_gap_keep_their_order(store, offsets):
    worker = Claimer(store)
    await add(store, *range(110))
    held, lane = await worker.take(100), [str(number) for number in range(100, 110)]
    for id, offset in zip(held, offsets, strict=True):
        await worker.settle([id], "requeue", offset=offset)
        lane = requeued(lane, id, offset)
    assert await listed(store) == lane
    assert await worker.take(200) == lane


async def test_the_offset_counts_only_the_jobs_that_still_wait_in_the_same_lane(store):
    worker = Claimer(store)
    await add(store, "job", "a", "cancelled", "deleted", "b", "c")
    await worker.take()
    await add(store, "urgent", priority=1)
    await add(store, "tenant", group="g")
    await store.change(QUEUE, Change("cancel", ["cancelled"]))
    await store.change(QUEUE, Change("delete", ["deleted"]))

    await worker.settle(["job"], "requeue", offset=1)

    order = await worker.take(10)
    assert [id for id in order if id not in ("urgent", "tenant")] == ["a", "b", "job", "c"]


async def test_a_passed_over_job_goes_to_the_peer_at_no_cost(store):
    worker, peer = await two_live_workers(store)
    await requeue_own(store, worker, "job")

    claim = await worker.exchange(count=5)

    assert claim.jobs == []
    assert not claim.more, "the worker would spin"
    assert 0 < claim.wait <= PASS_OVER_TIME + 1
    assert [(job.id, job.attempt) for job in (await peer.exchange(count=5)).jobs] == [("job", 2)]


async def test_a_worker_takes_its_own_job_once_the_peer_has_left(store):
    worker, peer = await two_live_workers(store)
    await requeue_own(store, worker, "job")
    assert await worker.take() == []
    await peer.exchange(leaving=True)
    assert await worker.take() == ["job"]


async def test_a_worker_takes_its_own_job_once_the_peer_has_gone_quiet(store):
    worker, peer = await two_live_workers(store)
    await requeue_own(store, worker, "job")
    await peer.exchange(presence=Presence(b"{}", 1))
    await let_pass(store, 1)
    assert await worker.take() == ["job"]


async def test_a_passed_over_job_does_not_hide_lower_priorities(store):
    worker, _ = await two_live_workers(store)
    await requeue_own(store, worker, "job")
    await add(store, "low", priority=-1)
    assert await worker.take() == ["low"]


async def test_a_crowd_of_own_jobs_neither_hides_other_work_nor_spins(store):
    worker, _ = await two_live_workers(store)
    await requeue_own(store, worker, *range(PASS_OVER_COUNT + 8), offset=0)
    await add(store, "other")

    taken = []
    for _ in range(10):
        claim = await worker.exchange(count=1)
        taken += [job.id for job in claim.jobs]
        if not claim.more:
            break

    assert not claim.more, "the worker would spin"
    assert taken == ["other"] or claim.wait <= PASS_OVER_TIME + 1
    assert len(await listed(store)) == PASS_OVER_COUNT + 9 - len(taken)


@pytest.mark.slow
@pytest.mark.stores("memory", "redis")
async def test_a_worker_takes_its_own_job_in_the_end_if_the_peer_never_does(store):
    worker, _ = await two_live_workers(store)
    await requeue_own(store, worker, "job")
    first = await worker.exchange(count=1)

    assert await eventually(worker.take, interval=0.2) == ["job"]

    stored = await find(store, "job")
    assert stored.started_at - first.now >= PASS_OVER_TIME
    assert stored.attempts == 2
