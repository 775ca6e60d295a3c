"""A job that is stopped while it runs holds everything until its worker says that it has ended."""

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import Amendment, Key, Outcome
from asyncqueue.values.limits import Limit, Limits
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, add, find, let_pass
from tests.stores.contract.test_signals import LOOK, idle

HOLDS = {
    "limit": {},
    "group_limit": {"group": "g"},
    "key": {"key": Key("k")},
    "sequence": {"sequence": "s"},
}


async def one_runs_and_one_waits(store, hold, lease=HOUR):
    worker = Claimer(store)
    if hold.endswith("limit"):
        await store.set_limits(QUEUE, "declared", Limits(**{hold: Limit(concurrency=1)}))
    await add(store, "first", **HOLDS[hold])
    assert await worker.take(lease=lease) == ["first"]
    await add(store, "next", **HOLDS[hold])
    return worker


async def stop(store, worker, how):
    if how == "still running":
        await worker.settle(["first"], "fail", still_running=True)
        await store.change(QUEUE, Change("skip", ["first"]))
    else:
        assert await store.change(QUEUE, Change(how, ["first"])) == 1


@pytest.mark.parametrize("how", ["cancel", "delete", "still running"])
@pytest.mark.parametrize("hold", HOLDS)
async def test_nothing_takes_a_stopped_jobs_place_until_its_worker_settles(store, hold, how):
    worker = await one_runs_and_one_waits(store, hold)
    await stop(store, worker, how)
    stopped = await find(store, "first")
    assert (await store.inspect(QUEUE)).counts["active"] == 0
    assert await worker.take(5) == []

    claim = await worker.exchange(worker.outcome("first", result=b"1"), count=5)

    assert (claim.rejected, [job.id for job in claim.jobs]) == (["first"], ["next"])
    assert await find(store, "first") == stopped
    assert (await worker.replay()).rejected == ["first"]


@pytest.mark.parametrize("hold", HOLDS)
async def test_a_revoked_lock_can_be_renewed_and_ends_when_it_expires(store, hold):
    worker = await one_runs_and_one_waits(store, hold, lease=1)
    lock = ("first", worker.tokens["first"])
    await store.change(QUEUE, Change("cancel", ["first"]))
    assert await store.extend(QUEUE, [lock], HOUR) == [lock]
    await let_pass(store, 1)
    claim = await worker.exchange(count=5)
    assert claim.jobs == []
    assert claim.wait <= HOUR

    assert await store.extend(QUEUE, [lock], 1) == [lock]
    await let_pass(store, 1)

    assert await Claimer(store, "w2").take(5) == ["next"]
    stopped = await find(store, "first")
    assert (stopped.state, stopped.errors) == ("cancelled", ())


@pytest.mark.parametrize("hold", HOLDS)
async def test_an_idle_worker_hears_that_a_revoked_lock_has_ended(store, hold):
    worker = await one_runs_and_one_waits(store, hold)
    await store.change(QUEUE, Change("cancel", ["first"]))
    ear = await idle(store)
    await worker.exchange(worker.outcome("first", "release"))
    await ear.hears(*LOOK)


@pytest.mark.parametrize("how", ["cancel", "delete", "still running"])
async def test_a_job_does_not_run_again_beside_its_stopped_attempt(store, how):
    worker, other = Claimer(store), Claimer(store, "w2")
    await add(store, "first")
    await worker.take()
    await stop(store, worker, how)
    if how == "delete":
        await add(store, "first")
    else:
        assert await store.change(QUEUE, Change("retry", ["first"])) == 1
    await store.change(QUEUE, Change("retry", ["first"]))
    assert (await find(store, "first")).state == "scheduled"
    assert await other.take(5) == []

    await worker.exchange(worker.outcome("first", "fail"))

    assert await other.take(5) == ["first"]


async def test_only_its_own_token_ends_a_revoked_lock(store):
    worker = await one_runs_and_one_waits(store, "key")
    await store.change(QUEUE, Change("cancel", ["first"]))
    await worker.exchange(Outcome("first", "stale:1", "release"))
    await worker.exchange(worker.outcome("first", "fail", still_running=True))
    assert await worker.take(5) == []


async def test_a_revoked_lock_admits_no_write(store):
    worker = await one_runs_and_one_waits(store, "key")
    token = worker.tokens["first"]
    await store.change(QUEUE, Change("cancel", ["first"]))
    entry = Append("first", "t", "a", b"1", token, finished_too=True)
    assert await store.append(QUEUE, [entry]) == ["unlocked"]
    assert await store.amend(QUEUE, [Amendment("first", token, "note")]) == [False]
    assert not await store.progress(QUEUE, "first", token, b"1")


async def test_a_revoked_lock_outlasts_its_jobs_retention(store):
    worker = await one_runs_and_one_waits(store, "key")
    await store.change(QUEUE, Change("cancel", ["first"], keep=0))
    await let_pass(store, 1)
    await store.prune(QUEUE)
    assert await worker.take(5) == []
    await worker.exchange(worker.outcome("first", "release"))
    assert await worker.take(5) == ["next"]
