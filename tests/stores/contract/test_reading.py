"""Listings, counts and history."""

import pytest

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import Failure
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import STATES
from tests.stores.contract.driver import HOUR, LIVE, QUEUE, Claimer, add, find, job, let_pass
from tests.stores.contract.driver import listed as listing


async def fill(store, state, ids):
    """Put jobs in a state, all within one verb and so at the same instant."""
    await add(store, *ids, delay=HOUR if state == "scheduled" else 0)
    worker = Claimer(store, f"w{ids[0]}")
    if state == "cancelled":
        await store.change(QUEUE, Change("cancel", ids))
    elif state not in ("scheduled", "waiting"):
        await worker.take(len(ids))
        if state != "active":
            await worker.settle(ids, "complete" if state == "completed" else "fail")


@pytest.mark.parametrize("state", STATES)
async def test_pages_cover_a_state_once_oldest_first_and_backwards(store, state):
    older, newer = [f"z{n}" for n in range(7)], [f"a{n}" for n in range(6)]
    await fill(store, state, older)
    await let_pass(store, 1)
    await fill(store, state, newer)

    whole = await listing(store, state)

    assert (sorted(whole[:7]), sorted(whole[7:])) == (older, newer)
    assert await listing(store, state, limit=3) == whole
    assert await listing(store, state, limit=3, reverse=True) == whole[::-1]


@pytest.mark.parametrize("state", STATES)
async def test_a_cursor_outlives_the_jobs_before_it(store, state):
    await fill(store, state, [f"j{n}" for n in range(9)])
    whole = await listing(store, state)
    page, cursor = await store.scan(QUEUE, state, limit=4)
    assert cursor.isascii()
    assert cursor.isprintable()

    await store.change(QUEUE, Change("delete", [job.id for job in page] + [whole[5]]))

    page, _ = await store.scan(QUEUE, state, cursor=cursor)
    assert [job.id for job in page] == [whole[4], *whole[6:]]


async def test_waiting_jobs_are_paged_across_lanes_by_falling_priority(store):
    lanes = [(priority, group) for group in ["", "é", "a:b"] for priority in (0, 100, -100, 9, -9)]
    jobs = [job(f"{p}/{g}/{n}", priority=p, group=g) for n in range(3) for p, g in lanes]
    await store.add(QUEUE, jobs)

    ids = await listing(store, limit=4)

    assert [int(id.split("/")[0]) for id in ids] == sorted((j.priority for j in jobs), reverse=True)
    for priority, group in lanes:
        assert [id[-1] for id in ids if id.startswith(f"{priority}/{group}/")] == ["0", "1", "2"]
    assert await listing(store, limit=4, reverse=True) == ids[::-1]


async def test_a_listing_by_task_finds_rare_jobs_in_a_long_queue(store):
    await add(store, "first", task="rare")
    await add(store, *range(600), task="Rare")
    await add(store, "last", task="rare")
    assert await listing(store, task="rare", limit=50) == ["first", "last"]


@pytest.mark.parametrize("state", ["waiting", "failed"])
async def test_a_malformed_cursor_is_refused(store, state):
    for cursor in ["nonsense", "é", "1:2:3:4:5:x"]:
        with pytest.raises(ConfigurationError):
            await store.scan(QUEUE, state, cursor=cursor)


async def test_reading_an_unknown_queue_does_not_create_it(store):
    state = await store.inspect(QUEUE)
    assert state.counts == dict.fromkeys(STATES, 0)
    assert (state.paused, state.oldest_ready_at, state.workers) == (False, None, [])
    assert await find(store, "job") is None
    assert await listing(store) == await store.queue_stats(QUEUE, 60) == []
    assert await store.prune(QUEUE) == await store.change(QUEUE, Change("delete", ["job"])) == 0
    assert await store.queues() == []


async def test_a_job_a_worker_or_a_setting_makes_a_queue_known(store):
    await add(store, "job", queue="job")
    await Claimer(store, queue="worker").exchange(presence=LIVE)
    await store.set_paused("paused", True)
    await store.set_limits("limited", "declared", Limits())
    assert sorted(await store.queues()) == ["job", "limited", "paused", "worker"]


async def test_the_oldest_waiting_job_is_found_in_any_lane(store):
    await add(store, "old", priority=-5, group="g")
    await let_pass(store, 1)
    await add(store, "new", priority=5)
    assert (await store.inspect(QUEUE)).oldest_ready_at == (await find(store, "old")).ready_at


async def test_history_counts_how_attempts_ended_and_how_long_they_waited(store):
    worker = Claimer(store)
    await add(store, *"abcdef")
    await worker.take(6)
    await worker.exchange(
        worker.outcome("a", waited=1500),
        worker.outcome("b", "fail", waited=250, error=Failure("E", "m")),
        worker.outcome("c", "retry", delay=HOUR),
        worker.outcome("d", "requeue"),
        worker.outcome("e", "retry", refund=True),
        worker.outcome("f", "release", refund=True),
    )
    await worker.replay()

    (sample,) = await store.queue_stats(QUEUE, 60)

    assert (sample.completed, sample.failed, sample.retried, sample.waited) == (1, 1, 2, 1.75)
    assert (sample.at.second, sample.at.utcoffset().total_seconds()) == (0, 0)


async def test_a_sound_store_passes_its_own_checks_and_migrates_to_where_it_is(store):
    await add(store, "job")
    findings = await store.diagnose()
    assert findings
    assert [finding for finding in findings if finding.level == "error"] == []
    assert await store.migrate() == await store.migrate() >= 1
    assert await listing(store) == ["job"]
