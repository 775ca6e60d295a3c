"""A key has at most one pending job and one running, and no trigger is lost."""

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import Failure, Key
from asyncqueue.stores.contract.store import EXPIRED, SUPERSEDED
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, find, job, let_pass, listed

KEY = Key("k")
BROKE = Failure("Broke", "it broke")


def trigger(id, key=KEY, **fields):
    text = b'{"from":"%s"}' % id.encode()
    return job(id, **{"key": key, "payload": text, "meta": text, **fields})


async def send(store, id, key=KEY, **fields):
    return (await store.add(QUEUE, [trigger(id, key, **fields)]))[0]


async def running(store, id="first", key=KEY, **fields):
    worker = Claimer(store)
    await send(store, id, key)
    assert await worker.take(**fields) == [id]
    return worker


async def test_a_pending_job_takes_the_latest_arguments_and_keeps_its_place(store):
    assert await send(store, "first") is True
    assert await send(store, "second") == "first"
    batch = [trigger("a", Key("other")), job("plain"), trigger("third"), trigger("b", Key("other"))]
    assert await store.add(QUEUE, batch) == [True, True, "first", "a"]
    assert await send(store, "elsewhere", task="another") is True
    assert await send(store, "second") == "first"

    assert await listed(store) == ["first", "a", "plain", "elsewhere"]
    stored = await find(store, "second")
    assert (stored.id, stored.key) == ("first", "k")
    assert stored.payload == stored.meta == b'{"from":"third"}'


async def test_each_group_has_its_own_keys(store):
    worker = await running(store)
    assert [await send(store, id, group=id[0]) for id in ("a1", "b1", "a2")] == [True, True, "a1"]
    assert sorted(await worker.take(5)) == ["a1", "b1"]


@pytest.mark.parametrize("urgent", ["first", "second"])
async def test_a_merged_job_has_the_earlier_start_and_the_higher_priority(store, urgent):
    await store.add(QUEUE, [job("plain")])
    for id in ("first", "second"):
        await send(store, id, **({"priority": 5} if id == urgent else {"delay": HOUR}))
    assert await Claimer(store).take(5) == ["first", "plain"]


async def test_a_merged_job_has_the_earlier_of_two_delays(store):
    for hours in (3, 1, 2):
        await send(store, f"j{hours}", at=4_000_000_000_000 + hours * HOUR)
    assert (await find(store, "j3")).ready_at == 4_000_000_000_000 + HOUR


@pytest.mark.parametrize(
    "ending", ["complete", "fail", "cancel", "delete", "expired lock, then complete"]
)
async def test_a_successor_waits_until_the_running_job_ends(store, ending):
    worker = await running(store, lease=1 if ending.startswith("expired") else HOUR)
    assert await send(store, "next") is True
    assert await send(store, "later") == "next"
    stored, state = await find(store, "next"), await store.inspect(QUEUE)
    assert (stored.state, stored.behind_key, state.behind_key) == ("scheduled", True, 1)
    assert await store.change(QUEUE, Change("retry", ["next"])) == 0

    if ending.startswith("expired"):
        await let_pass(store, 1)
        assert await worker.take(5) == ["first"]
    assert await worker.take(5) == []
    if ending in ("cancel", "delete"):
        await store.change(QUEUE, Change(ending, ["first"]))
        await worker.exchange(worker.outcome("first", "release"))
    else:
        await worker.settle(["first"], ending.split()[-1])

    assert (await store.inspect(QUEUE)).behind_key == 0
    assert await worker.take(5) == ["next"]


async def test_cancelling_both_jobs_of_a_key_at_once_revives_neither(store):
    worker = await running(store)
    await send(store, "next")
    assert await store.change(QUEUE, Change("cancel", ["first", "next"])) == 2
    await worker.exchange(worker.outcome("first", "release"))
    assert await listed(store) == await listed(store, "scheduled") == []
    assert await send(store, "fresh") is True
    assert await listed(store) == ["fresh"]


async def test_removing_an_old_job_does_not_free_a_newer_jobs_key(store):
    worker = await running(store)
    await worker.settle(["first"], keep=None)
    await send(store, "next")
    await store.change(QUEUE, Change("delete", ["first"]))
    assert await send(store, "later") == "next"


@pytest.mark.parametrize("arrives", ["during the attempt", "afterwards"])
@pytest.mark.parametrize(("verdict", "delay"), [("retry", HOUR), ("retry", 0), ("requeue", 0)])
async def test_a_successor_supersedes_a_retry(store, arrives, verdict, delay):
    worker = await running(store)
    await store.append(QUEUE, [Append("first", "a stream", "1", b"{}")])
    if arrives == "during the attempt":
        await send(store, "next")
    await worker.settle(["first"], verdict, delay=delay, error=BROKE, keep=1)
    if arrives == "afterwards":
        assert await send(store, "next") is True

    old = await find(store, "first")
    assert (old.state, old.superseded_by) == ("cancelled", "next")
    assert [error.type for error in old.errors] == [BROKE.type, SUPERSEDED.type]
    assert await worker.take(5) == ["next"]
    await let_pass(store, 1)
    assert await store.prune(QUEUE) == 1


@pytest.mark.parametrize("case", ["snoozed", "released", "resumes", "retry has started"])
async def test_a_successor_supersedes_nothing_else(store, case):
    worker = await running(store)
    verdict = "release" if case == "released" else "retry"
    await worker.settle(["first"], verdict, refund=case == "snoozed", resumes=case == "resumes")
    if case == "retry has started":
        await worker.settle(await worker.take(), "release")

    assert await send(store, "next") is True

    assert await worker.take(5) == ["first"]
    await worker.settle(["first"])
    assert await worker.take(5) == ["next"]


@pytest.mark.parametrize("size", [10, 5000], ids=["small", "large"])
async def test_a_debounce_takes_the_latest_arguments_and_a_replay_changes_nothing(store, size):
    key, latest = Key("k", debounce=HOUR), b'"%s"' % (b"x" * size)
    await send(store, "first", key, payload=b'"%s"' % (b"y" * (5010 - size)))
    await send(store, "second", key)
    await let_pass(store, 1)
    before = (await store.inspect(QUEUE)).now
    assert await send(store, "third", key, payload=latest) == "first"
    expected = await find(store, "first")
    assert (expected.payload, expected.meta) == (latest, b'{"from":"third"}')
    assert expected.ready_at >= before + HOUR

    await let_pass(store, 1)
    assert [await send(store, id, key) for id in ("first", "second")] == [True, "first"]
    assert await find(store, "first") == expected


async def test_a_stream_of_triggers_cannot_postpone_a_job_past_max_wait(store):
    key = Key("k", debounce=HOUR, max_wait=30)
    await send(store, "first", key)
    await send(store, "second", key)
    stored = await find(store, "first")
    assert stored.ready_at >= stored.enqueued_at + 30
    await let_pass(store, 30)
    await send(store, "third", key)
    claim = await Claimer(store).exchange(count=5)
    assert [(job.id, job.payload) for job in claim.jobs] == [("first", b'{"from":"third"}')]


async def test_a_debounce_sends_a_waiting_job_back_to_wait_out_its_time(store):
    await send(store, "first")
    await send(store, "second", Key("k", debounce=HOUR))
    assert (await listed(store), await listed(store, "scheduled")) == ([], ["first"])
    await send(store, "third", Key("k", debounce=1))
    await let_pass(store, 1)
    assert await Claimer(store).take() == ["first"]


@pytest.mark.parametrize("old_job", ["running", "deleted"])
async def test_a_throttle_spaces_first_starts(store, old_job):
    key = Key("k", throttle=HOUR)
    worker = await running(store, key=key)
    started_at = (await find(store, "first")).started_at
    if old_job == "deleted":
        await store.change(QUEUE, Change("delete", ["first"]))
        await worker.exchange(worker.outcome("first", "release"))
    assert await send(store, "next", key) is True
    assert await send(store, "last", key) == "next"
    if old_job == "running":
        await worker.settle(["first"])

    stored = await find(store, "next")
    assert (stored.state, stored.behind_key) == ("scheduled", False)
    assert (stored.ready_at, stored.payload) == (started_at + HOUR, b'{"from":"last"}')


async def test_a_retried_job_becomes_pending_unless_its_key_has_such_a_job(store):
    worker = await running(store, "a")
    await worker.settle(["a"], "fail")
    await send(store, "b")
    await worker.settle(await worker.take(), "fail")
    await send(store, "c")
    assert await store.change(QUEUE, Change("retry", ["a", "b"])) == 0
    await worker.take()

    assert await store.change(QUEUE, Change("retry", ["a", "b"])) == 1

    assert (await find(store, "a")).behind_key
    assert await send(store, "d") == "a"
    await worker.settle(["c"])
    assert await worker.take(5) == ["a"]


async def test_nothing_is_merged_into_an_expired_job(store):
    await send(store, "first", expires_in=1)
    await let_pass(store, 1)
    assert await send(store, "next") is True
    assert (await find(store, "first")).errors[-1].type == EXPIRED.type
    assert await Claimer(store).take(5) == ["next"]


@pytest.mark.parametrize("key", [KEY, Key("k", debounce=HOUR)], ids=["plain", "debounce"])
async def test_a_merged_job_has_the_later_expiry(store, key):
    late = 4_000_000_000_000
    await send(store, "first", key, expires_in=2 * HOUR)
    steps = [(late, late), (late - 1, late), (None, None), (late, None)]
    for number, (given, kept) in enumerate(steps):
        await send(store, f"j{number}", key, expires_at=given)
        assert (await find(store, "first")).expires_at == kept
