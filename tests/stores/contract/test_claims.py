"""What a claim takes, and what it tells the worker about the next one."""

import asyncio

import pytest

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Failure, Presence
from asyncqueue.stores.contract.store import BATCH, LOCK_EXPIRED, MAX_ERRORS
from asyncqueue.values.limits import Limit, Limits
from tests.stores.contract.driver import HOUR, LIVE, QUEUE, Claimer, add, find, job, let_pass
from tests.support import eventually

MINUTE = 60_000


async def limit(store, **limits):
    await store.set_limits(QUEUE, "declared", Limits(**limits))


async def test_a_claimed_job_carries_what_was_added(store):
    payload, meta = '{"é":"\\u0000😀","n":9223372036854775807}'.encode(), b'{"a":[]}'
    new = job("a:b", task="tâche", payload=payload, meta=meta, priority=-7, group="g h")
    before = (await store.inspect(QUEUE)).now
    await store.add(QUEUE, [new])

    claim = await Claimer(store).exchange(count=1)

    (got,) = claim.jobs
    assert (got.id, got.task, got.payload, got.meta) == ("a:b", "tâche", payload, meta)
    assert (got.attempt, got.priority, got.group, got.note) == (1, -7, "g h", "")
    assert before <= got.enqueued_at == got.ready_at <= claim.now
    stored = await find(store, "a:b")
    assert (stored.started_at, stored.finished_at, stored.worker) == (claim.now, None, "w1")


async def test_lanes_take_turns_in_the_order_they_joined(store):
    await add(store, "b1", "b2", "b3", group="b")
    await add(store, "n1", "n2")
    await add(store, "a1", group="a")
    worker = Claimer(store)
    assert await worker.take(2) == ["b1", "n1"]
    await add(store, "c1", group="c")
    assert await worker.take(9) == ["a1", "b2", "n2", "c1", "b3"]


async def test_concurrent_claimers_never_share_a_job(store):
    await add(store, *range(200))

    async def drain(worker):
        taken = []
        while (claim := await worker.exchange(count=7)).jobs or claim.more:
            taken += [job.id for job in claim.jobs]
        return taken

    shares = await asyncio.gather(*(drain(Claimer(store, f"w{n}")) for n in range(6)))
    assert sorted(int(id) for share in shares for id in share) == list(range(200))


async def test_concurrent_claimers_share_one_limit(store):
    await limit(store, limit=Limit(concurrency=5), group_limit=Limit(concurrency=2))
    for group in "abcd":
        await add(store, *(f"{group}{n}" for n in range(9)), group=group)

    shares = await asyncio.gather(*(Claimer(store, f"w{n}").take(3) for n in range(8)))

    groups = [id[0] for share in shares for id in share]
    assert len(groups) == 5
    assert max(map(groups.count, "abcd")) <= 2


async def test_a_full_batch_goes_through_every_verb(store):
    worker = Claimer(store)
    await add(store, *range(BATCH))
    ids = await worker.take(BATCH)
    assert ids == [str(number) for number in range(BATCH)]
    assert await store.extend(QUEUE, list(worker.tokens.items()), HOUR) == []
    await worker.settle(ids, "fail", error=Failure("E", "m"))
    assert all(await store.find(QUEUE, ids, bodies=True))
    assert await store.change(QUEUE, Change("retry", ids)) == BATCH
    assert await store.change(QUEUE, Change("delete", ids)) == BATCH


@pytest.mark.slow
async def test_more_due_jobs_than_a_batch_all_arrive_in_order(store):
    total = 2 * BATCH + 100
    await add(store, *range(total), delay=1)
    await let_pass(store, 1)
    worker, taken = Claimer(store), []
    while True:
        claim = await worker.exchange(count=BATCH)
        taken += [int(job.id) for job in claim.jobs]
        if not claim.more and claim.wait > MINUTE:
            break
    assert taken == list(range(total))


async def test_due_jobs_line_up_by_due_time_then_by_arrival(store):
    at = (await store.inspect(QUEUE)).now + 500
    await store.add(QUEUE, [job("late", at=at + 1), *(job(id, at=at) for id in "zay")])
    scheduled = (await store.inspect(QUEUE)).counts["scheduled"]
    await let_pass(store, 501)
    # On a machine so slow that the times had passed before the add, they count as now.
    expected = ["z", "a", "y", "late"] if scheduled == 4 else ["late", "z", "a", "y"]
    assert await Claimer(store).take(4) == expected


async def test_an_idle_queue_gives_no_reason_to_look_again(store):
    claim = await Claimer(store).exchange(count=1)
    assert (claim.jobs, claim.more, claim.backlog, claim.wait) == ([], False, False, None)


async def test_the_wait_is_for_the_next_due_job_or_expiring_lock(store):
    worker = Claimer(store)
    await add(store, "later", delay=HOUR)
    claim = await worker.exchange(count=1)
    assert claim.now + claim.wait == (await find(store, "later")).ready_at

    await add(store, "now")
    locked = await Claimer(store, "other").exchange(count=1, lease=10 * MINUTE)
    claim = await worker.exchange(count=1)
    assert 0 <= claim.now + claim.wait - (locked.now + 10 * MINUTE) <= 1


@pytest.mark.parametrize("scope", ["limit", "group_limit"])
async def test_a_spent_rate_holds_jobs_back_and_says_for_how_long(store, scope):
    await limit(store, **{scope: Limit(rate="2/10min")})
    await add(store, *"abc", group="g")
    worker = Claimer(store)
    first = await worker.exchange(count=9)

    claim = await worker.exchange(worker.outcome("a"), worker.outcome("b"), count=9)

    assert (claim.jobs, claim.more, claim.backlog) == ([], False, True)
    assert 0 <= claim.now + claim.wait - (first.now + 10 * MINUTE) <= 51
    assert (await find(store, "c")).attempts == 0


@pytest.mark.parametrize("scope", ["limit", "group_limit"])
async def test_no_window_of_a_rate_holds_more_starts_than_its_count(store, scope):
    await limit(store, **{scope: Limit(rate="5/100ms")})
    await add(store, *range(22), group="g")
    worker, starts = Claimer(store), []

    async def started():
        claim = await worker.exchange(count=2)
        starts.extend([claim.now] * len(claim.jobs))
        return len(starts)

    await eventually(started, 22, interval=0.007)
    assert min(later - start for start, later in zip(starts, starts[5:], strict=False)) >= 100


async def test_many_blocked_groups_do_not_hide_an_open_one(store):
    await limit(store, group_limit=Limit(concurrency=1))
    await store.add(QUEUE, [job(str(n), group=f"g{n % 200}") for n in range(400)])
    worker = Claimer(store)
    assert len(await worker.take(400)) == 200
    await add(store, "open", group="fresh", priority=-1)

    taken = []
    for _ in range(5):
        taken += await worker.take(5)
    assert taken == ["open"]


async def test_an_expired_lock_is_taken_over_and_its_token_is_dead(store):
    first, second = Claimer(store, "first"), Claimer(store, "second")
    await add(store, "job", "next")
    await first.take(lease=1)
    await let_pass(store, 1)

    (taken,) = (await second.exchange(count=1)).jobs

    assert (taken.id, taken.attempt) == ("job", 2)
    before = await find(store, "job")
    assert [(e.attempt, e.type) for e in before.errors] == [(1, LOCK_EXPIRED.type)]
    lock = ("job", first.tokens["job"])
    assert await store.extend(QUEUE, [lock], HOUR) == [lock]
    assert not await store.progress(QUEUE, *lock, b"{}")
    for verdict in ["complete", "fail", "retry", "requeue", "release"]:
        assert (await first.exchange(first.outcome("job", verdict))).rejected == ["job"]
    assert await find(store, "job") == before


async def test_released_and_expired_jobs_return_to_the_front_in_order(store):
    worker = Claimer(store)
    await add(store, *"zaybx")
    await worker.take(3)
    await worker.settle("ayz", "release")
    assert await worker.take(4, lease=1) == list("ayzb")
    await let_pass(store, 1)
    assert await worker.take(9) == list("ayzbx")


async def test_a_replay_renews_the_leases_of_its_jobs(store):
    worker = Claimer(store)
    await add(store, "job", "next")
    first = await worker.exchange(count=1, lease=1)

    assert (await worker.replay(lease=HOUR)).jobs == first.jobs
    await let_pass(store, 1)

    claim = await Claimer(store, "other").exchange(count=5, lease=HOUR)
    assert [job.id for job in claim.jobs] == ["next"]
    assert claim.wait > 2 * MINUTE


async def test_a_job_keeps_its_latest_errors(store):
    worker = Claimer(store)
    await add(store, "job")
    for attempt in range(1, MAX_ERRORS + 4):
        await worker.take()
        await worker.settle(["job"], "retry", error=Failure("E", f'"é" {attempt}', "a\n\\b"))

    errors = (await find(store, "job")).errors

    assert [(e.attempt, e.message, e.traceback) for e in errors] == [
        (attempt, f'"é" {attempt}', "a\n\\b") for attempt in range(4, MAX_ERRORS + 4)
    ]
    brief = await find(store, "job", bodies=False)
    assert (brief.errors, brief.payload) == (errors[-1:], b"")


async def test_a_worker_is_live_from_its_heartbeat_until_it_leaves_or_goes_quiet(store):
    async def live():
        return {worker.id: worker.info for worker in (await store.inspect(QUEUE)).workers}

    first, second = Claimer(store, "first"), Claimer(store, "second")
    claims = [await worker.exchange(presence=LIVE) for worker in (first, second, first)]
    assert [(claim.joined, claim.peers) for claim in claims] == [(True, 1), (True, 2), (False, 2)]
    assert await live() == {"first": LIVE.info, "second": LIVE.info}

    await first.exchange(leaving=True)
    await second.exchange(presence=Presence(b"{}", 1))
    await let_pass(store, 1)

    assert await live() == {}
    assert (await second.exchange(presence=LIVE)).joined


async def test_a_heartbeat_reports_expired_jobs_and_pruning_takes_a_batch_at_a_time(store):
    worker = Claimer(store)
    await add(store, *range(7))
    ids = await worker.take(7)
    await worker.settle(ids[:1], keep=None)
    await worker.settle(ids[1:2], keep=HOUR)
    assert not (await worker.exchange(presence=LIVE)).prunable
    await worker.settle(ids[2:], keep=1)
    await let_pass(store, 1)
    assert (await worker.exchange(presence=LIVE)).prunable

    assert [await store.prune(QUEUE, 2) for _ in range(4)] == [2, 2, 1, 0]

    assert (await store.inspect(QUEUE)).counts["completed"] == 2


async def test_an_exchange_can_take_over_the_job_whose_late_completion_it_rejects(store):
    late, dead = Claimer(store, "late"), Claimer(store, "dead")
    await add(store, "urgent", priority=5)
    for worker in (late, dead):
        assert await worker.take(lease=1) == ["urgent"]
        await let_pass(store, 1)

    claim = await late.exchange(late.outcome("urgent"), count=1)

    assert claim.rejected == ["urgent"]
    assert [(job.id, job.priority, job.attempt) for job in claim.jobs] == [("urgent", 5, 3)]
