"""The jobs of a sequence run one at a time, in the order in which they were added."""

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import Fill, SequenceState, Suspension
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, add, find, job, let_pass, listed


async def run_all(worker):
    """The jobs of each exchange, where every exchange completes those of the last."""
    rounds, taken = [], await worker.take(10)
    while taken:
        rounds.append(taken)
        taken = [
            each.id for each in (await worker.exchange(*map(worker.outcome, taken), count=10)).jobs
        ]
    return rounds


async def failed_first(store, **fields):
    worker = Claimer(store)
    await add(store, *"abc", sequence="s")
    await worker.settle(await worker.take(5), "fail", **fields)
    return worker


async def test_the_next_job_starts_in_the_exchange_that_settles_the_last(store):
    jobs = [
        job("a", sequence="s", priority=-5),
        job("b", sequence="s", task="other", group="g"),
        job("c", sequence="s", priority=5),
    ]
    assert await store.add(QUEUE, jobs) == await store.add(QUEUE, jobs) == [True] * 3
    state, waiting = await store.inspect(QUEUE), await find(store, "c")
    assert (state.counts["waiting"], state.counts["scheduled"], state.behind_sequence) == (1, 2, 2)
    assert (waiting.state, waiting.sequence, waiting.behind_sequence) == ("scheduled", "s", True)

    assert await run_all(Claimer(store)) == [["a"], ["b"], ["c"]]

    assert (await find(store, "a")).sequence == "s"
    assert await store.sequences(QUEUE, names=["s"]) == []
    await add(store, "d", sequence="s")
    assert await listed(store) == ["d"]


async def test_sequences_are_apart_by_exact_name_and_by_queue(store):
    names = ["s", "S", "s ", 'é "a",\\' + "x" * 240]
    for round in "12":
        await store.add(QUEUE, [job(f"{n}{round}", sequence=name) for n, name in enumerate(names)])
    await add(store, "elsewhere", queue="other", sequence="s")
    assert await listed(store, queue="other") == ["elsewhere"]
    rounds = await run_all(Claimer(store))
    assert [sorted(each) for each in rounds] == [[f"{n}{r}" for n in range(4)] for r in "12"]


@pytest.mark.parametrize("pause", ["retry", "snooze", "requeue", "release", "suspend", "crash"])
async def test_a_job_keeps_its_turn_until_it_ends(store, pause):
    worker = Claimer(store)
    await add(store, *"ab", sequence="s")
    await worker.take(5, lease=1 if pause == "crash" else HOUR)
    if pause in ("retry", "snooze"):
        await worker.settle(["a"], "retry", delay=HOUR, refund=pause == "snooze")
        assert await worker.take(5) == []
        assert await store.change(QUEUE, Change("retry", ["b", "a"])) == 1
    elif pause == "suspend":
        await worker.settle(["a"], "suspend", suspension=Suspension({"t": 1}, None, b"1"))
        assert await worker.take(5) == []
        await store.append(QUEUE, [Append("a", "t", "1", b"1")])
    elif pause == "crash":
        await let_pass(store, 1)
    else:
        await worker.settle(["a"], pause)
    assert await run_all(worker) == [["a"], ["b"]]


async def test_a_job_is_due_at_its_own_time_once_it_has_the_turn(store):
    worker = Claimer(store)
    await add(store, "a", sequence="s")
    await add(store, "late", sequence="s", delay=HOUR)
    await add(store, "soon", sequence="s", delay=1)
    await let_pass(store, 1)
    assert await run_all(worker) == [["a"]]
    late = await find(store, "late")
    assert (late.behind_sequence, late.ready_at) == (False, late.enqueued_at + HOUR)
    await store.change(QUEUE, Change("retry", ["late"]))
    assert await run_all(worker) == [["late"], ["soon"]]


async def test_no_batch_and_no_waiter_takes_a_job_before_its_turn(store):
    worker = Claimer(store)
    await add(store, *"ab", sequence="s")
    await worker.take()
    assert await worker.take(5, wanted=["b"], fills=[Fill("t", 0, "", 0, 5)]) == []


async def test_a_failed_job_holds_up_the_rest_and_is_not_pruned(store):
    worker = await failed_first(store, keep=0)
    await let_pass(store, 1)
    assert await store.prune(QUEUE) == 0
    assert await store.add(QUEUE, [job("a", meta=b"2")]) == [False]
    assert await worker.take(5) == []
    assert (await find(store, "a")).blocks_sequence
    assert (await store.inspect(QUEUE)).blocked_sequences == 1
    assert await store.sequences(QUEUE) == [
        SequenceState(name="s", job="a", blocked=True, behind=2)
    ]

    assert await store.change(QUEUE, Change("skip", ["a", "b", "nobody"])) == 1

    skipped = await find(store, "a")
    assert (skipped.state, skipped.blocks_sequence) == ("failed", False)
    await let_pass(store, 1)
    assert await store.prune(QUEUE) == 1


async def test_a_failed_job_holds_up_those_that_come_later(store):
    worker = Claimer(store)
    await add(store, "a", sequence="s")
    await worker.settle(await worker.take(), "fail")
    await add(store, "b", sequence="s")
    assert await worker.take(5) == []


@pytest.mark.parametrize(
    ("actions", "order"),
    [(["retry"], "abc"), (["skip"], "bc"), (["delete"], "bc"), (["skip", "retry"], "bca")],
)
async def test_a_blocked_sequence_goes_on_in_order(store, actions, order):
    worker = await failed_first(store)
    for action in actions:
        assert await store.change(QUEUE, Change(action, ["a"])) == 1
    assert (await store.inspect(QUEUE)).blocked_sequences == 0
    assert await store.sequences(QUEUE) == []
    assert await run_all(worker) == [[id] for id in order]


async def test_jobs_that_leave_before_their_turn_are_passed_by(store):
    await add(store, *"abcd", sequence="s")
    await add(store, "expiring", sequence="s", expires_in=1)
    await add(store, "e", sequence="s")
    assert await store.change(QUEUE, Change("cancel", ["a", "b"])) == 2
    assert await store.change(QUEUE, Change("delete", ["d"])) == 1
    await add(store, "d", sequence="s")
    assert await store.change(QUEUE, Change("retry", ["a"])) == 1
    await let_pass(store, 1)
    assert await run_all(Claimer(store)) == [["c"], ["e"], ["d"], ["a"]]
    assert (await store.inspect(QUEUE)).behind_sequence == 0


async def test_a_sequence_is_listed_in_its_order(store):
    worker, ids = Claimer(store), [f"j{n}" for n in (5, 3, 9, 1, 7, 2)]
    await store.add(QUEUE, [job(id, sequence="s", delay=0) for id in ids])
    await add(store, "x", "y", sequence="other")
    await add(store, "plain", delay=HOUR)
    await worker.settle(await worker.take(5))

    assert await listed(store, "completed", sequence="s") == ids[:1]
    assert await listed(store, sequence="s") == ids[1:2]
    for limit in (1, 3, 100):
        assert await listed(store, "scheduled", sequence="s", limit=limit) == ids[2:]
        assert (
            await listed(store, "scheduled", sequence="s", limit=limit, reverse=True) == ids[:1:-1]
        )
    assert await store.sequences(QUEUE, names=["nobody", "s"]) == [
        SequenceState(name="s", job=ids[1], blocked=False, behind=4)
    ]


async def test_blocked_sequences_come_longest_blocked_first(store):
    worker = Claimer(store)
    for name in "bca":
        await add(store, name, sequence=name)
        await worker.settle(await worker.take(), "fail")
        await let_pass(store, 1)
    assert [each.name for each in await store.sequences(QUEUE, limit=2)] == ["b", "c"]


@pytest.mark.parametrize("first", ["failed", "active"])
async def test_a_copy_keeps_the_order_and_the_blockage(store, first):
    worker = Claimer(store)
    await add(store, "done", *"cab", sequence="s")
    await worker.settle(await worker.take())
    await worker.take()
    if first == "failed":
        await worker.settle(["c"], "fail")
    copies = await store.export(QUEUE, ["done", *"cab"])
    for _ in range(2):
        assert await store.restore("copy", copies) == [True] * 4

    there = Claimer(store, queue="copy")
    if first == "failed":
        assert await there.take(5) == []
        await store.change("copy", Change("retry", ["c"]))
    assert await run_all(there) == [["c"], ["a"], ["b"]]
