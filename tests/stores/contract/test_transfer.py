"""A job that is exported and restored is the same job."""

from dataclasses import replace

from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import Failure, Key, Suspension
from asyncqueue.values.model import STATES
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, add, find, let_pass, listed
from tests.stores.contract.test_signals import LOOK, idle

COPY = "copy"


def timeless(copies):
    """A restored job enters its state anew."""
    return [replace(copy, job=replace(copy.job, since=0)) for copy in copies]


async def test_jobs_in_every_state_arrive_as_they_were(store):
    worker = Claimer(store)
    ids = ["failed", "done", "cancelled", "retrying", "running", "second", "first", "later"]
    for id in ids[:-1]:
        await add(store, id, group="g", meta=b'"%s"' % id.encode(), payload=b"[1]", priority=3)
    await add(store, "later", delay=HOUR, expires_in=2 * HOUR)
    await worker.take(5)
    await store.progress(QUEUE, "retrying", worker.tokens["retrying"], b"0.5")
    await worker.settle(["failed"], "release", error=Failure("First", "é", "a\nb"))
    await worker.settle(await worker.take(), "fail", error=Failure("Second", ""))
    await worker.settle(["done"], result=b"42", keep=HOUR)
    await worker.settle(["cancelled"], "cancel")
    await worker.settle(["retrying"], "retry", delay=HOUR // 2, note="a note")

    *copies, nobody = await store.export(QUEUE, [*ids, "nobody"])
    assert nobody is None
    assert [copy.job for copy in copies] == await store.find(QUEUE, ids, bodies=True)
    by_id = dict(zip(ids, copies, strict=True))
    assert by_id["retrying"].note == "a note"
    assert by_id["done"].keep_until == by_id["done"].job.finished_at + HOUR
    assert by_id["failed"].keep_until is None

    ear = await idle(store, COPY)
    for _ in range(2):
        assert await store.restore(COPY, copies) == [True] * len(ids)
    await ear.hears(*LOOK)
    running = by_id["running"]
    by_id["running"] = replace(running, job=replace(running.job, state="waiting", worker=None))
    assert timeless(await store.export(COPY, ids)) == timeless(by_id.values())
    assert [await listed(store, state, queue=COPY) for state in STATES] == [
        ["retrying", "later"],
        ["running", "second", "first"],
        [],
        ["done"],
        ["failed"],
        ["cancelled"],
    ]
    assert list((await store.inspect(COPY)).counts.values()) == [2, 3, 0, 1, 1, 1]
    [claimed] = (await Claimer(store, queue=COPY).exchange(count=1)).jobs
    assert (claimed.id, claimed.attempt, claimed.payload) == ("running", 2, b"[1]")


async def test_restored_jobs_fall_due_expire_and_are_pruned(store):
    await add(store, "done", "due", "expiring")
    done, due, expiring = await store.export(QUEUE, ["done", "due", "expiring"])
    soon = (await store.inspect(QUEUE)).now + 20
    copies = [
        replace(done, job=replace(done.job, state="completed", finished_at=1), keep_until=soon),
        replace(due, job=replace(due.job, state="scheduled", ready_at=soon)),
        replace(expiring, job=replace(expiring.job, expires_at=soon)),
    ]
    await store.restore(COPY, copies)
    await let_pass(store, 20)
    assert await Claimer(store, queue=COPY).take(5) == ["due"]
    assert await store.prune(COPY) == 1
    assert await listed(store, "cancelled", queue=COPY) == ["expiring"]


async def test_a_copy_never_replaces_another_job_with_its_id(store):
    await add(store, "job", "free", meta=b"1")
    await add(store, "job", queue=COPY, meta=b"2")
    copies = await store.export(QUEUE, ["job", "free", "free"])
    assert await store.restore(COPY, copies) == [False, True, True]
    assert (await find(store, "job", queue=COPY)).meta == b"2"
    assert await listed(store, queue=COPY) == ["job", "free"]


async def test_keys_suspensions_and_callbacks_go_on_working_in_the_copy(store):
    worker, key = Claimer(store), Key("k", throttle=1)
    wait = Suspension({"t": 2}, None, b'"why"')
    await add(store, "running", key=key, callback=b"1")
    await worker.take()
    await store.append(QUEUE, [Append("running", topic, "a", b"1") for topic in "tu"])
    await worker.settle(["running"], "suspend", suspension=wait)
    await add(store, "pending", key=key)

    pending, running = await store.export(QUEUE, ["pending", "running"])
    assert (running.key, running.owns_key, running.suspension) == (key, True, wait)
    assert (list(running.callbacks), running.journal) == ([b"1"], {"t": 1, "u": 1})
    assert (pending.key, pending.owns_key, pending.job.behind_key) == (key, False, True)
    for copy in (pending, running):
        assert await store.restore(COPY, [copy]) == [True]
    rival = replace(pending, job=replace(pending.job, id="rival"))
    assert await store.restore(COPY, [rival]) == [False]
    state = await store.inspect(COPY)
    assert (state.counts["scheduled"], state.suspended, state.behind_key) == (2, 1, 1)
    assert COPY in await store.queues_with_callbacks()

    there = Claimer(store, queue=COPY)
    assert await there.take() == []
    await store.append(COPY, [Append("running", "t", id, b"1") for id in "ab"])
    assert await there.take(2) == ["running"]
    await there.settle(["running"])
    assert [each.callback for each in await store.endings(COPY)] == [b"1"]
    await let_pass(store, 1)
    assert await there.take(2) == ["pending"]
