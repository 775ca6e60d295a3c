"""Expiry, retention, holds, timed pauses, and crowds that time lets in together."""

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.store import BATCH, EXPIRED
from asyncqueue.values.limits import Limit, Limits
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, add, find, job, let_pass, listed


@pytest.mark.parametrize("found_by", ["exchange", "exchange while paused", "prune"])
@pytest.mark.parametrize("delay", [0, HOUR], ids=["waiting", "scheduled"])
async def test_a_job_that_expires_unstarted_is_cancelled(store, delay, found_by):
    await add(store, "late", delay=delay, expires_in=1)
    await store.set_paused(QUEUE, "paused" in found_by)
    await let_pass(store, 1)

    if found_by == "prune":
        assert await store.prune(QUEUE) == 0
    else:
        assert await Claimer(store).take() == []

    stored = await find(store, "late")
    assert (stored.state, stored.attempts) == ("cancelled", 0)
    assert [error.type for error in stored.errors] == [EXPIRED.type]
    assert await store.change(QUEUE, Change("retry", ["late"])) == 1
    await store.set_paused(QUEUE, False)
    assert await Claimer(store, "w2").take() == ["late"]


async def test_no_claim_takes_an_expired_job_however_many_there_are(store):
    await add(store, *range(BATCH + 20), expires_at=1)
    await add(store, "fresh")
    worker, taken = Claimer(store), []
    while (await store.inspect(QUEUE)).counts["waiting"]:
        taken += await worker.take(5)
    assert taken == ["fresh"]


async def test_a_job_that_has_started_no_longer_expires(store):
    worker = Claimer(store)
    await add(store, "job", expires_in=HOUR)
    stored = await find(store, "job")
    assert stored.expires_at == stored.enqueued_at + HOUR
    assert (await worker.exchange()).wait <= HOUR
    await worker.settle(await worker.take(), "retry")
    assert (await find(store, "job")).expires_at is None


@pytest.mark.parametrize("verdict", ["release", "retry"])
async def test_a_job_that_is_handed_back_unstarted_keeps_its_expiry(store, verdict):
    worker = Claimer(store)
    await add(store, "job", expires_in=HOUR)
    expires_at = (await find(store, "job")).expires_at
    await worker.take()
    await worker.replay()
    assert (await find(store, "job")).expires_at is None
    await worker.settle(["job"], verdict, refund=True, unstarted=True)
    assert (await find(store, "job")).expires_at == expires_at


async def test_an_expiry_that_passes_while_a_job_is_active_applies_only_if_it_never_started(store):
    worker, ids = Claimer(store), ["unstarted", "started", "crashed"]
    for lifetime in (100, 1000, 10_000):  # a slow machine may not claim them in time
        await store.change(QUEUE, Change("delete", ids))
        await add(store, *ids, expires_in=lifetime)
        if await worker.take(3) == ids:
            break
    await let_pass(store, lifetime)
    await worker.exchange()
    assert {*await listed(store, "active")} == {*ids}

    await store.extend(QUEUE, [("crashed", worker.tokens["crashed"])], 1)
    await let_pass(store, 1)
    claim = await worker.exchange(
        worker.outcome("unstarted", "release", refund=True, unstarted=True),
        worker.outcome("started", "release", refund=True),
        count=3,
    )
    assert sorted(each.id for each in claim.jobs) == ["crashed", "started"]
    stored = await find(store, "unstarted")
    assert (stored.state, stored.errors[-1].type) == ("cancelled", EXPIRED.type)


async def test_an_id_is_free_once_its_retention_has_passed_but_not_to_a_replay(store):
    worker = Claimer(store)
    await store.add(QUEUE, [job("brief", meta=b"1"), job("kept", meta=b"1")])
    await worker.take(2)
    await worker.exchange(
        worker.outcome("brief", result=b"7", keep=1), worker.outcome("kept", keep=HOUR)
    )
    await let_pass(store, 1)
    assert await store.add(QUEUE, [job("brief", meta=b"1")]) == [True]
    assert await listed(store) == []

    again = [job("brief", meta=b"2"), job("kept", meta=b"2")]
    assert await store.add(QUEUE, again) == [True, False]

    assert await store.prune(QUEUE) == 0
    stored = await find(store, "brief")
    assert (stored.state, stored.attempts, stored.result) == ("waiting", 0, b"")
    assert await listed(store, "completed") == ["kept"]


@pytest.mark.parametrize("group", ["held", ""])
async def test_a_hold_on_a_group_stops_only_that_group_and_is_never_shortened(store, group):
    worker = Claimer(store)
    await add(store, "a", "b", group=group)
    await worker.take(2)
    await worker.settle(["a"], "retry", delay=HOUR, hold="group")
    await worker.settle(["b"], "retry", delay=1, hold="group")
    await add(store, "urgent", group=group, priority=5)
    await add(store, "other", group="other")
    await let_pass(store, 1)

    claim = await worker.exchange(count=5, wanted=["urgent"])

    assert ([job.id for job in claim.jobs], claim.held_back) == (["other"], [])
    assert (claim.more, claim.backlog) == (False, True)
    state = await store.inspect(QUEUE)
    assert (state.paused, state.oldest_claimable_at) == (False, None)


@pytest.mark.parametrize("stop", ["group", "queue", "pause"])
async def test_a_hold_or_a_timed_pause_ends_by_itself(store, stop):
    worker = Claimer(store)
    await add(store, "first", "second", group="g")
    await worker.take()
    if stop == "pause":
        await store.set_paused(QUEUE, True, 30)
    hold = None if stop == "pause" else stop
    outcome = worker.outcome("first", "retry", delay=30, hold=hold)
    claim = await worker.exchange(outcome, count=0 if stop == "pause" else 5)
    assert claim.jobs == []
    assert claim.wait <= 30

    await let_pass(store, 30)

    assert sorted(await worker.take(5)) == ["first", "second"]
    state = await store.inspect(QUEUE)
    assert (state.paused, state.paused_until) == (False, None)


async def test_a_pause_replaces_a_pause_and_only_resuming_ends_a_hold(store):
    async def stopped_for():
        state = await store.inspect(QUEUE)
        assert state.paused
        return state.paused_until and round((state.paused_until - state.now) / HOUR)

    worker = Claimer(store)
    await add(store, "first", "second")
    await worker.take()
    for duration, hours in [(5 * HOUR, 5), (None, None), (HOUR, 1)]:
        await store.set_paused(QUEUE, True, duration)
        assert await stopped_for() == hours
    await worker.settle(["first"], "retry", delay=3 * HOUR, hold="queue")
    await store.set_paused(QUEUE, True, HOUR)
    assert await stopped_for() == 3
    claim = await worker.exchange(count=5)
    assert (claim.jobs, claim.more, claim.backlog) == ([], False, False)

    await store.set_paused(QUEUE, False)

    assert await worker.take(5) == ["second"]


@pytest.mark.stores("redis", "cluster")
@pytest.mark.parametrize(("crowd", "urgent"), [(0, 100), (-5, 0)])
async def test_an_urgent_job_passes_a_crowd_that_fell_due_before_it(store, crowd, urgent):
    await add(store, *range(3 * BATCH), priority=crowd, delay=1)
    await add(store, "urgent", priority=urgent, delay=1)
    await add(store, "not yet", priority=urgent, delay=HOUR)
    await let_pass(store, 1)
    assert await Claimer(store).take(3) == ["urgent", "0", "1"]


@pytest.mark.stores("redis", "cluster")
@pytest.mark.parametrize("next_job", ["was waiting", "came later"])
async def test_groups_that_have_met_their_rate_do_not_stand_before_a_new_one(store, next_job):
    async def add_to_each(name):
        await store.add(QUEUE, [job(f"{name}{n}", group=str(n)) for n in range(BATCH)])

    worker = Claimer(store)
    await store.set_limits(QUEUE, "declared", Limits(group_limit=Limit(rate="1/h")))
    await add_to_each("first")
    if next_job == "was waiting":
        await add_to_each("second")
    await worker.settle(await worker.take(BATCH))
    if next_job == "came later":
        await add_to_each("second")

    await add(store, "newcomer", group="new")

    assert await worker.take(2) == ["newcomer"]
