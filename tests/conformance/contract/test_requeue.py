"""Requeue by offset, and passing over one's own job, against a plain list."""

import pytest

from asyncqueue.stores.contract.records import Presence
from asyncqueue.stores.contract.store import PASS_OVER_COUNT, PASS_OVER_TIME
from asyncqueue.stores.redis import scripts
from tests.conformance.contract.driver import LIVE, QUEUE, Claimer, add, find, let_pass, listed
from tests.conformance.contract.model import requeued
from tests.support import eventually

OFFSETS = range(-1, 46)
LENGTHS = [*range(61), 100, 1000]
EVERY_CASE = dict.fromkeys(LENGTHS, OFFSETS)
BOUNDARIES = {
    **{length: [-1, 0, 1, 2] for length in range(5)},
    **{length: [42] for length in [*range(39, 46), 100]},
}


async def check_requeue(store, cases):
    worker = Claimer(store)
    lane = []
    for length, offsets in cases.items():
        fresh = [str(number) for number in range(len(lane), length + 1)]
        await add(store, *fresh)
        lane += fresh
        for offset in offsets:
            assert await worker.take() == lane[:1]
            await worker.settle(lane[:1], "requeue", offset=offset)
            lane = requeued(lane[1:], lane[0], offset)
            assert await listed(store) == lane, f"offset {offset}, {length} waiting"


async def check_pass_over(store, cases, own_count):
    worker, _ = await two_live_workers(store)
    own = [f"own{number}" for number in range(own_count)]
    for length, offsets in cases.items():
        others = [str(number) for number in range(length + 1)]
        for offset in offsets:
            await add(store, *own)
            await worker.settle(await worker.take(own_count), "requeue", offset=offset)
            await add(store, *others)
            met, lane = [], others[1:]
            for id in own:
                met = requeued(met, id, offset)
            for id in met:
                lane = requeued(lane, id, offset)

            assert await worker.take() == others[:1]
            assert await listed(store) == lane, f"offset {offset}, {length} waiting"

            ids = own + others
            for start in range(0, len(ids), 500):
                await store.change(QUEUE, "delete", ids[start : start + 500])


async def two_live_workers(store):
    workers = Claimer(store, "me"), Claimer(store, "peer")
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
    await check_pass_over(store, BOUNDARIES, own_count)


# Peeking further, or sending the job last from one entry fewer, gives the same order.
OFF_BY_ONE = [
    ("requeue", "offset > 0", "offset >= 0"),
    ("requeue", "offset > 0", "offset > 1"),
    ("requeue", "peek(job.lane, offset + 2)", "peek(job.lane, offset + 1)"),
    ("requeue", "entries[offset + 2]", "entries[offset + 3]"),
    ("requeue", "entries, offset + 1)", "entries, offset)"),
    ("requeue", "entries, offset + 1)", "entries, offset + 2)"),
    ("requeue", "jobs[#jobs + 1] = job", "jobs[#jobs] = job"),
    ("requeue", "'[' .. entries[1]", "'(' .. entries[1]"),
    ("requeue", "'[' .. entries[count]", "'(' .. entries[count]"),
    ("requeue", "entries[count])", "(entries[count + 1] or entries[count]))"),
    ("requeue", "for i = 1, count", "for i = 1, math.max(1, count - 1)"),
    ("settle", "tonumber(amount)", "amount + 1"),
    ("settle", "tonumber(amount)", "amount - 1"),
    ("claim", "tonumber(offset),", "offset + 1,"),
    ("claim", "tonumber(offset),", "offset - 1,"),
]


@pytest.fixture
def edit_lua(monkeypatch):
    def forget():
        scripts.script.cache_clear()
        scripts.invocation.cache_clear()

    def edit(name, old, new):
        path, read = f"lib/{name}.lua", scripts._read
        assert read(path).count(old) == 1
        code = read(path).replace(old, new)
        monkeypatch.setattr(scripts, "_read", lambda file: code if file == path else read(file))
        forget()

    yield edit
    forget()


@pytest.mark.stores("redis")
@pytest.mark.parametrize(("name", "old", "new"), OFF_BY_ONE)
async def test_each_off_by_one_in_the_lua_is_caught(store, edit_lua, name, old, new):
    edit_lua(name, old, new)
    with pytest.raises(AssertionError):
        if name == "claim":
            await check_pass_over(store, BOUNDARIES, 1)
        else:
            await check_requeue(store, BOUNDARIES)


@pytest.mark.slow
@pytest.mark.stores("memory", "redis")
async def test_requeue_agrees_with_a_list_at_every_offset_and_length(store):
    await check_requeue(store, EVERY_CASE)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.stores("memory", "redis")
@pytest.mark.parametrize("own_count", [1, 2, 4])
async def test_passing_over_agrees_with_a_list_at_every_offset_and_length(store, own_count):
    await check_pass_over(store, EVERY_CASE, own_count)


@pytest.mark.slow
async def test_a_hundred_requeues_into_one_gap_keep_their_order(store):
    worker = Claimer(store)
    await add(store, *range(110))
    held, lane = await worker.take(100), [str(number) for number in range(100, 110)]
    for id in held:
        await worker.settle([id], "requeue", offset=3)
        lane = requeued(lane, id, 3)
    assert await listed(store) == lane
    assert await worker.take(200) == lane


async def test_the_offset_counts_only_the_jobs_that_still_wait_in_the_same_lane(store):
    worker = Claimer(store)
    await add(store, "job", "a", "cancelled", "deleted", "b", "c")
    await worker.take()
    await add(store, "urgent", priority=1)
    await add(store, "tenant", group="g")
    await store.change(QUEUE, "cancel", ["cancelled"])
    await store.change(QUEUE, "delete", ["deleted"])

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
