"""What a worker may ask beyond a claim: batch items, wanted jobs, followups and amendments."""

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Amendment, Fill, Outcome
from asyncqueue.values.limits import Limit, Limits
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, add, find, job, let_pass, listed


def fill(count, **fields):
    return Fill(
        **{"task": "t", "priority": 0, "group": "g", "attempts": 0, "count": count, **fields}
    )


async def test_a_fill_takes_the_like_jobs_of_one_lane_in_order(store):
    worker = Claimer(store)
    await add(store, "tried", group="g")
    await worker.settle(await worker.take(), "retry")
    await add(store, "a", group="g")
    await add(store, "other task", group="g", task="u")
    await add(store, "other group", group="h")
    await add(store, "other priority", group="g", priority=1)
    await add(store, "expired", group="g", expires_at=1)
    await add(store, "b", "c", group="g")

    claim = await worker.exchange(count=1, fills=[fill(2), fill(5, attempts=1)])

    taken = [(job.id, job.in_batch) for job in claim.jobs]
    assert sorted(taken) == [("a", True), ("b", True), ("other priority", False), ("tried", True)]
    assert [id for id, _ in taken if id in ("a", "b")] == ["a", "b"]
    assert (await worker.replay()).jobs == claim.jobs
    assert sorted(await listed(store)) == ["c", "other group", "other task"]


@pytest.mark.parametrize("scope", ["limit", "group_limit"])
@pytest.mark.parametrize("ending", ["complete", "cancel", "expired lock"])
async def test_batch_items_neither_take_nor_free_a_place_under_a_limit(store, scope, ending):
    worker = Claimer(store)
    await store.set_limits(QUEUE, "declared", Limits(**{scope: Limit(concurrency=2, rate="2/h")}))
    await add(store, *"abcdef", group="g")
    await worker.take()
    lease = 1 if ending == "expired lock" else HOUR
    assert await worker.take(1, fills=[fill(2)], lease=lease) == ["b", "c", "d"]
    await store.set_limits(QUEUE, "declared", Limits(**{scope: Limit(concurrency=2)}))

    if ending == "complete":
        await worker.settle(["b", "c"])
    elif ending == "cancel":
        await store.change(QUEUE, Change("cancel", ["b", "c"]))
        await worker.exchange(worker.outcome("b", "release"))
    else:
        await store.extend(QUEUE, [("d", worker.tokens["d"])], HOUR)
        await let_pass(store, 1)

    assert await worker.take(5) == []
    await worker.settle(["a", "d"])
    assert len(await worker.take(5)) == 2


@pytest.mark.parametrize("stop", ["pause", "hold"])
async def test_a_pause_or_a_hold_stops_batch_items_and_wanted_jobs(store, stop):
    worker = Claimer(store)
    await add(store, "a", "b", "c", group="g")
    await worker.take()
    await worker.settle(["a"], "retry", delay=HOUR, hold="group" if stop == "hold" else None)
    await store.set_paused(QUEUE, stop == "pause")
    claim = await worker.exchange(fills=[fill(1)], wanted=["c"])
    assert (claim.jobs, claim.held_back) == ([], [])


async def test_wanted_jobs_are_taken_out_of_turn_if_they_are_waiting(store):
    worker = Claimer(store)
    await add(store, "a", "b", "c")
    await add(store, "later", delay=HOUR)
    claim = await worker.exchange(count=1, wanted=["c", "later", "missing", "c"])
    assert sorted((job.id, job.attempt) for job in claim.jobs) == [("a", 1), ("c", 1)]
    assert (await worker.replay()).jobs == claim.jobs
    assert await worker.take(5, wanted=["b", "c"]) == ["b"]


@pytest.mark.parametrize("scope", ["limit", "group_limit"])
@pytest.mark.parametrize("limit", [Limit(concurrency=1), Limit(rate="1/h")], ids=["slots", "rate"])
async def test_limits_apply_to_wanted_jobs(store, scope, limit):
    await store.set_limits(QUEUE, "declared", Limits(**{scope: limit}))
    await add(store, "a", "b", "c", group="g")
    claim = await Claimer(store).exchange(count=5, wanted=["b", "c"])
    assert [job.id for job in claim.jobs] == ["b"]
    assert claim.held_back == (["c"] if limit.concurrency else [])


async def test_followups_are_added_once_and_only_with_their_outcome(store):
    worker = Claimer(store)
    await add(store, "held", "lost")
    await worker.take(2)
    large = b'"%s"' % (b"x" * 5000)
    claim = await worker.exchange(
        worker.outcome("held", "fail", followups=[job("hook", payload=large), job("other hook")]),
        Outcome("lost", "stale:1", "fail", followups=[job("no hook")]),
    )
    assert claim.rejected == ["lost"]
    assert await listed(store) == ["hook", "other hook"]
    assert (await find(store, "hook")).payload == large

    await store.change(QUEUE, Change("delete", ["hook"]))
    await worker.replay()
    assert await listed(store) == ["other hook"]


async def test_an_amendment_needs_the_lock_and_outlasts_it(store):
    worker = Claimer(store)
    await add(store, "a", "b")
    await worker.take(2, lease=1)
    amendments = [
        Amendment("a", worker.tokens["a"], "suspect", 0),
        Amendment("b", "stale:1", "suspect", 0),
        Amendment("missing", worker.tokens["a"], "suspect", 0),
    ]
    assert await store.amend(QUEUE, amendments) == [True, False, False]

    await let_pass(store, 1)
    jobs = (await worker.exchange(count=2)).jobs
    assert [(job.id, job.note, job.attempt) for job in jobs] == [("a", "suspect", 1), ("b", "", 2)]
