"""Signals and reads cost what the watched jobs do, and nothing for the others."""

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead
from asyncqueue.stores.contract.records import Failure, Notification, Suspension
from asyncqueue.stores.contract.store import BATCH_BYTES
from tests.stores.contract.driver import QUEUE, Claimer, add
from tests.stores.contract.test_signals import Ear
from tests.support import eventually


async def watching(store, *ids, results=False):
    ear = Ear(store)
    await ear.hears(Notification.RESET)
    await store.find(QUEUE, ids, bodies=False, results=results, watch=True)
    return ear


def named(ear):
    return {id for signal, ids in ear.heard if signal is Notification.CHANGED for id in ids}


async def test_only_watched_jobs_are_signalled_and_awaited_ones_only_at_their_end(store):
    worker = Claimer(store)
    await add(store, "unwatched", "awaited", "watched")
    await store.find(QUEUE, ["unwatched"], bodies=False)
    await store.find(QUEUE, ["awaited"], bodies=False, results=True, watch=True)
    ear = await watching(store, "watched")

    await worker.take(2)
    await store.progress(QUEUE, "awaited", worker.tokens["awaited"], b"1")
    await worker.settle(["unwatched"])
    await worker.settle(["awaited"], "retry")
    assert await worker.take(2) == ["watched", "awaited"]
    await eventually(lambda: named(ear))
    assert named(ear) == {"watched"}

    await worker.settle(["awaited"])
    await eventually(lambda: "awaited" in named(ear))


async def test_every_end_of_an_awaited_job_is_signalled(store):
    worker = Claimer(store)
    ids = ["failed", "cancelled", "deleted"]
    await add(store, *ids)
    await add(store, "expired", delay=60_000, expires_in=300)
    ear = await watching(store, *ids, "expired", results=True)
    await worker.settle(await worker.take(), "fail")
    await store.change(QUEUE, Change("cancel", ["cancelled"]))
    await store.change(QUEUE, Change("delete", ["deleted"]))

    async def all_heard():
        await store.prune(QUEUE)
        return named(ear) == {*ids, "expired"}

    await eventually(all_heard)


async def test_awaiting_a_job_takes_nothing_from_those_who_watch_all_of_it(store):
    worker = Claimer(store)
    await add(store, "first", "second")
    await store.find(QUEUE, ["first"], bodies=False, results=True, watch=True)
    ear = await watching(store, "first", "second")
    await store.find(QUEUE, ["second"], bodies=False, results=True, watch=True)
    await worker.take(2)
    await eventually(lambda: named(ear), {"first", "second"})


async def test_a_watcher_hears_of_an_entry_for_a_suspended_job(store):
    worker = Claimer(store)
    await add(store, "job")
    await worker.settle(await worker.take(), "suspend", suspension=Suspension({"t": 5}, None, b"1"))
    ear = await watching(store, "job")
    await store.append(QUEUE, [Append("job", "t", "a", b"1")])
    await ear.hears(Notification.CHANGED, job="job")


async def test_results_are_read_without_payloads_however_large_either_is(store):
    worker, ids = Claimer(store), ["a", "b", "c"]
    bodies = {id: b'"%s"' % (id.encode() * (BATCH_BYTES // 2)) for id in ids}
    await add(store, "small")
    await worker.settle(await worker.take(), "retry", error=Failure("First", ""))
    await worker.settle(await worker.take(), result=b"1", error=Failure("Second", ""))
    for id in ids:
        await add(store, id, payload=bodies[id])
        await worker.settle(await worker.take(), result=bodies[id])

    asked = ["c", "small", "nobody", "a", "b", "c"]
    c, small, nobody, *rest = await store.find(QUEUE, asked, bodies=False, results=True)
    assert nobody is None
    assert (small.payload, small.result, [e.type for e in small.errors]) == (b"", b"1", ["Second"])
    assert all((each.payload, each.result) == (b"", bodies[each.id]) for each in (c, *rest))
    assert [each.id for each in rest] == ["a", "b", "c"]
    whole = await store.find(QUEUE, ids, bodies=True)
    assert all(each.payload == each.result == bodies[each.id] for each in whole)


async def test_a_reader_of_a_journal_hears_of_entries_and_of_the_end(store):
    worker = Claimer(store)
    await add(store, "awaited", "job")
    await worker.take(2)
    ear = await watching(store, "awaited", results=True)
    await store.read_journal(QUEUE, [JournalRead("job", "t")], watch=True)

    await store.append(
        QUEUE, [Append(id, "t", "a", b"1", worker.tokens[id]) for id in worker.tokens]
    )
    await eventually(lambda: named(ear))
    assert named(ear) == {"job"}

    ear.heard.clear()
    await worker.settle(["job"])
    await ear.hears(Notification.CHANGED, job="job")
