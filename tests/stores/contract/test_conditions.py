"""Whose an id is, and the conditions under which `change` acts."""

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead, Trim
from asyncqueue.stores.contract.records import Amendment, IdTaken, Key
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, add, find, job, let_pass, listed


async def moment(store):
    """A time after all that has happened, and before all that follows."""
    now = (await store.inspect(QUEUE)).now
    await let_pass(store, 1)
    return now


async def test_an_id_belongs_to_one_task_until_its_job_has_outlived_its_retention(store):
    worker = Claimer(store)
    await add(store, "id", task="charge", meta=b"1")
    rivals = [job("id", task="ship", meta=b"1", callback=b"1"), job("new"), job("new", task="ship")]
    assert await store.add(QUEUE, rivals) == [IdTaken("charge"), True, IdTaken("t")]
    assert await store.add(QUEUE, [job("id", task="ship", meta=b"2")]) == [IdTaken("charge")]

    await worker.settle(await worker.take(), keep=0)
    assert await store.endings(QUEUE) == []
    await let_pass(store, 1)
    assert await store.add(QUEUE, [job("id", task="ship", meta=b"2")]) == [True]


async def test_a_job_that_entered_its_state_later_is_spared(store):
    worker = Claimer(store)
    await add(store, "released", "retried", "counted")
    await add(store, "due", delay=HOUR)
    await worker.take(2)
    before = await moment(store)
    await worker.settle(["released"], "release")
    await worker.settle(["retried"], "retry")
    await store.change(QUEUE, Change("retry", ["due"]))
    await add(store, "added")

    ids = await listed(store)
    assert [id for id in ids if (await find(store, id)).since <= before] == ["counted"]
    page, _ = await store.scan(QUEUE, "waiting")
    assert [each.id for each in page if each.since <= before] == ["counted"]
    assert await store.change(QUEUE, Change("cancel", ids, only="waiting", before=before)) == 1
    assert await listed(store, "cancelled") == ["counted"]


@pytest.mark.parametrize("state", ["scheduled", "active", "completed", "failed", "waiting"])
async def test_every_transition_moves_a_jobs_since(store, state):
    worker = Claimer(store)
    await add(store, "job", delay=1 if state == "waiting" else 0)
    if state not in ("active", "waiting"):
        await worker.take()
    await let_pass(store, 1)
    before = await moment(store)
    if state == "waiting" and (await find(store, "job")).state == "waiting":
        before = (await find(store, "job")).enqueued_at  # a read may promote a due job
    if state in ("active", "waiting"):
        await worker.take(1 if state == "active" else 0)
    else:
        verdict = {"scheduled": "retry", "completed": "complete", "failed": "fail"}[state]
        await worker.settle(["job"], verdict, delay=HOUR)

    assert await store.change(QUEUE, Change("delete", ["job"], only=state, before=before)) == 0
    assert (
        await store.change(QUEUE, Change("delete", ["job"], only=state, before=await moment(store)))
        == 1
    )


@pytest.mark.parametrize("by", ["id", "key"])
@pytest.mark.parametrize(("second", "owner"), [("p1", "p1"), ("p2", ""), ("", "")])
async def test_a_job_that_another_has_asked_for_has_no_owner(store, by, second, owner):
    fields = {"key": Key("k")} if by == "key" else {}
    await add(store, "job", meta=b"1", owner="p1", **fields)
    await add(store, "job" if by == "id" else "merged", meta=b"2", owner=second, **fields)
    await add(store, "job", meta=b"1", owner="p1", **fields)

    assert (await find(store, "job")).owner == owner
    assert await store.change(QUEUE, Change("cancel", ["job"], owner="p2")) == 0
    assert await store.change(QUEUE, Change("cancel", ["job"], owner="p1")) == bool(owner)


async def test_a_job_of_another_task_is_spared(store):
    await add(store, "ours", task="greet")
    await add(store, "theirs", task="charge")
    assert await store.change(QUEUE, Change("delete", ["ours", "theirs"], task="greet")) == 1
    assert await listed(store) == ["theirs"]


async def test_a_completed_job_is_retried_only_when_that_state_is_named(store):
    worker = Claimer(store)
    await add(store, "job")
    await worker.settle(await worker.take(), result=b"1", keep=HOUR)
    assert await store.change(QUEUE, Change("retry", ["job"])) == 0
    assert await store.change(QUEUE, Change("retry", ["job"], only="completed")) == 1
    stored = await find(store, "job")
    assert (stored.state, stored.result, stored.attempts) == ("waiting", b"", 0)
    assert (await store.inspect(QUEUE)).counts["completed"] == 0


async def test_a_journal_is_written_only_with_the_change_of_its_job(store):
    worker = Claimer(store)
    await add(store, "failed", "running")
    await worker.take(2)
    await store.append(QUEUE, [Append(id, "old", "1", b"1") for id in worker.tokens])
    await worker.settle(["failed"], "fail")
    writes = [Append(id, "new", "1", b"1", finished_too=True) for id in worker.tokens]
    writes += [Trim(id, "old", None) for id in worker.tokens]

    for _ in range(2):
        assert (
            await store.change(
                QUEUE, Change("retry", [*worker.tokens], journal=writes, request="r")
            )
            == 1
        )

    reads = [JournalRead(id, topic) for id in worker.tokens for topic in ("old", "new")]
    assert [page.total for page in (await store.read_journal(QUEUE, reads))[1]] == [0, 1, 1, 0]


async def test_an_attempt_may_end_its_job_as_cancelled(store):
    worker = Claimer(store)
    await add(store, "job", callback=b"1")
    await worker.settle(await worker.take(), "cancel", keep=0)
    assert [each.state for each in await store.endings(QUEUE)] == ["cancelled"]
    assert await listed(store, "cancelled") == ["job"]
    await let_pass(store, 1)
    assert await store.prune(QUEUE) == 1


@pytest.mark.parametrize("sizes", [(5, 5000), (5000, 5)])
async def test_an_amendment_sets_only_what_it_names(store, sizes):
    worker, (old, new) = Claimer(store), (b"7" * size for size in sizes)
    await add(store, "job", payload=old)
    await worker.take(lease=1)
    token = worker.tokens["job"]
    for fields in ({"note": "kept"}, {"payload": new}, {"attempts": 4}):
        assert await store.amend(QUEUE, [Amendment("job", token, **fields)]) == [True]
    await let_pass(store, 1)
    [claimed] = (await worker.exchange(count=1)).jobs
    assert (claimed.note, claimed.payload, claimed.attempt) == ("kept", new, 5)


async def test_an_amendment_drops_callbacks_without_an_ending(store):
    worker = Claimer(store)
    await add(store, "some", "all")
    await store.add_callbacks(QUEUE, [("some", b"1"), ("some", b"2"), ("all", b"1")])
    ids = await worker.take(2)
    dropping = [Amendment(id, worker.tokens[id], spent_callbacks=[b"1", b"3"]) for id in ids]
    assert await store.amend(QUEUE, dropping) == [True, True]
    await worker.settle(ids)
    assert [(each.job, each.callback) for each in await store.endings(QUEUE)] == [("some", b"2")]
