"""A job's journal takes each entry once, and a suspended job wakes when it has what it wants."""

import asyncio

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import Append, JournalRead, Trim
from asyncqueue.stores.contract.records import Suspension
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES, FAR_FUTURE
from asyncqueue.values.limits import Limit, Limits
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, add, find, job, let_pass, listed
from tests.stores.contract.test_signals import LOOK, idle


def entry(id, job="job", topic="t", data=b"1", **fields):
    return Append(job, topic, id, data, **fields)


async def append(store, *appends):
    return await store.append(QUEUE, appends)


async def page(store, job="job", topic="t", start=0):
    _, [found] = await store.read_journal(QUEUE, [JournalRead(job, topic, start)])
    return found


async def ids(store, **where):
    return [each.id for each in (await page(store, **where)).entries]


async def suspend(worker, id="job", until=None, **wants):
    wait = Suspension(wants, until, b'"why"')
    return await worker.settle([id], "suspend", suspension=wait, refund=True)


async def test_entries_keep_their_order_and_topics_and_jobs_stay_apart(store):
    await add(store, "job", "job ")
    before = (await store.inspect(QUEUE)).now
    odd = 'é "a",\\ ' + "x" * 246
    first = [entry("b", data='"é"'.encode()), entry("a", data=b""), entry("b", topic="T")]
    assert await append(store, *first, entry("b", job="job ")) == ["added"] * 4
    assert await append(store, entry(odd), entry(odd, topic=odd)) == ["added"] * 2

    reads = [
        JournalRead("job", "t"),
        JournalRead("job", "t", 2),
        JournalRead("job", "t", 9),
        JournalRead("job", odd),
        JournalRead("job", "none"),
        JournalRead("nobody", "t"),
    ]
    now, pages = await store.read_journal(QUEUE, reads)
    assert [([e.id for e in each.entries], each.total) for each in pages] == [
        (["b", "a", odd], 3),
        ([odd], 3),
        ([], 3),
        ([odd], 1),
        ([], 0),
        ([], 0),
    ]
    assert [each.data for each in pages[0].entries] == ['"é"'.encode(), b"", b"1"]
    assert all(before <= each.at <= now for each in pages[0].entries)
    assert (await store.read_journal("unknown", reads[:1]))[1][0].total == 0


async def test_an_append_is_refused_for_the_first_reason_that_applies(store):
    worker = Claimer(store)
    await add(store, "job")
    await worker.take()
    token = worker.tokens["job"]
    assert await append(
        store,
        entry("a", job="nobody", token="w9:9"),
        entry("a", token=token),
        entry("a", token="w9:9"),
        entry("a", data=b"2", limit=1),
        entry("b", limit=1),
        entry("b", limit=2),
    ) == ["missing", "added", "unlocked", "repeated", "full", "added"]

    await worker.settle(["job"], "fail")
    assert await append(
        store,
        entry("c", token=token),
        entry("a"),
        entry("c", limit=1),
        entry("c", finished_too=True),
    ) == ["unlocked", "repeated", "finished", "added"]
    assert [(e.id, e.data) for e in (await page(store)).entries] == [(id, b"1") for id in "abc"]
    assert await store.append("unknown", [entry("a")]) == ["missing"]
    assert await store.queues() == [QUEUE]


async def test_a_copied_entry_keeps_its_time_and_times_never_fall(store):
    await add(store, "job")
    later = (await store.inspect(QUEUE)).now + HOUR
    await append(store, entry("a", at=1000), entry("b", at=later))
    await append(store, entry("c"), entry("d", at=5))
    assert [each.at for each in (await page(store)).entries] == [1000, later, later, later]


async def test_pages_are_capped_in_entries_and_in_bytes(store):
    await add(store, "job")
    for start in (0, 300):
        await append(store, *(entry(str(n)) for n in range(start, start + 300)))
    assert await ids(store) == [str(n) for n in range(BATCH)]
    assert await ids(store, start=BATCH) == [str(n) for n in range(BATCH, 600)]

    large = b"7" * (BATCH_BYTES * 3 // 4)
    for id in "abc":
        await append(store, entry(id, topic="large", data=large))
    reads = [
        JournalRead("job", "none"),
        JournalRead("job", "large"),
        JournalRead("job", "large", 2),
    ]
    _, [_, first, second] = await store.read_journal(QUEUE, reads)
    assert (first.total, second.total) == (3, 3)
    assert 1 <= len(first.entries) <= len(first.entries + second.entries) <= 2
    assert first.entries[0].data == large


async def test_a_journal_survives_a_retry_and_goes_with_its_job(store):
    worker = Claimer(store)
    for removal in ("delete", "prune", "enqueue again"):
        await add(store, "job", meta=b"1")
        assert await append(store, entry("a")) == ["added"], removal
        await worker.settle(await worker.take(), "fail")
        await store.change(QUEUE, Change("retry", ["job"]))
        assert await ids(store) == ["a"]

        await worker.settle(await worker.take(), keep=0)
        await let_pass(store, 1)
        if removal == "delete":
            await store.change(QUEUE, Change("delete", ["job"]))
        elif removal == "prune":
            assert await store.prune(QUEUE) == 1
        else:
            await add(store, "job", meta=b"2")
        assert (await page(store)).total == 0, removal


async def test_a_suspended_job_holds_nothing_and_says_what_it_waits_for(store):
    worker = Claimer(store)
    await store.set_limits(QUEUE, "declared", Limits(limit=Limit(concurrency=1)))
    await add(store, "job", "other")
    await worker.take()
    await append(store, entry("a"))
    answer = await suspend(worker, t=3, u=1)
    assert answer.wait is None or answer.wait > HOUR // 2

    stored = await find(store, "job", bodies=False)
    assert (stored.state, stored.attempts, stored.worker) == ("scheduled", 0, None)
    assert (stored.waiting_for, stored.ready_at) == (b'"why"', FAR_FUTURE)
    assert stored.topics == {"t": 1, "u": 0}
    [listing], _ = await store.scan(QUEUE, "scheduled")
    assert listing.waiting_for == b'"why"'
    assert (await store.inspect(QUEUE)).suspended == 1
    assert await store.queue_stats(QUEUE, 5) == []
    assert await worker.take(2) == ["other"]


async def test_the_entry_that_a_job_wants_sends_it_to_the_back_and_wakes_a_worker(store):
    worker = Claimer(store)
    await add(store, "job")
    await worker.take()
    await suspend(worker, t=2, u=1)
    ear = await idle(store)
    await append(store, entry("a"), entry("a"), entry("x", topic="unwanted"))
    assert (await find(store, "job")).state == "scheduled"

    await append(store, entry("b"), entry("c"))
    await ear.hears(*LOOK)
    stored = await find(store, "job")
    assert (stored.state, stored.waiting_for, stored.topics) == ("waiting", b"", {})
    assert stored.ready_at <= (await store.inspect(QUEUE)).now

    assert await worker.take(2) == ["job"]
    await suspend(worker, t=9, u=1)
    await add(store, "earlier")
    await append(store, entry("a", topic="u"))
    assert await listed(store) == ["earlier", "job"]
    assert (await store.inspect(QUEUE)).suspended == 0


async def test_a_suspension_ends_at_once_if_it_is_met_and_otherwise_at_its_time(store):
    worker = Claimer(store)
    await add(store, "job")
    await worker.take()
    await append(store, entry("early"))
    await suspend(worker, t=1)
    assert await worker.take() == ["job"]
    await suspend(worker, until=1, t=2)
    assert await worker.take() == ["job"]

    until = (await store.inspect(QUEUE)).now + HOUR
    assert (await suspend(worker, until=until, t=2)).wait <= HOUR
    assert (await find(store, "job")).ready_at == until
    assert await store.change(QUEUE, Change("retry", ["job"])) == 1
    assert await worker.take() == ["job"]

    await suspend(worker, until=(await store.inspect(QUEUE)).now + 50, t=2)
    await let_pass(store, 50)
    assert await worker.take() == ["job"]
    assert (await find(store, "job")).waiting_for == b""
    assert (await store.inspect(QUEUE)).suspended == 0


async def test_cancelling_or_deleting_a_suspended_job_ends_its_wait(store):
    worker = Claimer(store)
    await add(store, "job", "gone")
    for id in await worker.take(2):
        await suspend(worker, id, t=1)
    await store.change(QUEUE, Change("cancel", ["job"]))
    await store.change(QUEUE, Change("delete", ["gone"]))
    assert await append(store, entry("a", finished_too=True)) == ["added"]
    stored = await find(store, "job")
    assert (stored.state, stored.waiting_for) == ("cancelled", b"")
    assert (await store.inspect(QUEUE)).suspended == 0


async def test_an_entry_that_races_with_the_suspension_is_never_missed(store):
    worker = Claimer(store)
    await add(store, "job")
    for count in range(1, 11):
        assert await worker.take() == ["job"]
        both = [suspend(worker, t=count), append(store, entry(str(count)))]
        await asyncio.gather(*both[:: 1 if count % 2 else -1])


async def test_entries_are_ordered_across_a_jobs_topics(store):
    await add(store, "job")
    await append(store, entry("1", topic="u"), entry("2"), entry("3", topic="u"))
    await append(store, entry("4"))
    entries = (await page(store)).entries + (await page(store, topic="u")).entries
    assert [each.id for each in sorted(entries, key=lambda each: each.order)] == [*"1234"]
    assert len({each.order for each in entries}) == 4

    await append(store, Trim("job", "t", None), entry("5", topic="v"))
    await append(store, entry("copied", topic="v", at=1, order=10**6), entry("6"))
    five, copied = (await page(store, topic="v")).entries
    assert max(each.order for each in entries) < five.order < copied.order == 10**6
    assert (await page(store)).entries[0].order > 10**6


async def test_a_page_tells_its_jobs_state(store):
    worker = Claimer(store)
    assert (await page(store)).state is None
    await add(store, "job")
    assert (await page(store)).state == "waiting"
    await worker.settle(await worker.take())
    assert (await page(store)).state == "completed"


async def test_trimming_keeps_positions_and_frees_ids_and_room(store):
    await add(store, "job")
    await append(store, *map(entry, "abcd"))
    assert await append(store, Trim("job", "t", 3), Trim("job", "t", 1)) == ["added"] * 2
    found = await page(store, start=1)
    assert ([each.id for each in found.entries], found.first, found.total) == (["d"], 3, 4)

    again = [entry(id, limit=2) for id in "dab"]
    assert await append(store, *again) == ["repeated", "added", "full"]
    assert await ids(store, start=4) == ["a"]

    await append(store, Trim("job", "t", 9), Trim("job", "new", 5), entry("d"))
    found, new = await page(store), await page(store, topic="new")
    assert ([each.id for each in found.entries], found.first, found.total) == (["d"], 9, 10)
    assert (new.first, new.total) == (5, 5)

    assert await append(store, Trim("job", "t", None), entry("d", data=b"2")) == ["added"] * 2
    await store.prune(QUEUE)
    found = await page(store)
    assert ([each.data for each in found.entries], found.first, found.total) == ([b"2"], 0, 1)


async def test_a_long_topic_is_trimmed_at_once(store):
    await add(store, "job")
    for start in range(0, 2500, 500):
        await append(store, *(entry(str(n)) for n in range(start, start + 500)))
    await append(store, Trim("job", "t", 2499))
    assert await append(store, entry("0"), entry("2498")) == ["added"] * 2
    for _ in range(4):
        await store.prune(QUEUE)
    assert await append(store, entry("0"), entry("2498")) == ["repeated"] * 2
    assert await ids(store) == ["2499", "0", "2498"]


async def test_a_trim_needs_its_job_and_its_lock(store):
    await add(store, "job")
    await append(store, entry("a"))
    trims = [Trim("nobody", "t", 1), Trim("job", "t", 1, "w9:9")]
    assert await append(store, *trims) == ["missing", "unlocked"]
    assert await ids(store) == ["a"]


async def test_a_suspension_counts_trimmed_entries(store):
    worker = Claimer(store)
    await add(store, "job")
    await worker.take()
    await append(store, entry("a"), Trim("job", "t", 1))
    await suspend(worker, t=2)
    await append(store, entry("b"))
    assert await worker.take() == ["job"]


async def test_an_entry_in_one_topic_closes_another_until_that_topic_is_removed(store):
    await add(store, "job")
    first, second = (entry(id, unless="closed") for id in "ab")
    answers = await append(store, first, entry("x", topic="closed"), first, second)
    assert answers == ["added", "added", "repeated", "finished"]
    assert await append(store, Trim("job", "closed", None), second) == ["added"] * 2


async def test_an_append_may_start_its_job(store):
    ear = await idle(store)
    starts = [entry(id, start=job("job", meta=b'"%s"' % id.encode())) for id in "ab"]
    assert await append(store, *starts) == ["added"] * 2
    await ear.hears(*LOOK)
    assert await append(store, *starts, entry("c", start=job("job", task="other"))) == [
        "repeated",
        "repeated",
        "conflict",
    ]
    assert (await ids(store), (await find(store, "job")).meta) == (["a", "b"], b'"a"')

    worker = Claimer(store)
    await worker.settle(await worker.take(5), keep=HOUR)
    assert await append(store, entry("d", start=job("job", meta=b"4"))) == ["finished"]
