"""However a job with a callback ends, the same step leaves an ending in the outbox."""

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Failure, Key
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES, EXPIRED
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, add, job, let_pass
from tests.stores.contract.test_signals import LOOK, idle

PARENT, OTHER = '"é"'.encode(), b'{"a":2}'
ERROR = Failure("E", "it broke", "line 1\nline 2")


async def delivered(store):
    endings = await store.endings(QUEUE)
    await store.acknowledge(QUEUE, [each.id for each in endings])
    return [(each.job, each.state, each.callback, each.result, each.error) for each in endings]


async def test_each_kind_of_end_reaches_the_callback(store):
    worker = Claimer(store)
    await add(store, "done", "failed", "cancelled", "deleted", callback=PARENT)
    await add(store, "plain")
    assert await store.queues_with_callbacks() == [QUEUE]
    await worker.take(5)
    assert not (await worker.settle(["plain"])).outbox
    assert not (await worker.settle(["cancelled"], "retry", delay=HOUR, error=ERROR)).outbox
    assert await store.endings(QUEUE) == []

    assert (await worker.settle(["done"], result=b"[1]", keep=0)).outbox
    await worker.replay()
    await worker.settle(["failed"], "fail", error=ERROR)
    await store.change(QUEUE, Change("cancel", ["cancelled"]))
    await store.change(QUEUE, Change("delete", ["deleted"]))
    await let_pass(store, 1)
    assert await store.prune(QUEUE) == 1

    assert (await worker.exchange()).outbox
    assert await delivered(store) == [
        ("done", "completed", PARENT, b"[1]", None),
        ("failed", "failed", PARENT, b"", ERROR),
        ("cancelled", "cancelled", PARENT, b"", ERROR),
        ("deleted", "deleted", PARENT, b"", None),
    ]
    assert not (await worker.exchange()).outbox


async def test_a_callback_hears_of_an_expiry_and_passes_to_a_superseding_job(store):
    worker = Claimer(store)
    await add(store, "late", callback=PARENT, delay=HOUR, expires_in=1)
    await let_pass(store, 1)
    await store.prune(QUEUE)
    assert await delivered(store) == [("late", "cancelled", PARENT, b"", EXPIRED)]

    await add(store, "old", callback=PARENT, key=Key("k"))
    await worker.settle(await worker.take(), "retry", delay=HOUR)
    await add(store, "new", key=Key("k"))
    assert await delivered(store) == []
    await worker.settle(await worker.take(), result=b"7")
    await store.change(QUEUE, Change("delete", ["old"]))
    assert await delivered(store) == [("new", "completed", PARENT, b"7", None)]


async def test_a_callback_is_kept_once_and_hears_of_every_end(store):
    worker = Claimer(store)
    await add(store, "job", callback=PARENT)
    await store.add_callbacks(QUEUE, [("job", PARENT), ("job", OTHER), ("job", OTHER)])
    for end in ("failed", "completed", "deleted"):
        await store.change(QUEUE, Change("retry", ["job"]))
        if end == "deleted":
            await store.change(QUEUE, Change("delete", ["job"]))
        else:
            await worker.settle(await worker.take(), "fail" if end == "failed" else "complete")
        found = [(state, callback) for _, state, callback, *_ in await delivered(store)]
        assert sorted(found) == [(end, PARENT), (end, OTHER)]


async def test_a_callback_on_a_finished_or_missing_job_is_answered_at_once(store):
    worker = Claimer(store)
    await add(store, "done", "failed")
    await worker.take(2)
    await worker.settle(["done"], result=b"7")
    await worker.settle(["failed"], "fail", error=ERROR)
    ear = await idle(store)
    for _ in range(2):
        await store.add_callbacks(QUEUE, [(id, PARENT) for id in ("done", "failed", "nobody")])
        assert await delivered(store) == [
            ("done", "completed", PARENT, b"7", None),
            ("failed", "failed", PARENT, b"", ERROR),
            ("nobody", "deleted", PARENT, b"", None),
        ]
    await ear.hears(*LOOK)

    await store.add_callbacks("unknown", [("nobody", PARENT)])
    assert len(await store.endings("unknown")) == 1
    assert {QUEUE, "unknown"} <= set(await store.queues_with_callbacks())


async def test_an_enqueues_callback_goes_to_the_job_that_has_its_id_or_that_it_joins(store):
    worker = Claimer(store)
    await add(store, "taken", meta=b"1")
    await add(store, "pending", key=Key("k"))
    again = [
        job("taken", meta=b"2", callback=PARENT),
        job("merged", key=Key("k"), callback=OTHER),
        job("twice", meta=b"1"),
        job("twice", meta=b"2", callback=PARENT),
    ]
    assert await store.add(QUEUE, again) == [False, "pending", True, False]
    await worker.settle(await worker.take(5))
    expected = [("pending", OTHER), ("taken", PARENT), ("twice", PARENT)]
    assert sorted((id, callback) for id, _, callback, *_ in await delivered(store)) == expected

    assert await store.add(QUEUE, again) == [False, "pending", True, False]
    assert sorted((id, callback) for id, _, callback, *_ in await delivered(store)) == expected


async def test_an_ending_stays_until_acknowledged_and_its_id_serves_once(store):
    await store.add_callbacks(QUEUE, [("a", PARENT), ("b", PARENT)])
    first, second = await store.endings(QUEUE)
    assert await store.endings(QUEUE) == [first, second]
    await store.acknowledge(QUEUE, [second.id])
    assert await store.endings(QUEUE) == [first]
    await store.acknowledge(QUEUE, [first.id])

    await store.add_callbacks(QUEUE, [("c", PARENT), ("d", PARENT)])
    await store.acknowledge(QUEUE, [first.id, second.id])
    assert [each.job for each in await store.endings(QUEUE)] == ["c", "d"]


async def test_endings_come_a_batch_at_a_time(store):
    for start in (0, 300):
        await store.add_callbacks(QUEUE, [(str(n), PARENT) for n in range(start, start + 300)])
    assert [id for id, *_ in await delivered(store)] == [str(n) for n in range(BATCH)]
    assert len(await delivered(store)) == 100

    worker, large = Claimer(store), b"7" * (BATCH_BYTES * 3 // 4)
    await add(store, *"abc", callback=PARENT)
    for id in await worker.take(3):
        await worker.settle([id], result=large)
    first = await delivered(store)
    assert 1 <= len(first) <= 2
    assert first[0] == ("a", "completed", PARENT, large, None)
