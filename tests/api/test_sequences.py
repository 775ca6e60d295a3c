"""Sequences, through the public interface: their order holds through every operation."""

import asyncio
import random
from datetime import UTC, datetime, timedelta

import pytest
from structlog.testing import capture_logs

from asyncqueue import (
    App,
    ConfigurationError,
    Cron,
    Fail,
    JobInfo,
    Retry,
    SequenceInfo,
    Snooze,
    WaitingFor,
    Worker,
)
from asyncqueue.api.app import state_of
from asyncqueue.stores.contract.changes import Change
from asyncqueue.workflows import gather, sleep, step
from tests.support import eventually
from tests.support.jobs import HOUR, ONCE, WAIT, Gate, counts, drain, recorder, skip_ahead

on_memory = pytest.mark.stores("memory")


def ledger_of(app, broken=(), **options):
    """A task that notes its entries, and fails for those that are in `broken`."""
    posted = []

    @app.task(name="post", **options)
    async def post(entry: int) -> None:
        if entry in broken:
            raise Fail("bad entry")
        posted.append(entry)

    return post.options(sequence="acct"), posted


async def test_jobs_of_a_sequence_run_in_order_through_retries_snoozes_and_priorities(app):
    rng, posted, running = random.Random(7), {name: [] for name in "abc"}, set()

    @app.task(retry=Retry(attempts=50, base=0.001, cap=0.005))
    async def post(account: str, entry: int) -> None:
        if account in running:
            raise Fail("two at once")
        running.add(account)
        await asyncio.sleep(0)
        running.remove(account)
        if rng.random() < 0.2:
            raise rng.choice([OSError(), Snooze(0.001)])
        posted[account].append(entry)

    jobs = await app.enqueue_many(
        post.options(sequence=name, priority=rng.randrange(3), group=rng.choice("gh")).call(name, n)
        for n in range(12)
        for name in posted
    )
    async with Worker(app, log_jobs=False), Worker(app, log_jobs=False):
        await asyncio.gather(*(job.result(WAIT) for job in jobs))
    assert posted == {name: list(range(12)) for name in "abc"}


@pytest.mark.parametrize("way_out", ["retry", "retry_failed", "skip", "delete", "purge"])
@pytest.mark.stores("memory", "redis")
async def test_a_failed_job_holds_up_its_sequence_until_someone_deals_with_it(app, way_out):
    broken, queue = {1}, app.queue()
    post, posted = ledger_of(app, broken)
    _, failed, behind, _ = await app.enqueue_many(post.call(n) for n in range(4))
    await post.options(sequence="other").enqueue(9)
    await drain(app)

    assert sorted(posted) == [0, 9]
    state = SequenceInfo(name="acct", job=failed.id, blocked=True, behind=2)
    assert [await queue.sequence("acct")] == await queue.blocked_sequences() == [state]
    assert await queue.sequence("other") is None
    info = await queue.info()
    assert (info.behind_sequence, info.blocked_sequences) == (2, 1)
    assert (await failed.info()).blocks_sequence
    assert (await behind.info()).waiting_for == WaitingFor(kind="sequence", name="acct")
    assert not await behind.retry() and not await behind.skip()

    broken.clear()
    posted.clear()
    bulk = {"retry_failed": queue.retry_failed, "purge": lambda: queue.purge("failed")}
    assert await (bulk.get(way_out) or getattr(failed, way_out))()
    await drain(app)
    assert posted == ([1, 2, 3] if way_out.startswith("retry") else [2, 3])
    assert await queue.blocked_sequences() == []


@on_memory
async def test_a_skipped_job_is_retried_only_by_its_id_and_then_joins_at_the_back(app):
    broken = {0}
    post, posted = ledger_of(app, broken)
    failed, _ = await app.enqueue_many(post.call(n) for n in range(2))
    await drain(app)
    assert [finding.level for finding in await app.diagnose() if finding.check == "sequences"] == [
        "warning"
    ]
    assert await failed.skip() and not await failed.skip()
    broken.clear()

    with capture_logs() as lines:
        assert await app.queue().retry_failed() == 0
    assert [(line["jobs"], "by its id" in line["advice"]) for line in lines] == [(1, True)]
    assert await failed.retry()
    await drain(app)
    assert posted == [1, 0]


async def test_jobs_are_chosen_by_sequence_in_its_order(app):
    post, _ = ledger_of(app)
    jobs = await app.enqueue_many(post.options(delay=HOUR - n).call(n) for n in range(5))
    await post.options(sequence="other").enqueue(9)

    listed = [job async for job in app.queue().jobs(sequence="acct")]
    assert [(job.id, job.sequence) for job in listed] == [(job.id, "acct") for job in jobs]


@pytest.mark.parametrize("filters", [{"sequence": "acct"}, {}], ids=["by name", "whole queue"])
@pytest.mark.stores("memory", "redis")
async def test_cancelling_a_sequence_lets_none_of_its_later_jobs_start(app, filters):
    gate = Gate(app)
    await app.enqueue_many(gate.task.options(sequence="acct").call(n) for n in range(230))
    async with Worker(app):
        await gate.holds(1)
        assert await app.queue().cancel_jobs(**filters) == 230
        await eventually(lambda: gate.cancelled, [0])
    assert gate.started == [0]


@on_memory
async def test_a_cancel_of_jobs_with_different_retentions_passes_the_turn_to_none(app, monkeypatch):
    post, posted = ledger_of(app)
    await post.options(delay=HOUR).enqueue(0)
    await post.options(id="kept for longer").enqueue(1)
    await post.enqueue(2)
    store = state_of(app).client.session().store
    change = store.change

    async def and_work(*args, **kwargs):
        changed = await change(*args, **kwargs)
        await drain(app)
        return changed

    monkeypatch.setattr(store, "change", and_work)
    async with app:
        assert (await app.queue().cancel_jobs(), posted) == (3, [])


@pytest.mark.parametrize("action", ["cancel_jobs", "purge"])
@pytest.mark.stores("memory", "redis")
async def test_what_runs_during_a_bulk_action_is_an_unbroken_start_of_the_sequence(
    app, monkeypatch, action
):
    post, posted = ledger_of(app)
    first = await post.options(delay=HOUR).enqueue(0)
    await app.enqueue_many(post.call(n) for n in range(1, 130))
    store = state_of(app).client.session().store
    change = store.change

    async def and_work(*args, **kwargs):
        changed = await change(*args, **kwargs)
        await change("default", Change("retry", [first.id]))
        await drain(app)
        return changed

    monkeypatch.setattr(store, "change", and_work)
    async with app:
        assert await getattr(app.queue(), action)("scheduled") == 100
    assert posted == list(range(30))


@pytest.mark.stores("memory", "redis")
async def test_a_job_that_is_cancelled_or_expires_before_its_turn_just_leaves(app):
    post, posted = ledger_of(app)
    await post.enqueue(0)
    await (await post.enqueue(1)).cancel()
    await post.options(expires=datetime.now(UTC) - timedelta(minutes=1)).enqueue(2)
    await post.enqueue(3)
    await drain(app)
    assert posted == [0, 3]


async def test_a_move_leaves_a_sequence_whole(app):
    post, _ = ledger_of(app, broken={1})
    await app.enqueue_many(post.call(n) for n in range(4))
    await drain(app)

    moved = await app.queue().move("other")
    assert (moved, moved.skipped) == (1, {"in a sequence": 3})
    assert await app.queue().counts() == counts(failed=1, scheduled=2)


@pytest.mark.parametrize("inward", [True, False], ids=["from-memory", "to-memory"])
async def test_a_copy_keeps_each_sequences_order_and_its_blocked_job(app, inward):
    async with App("memory://") as other, app:
        source, target = (other, app) if inward else (app, other)
        post, _ = ledger_of(source, broken={0})
        failed = await post.enqueue(0)
        await drain(source)
        await source.enqueue_many(post.options(priority=n).call(n) for n in range(1, 6))
        await source.enqueue_many(post.options(sequence="b").call(n) for n in range(10, 14))

        for _ in range(2):
            assert await source.copy_to(target) == 10
        post, posted = ledger_of(target)
        await drain(target)
        assert await post.job(failed.id).retry()
        await drain(target)
        assert posted == [10, 11, 12, 13, 0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("inward", [True, False], ids=["from-memory", "to-memory"])
@pytest.mark.stores("redis", "sqlite")
async def test_a_copy_of_a_blocking_job_is_kept_for_its_own_time_once_it_is_skipped(app, inward):
    async with App("memory://") as other, app:
        source, target = (other, app) if inward else (app, other)
        failed = await ledger_of(source, broken={0}, keep_failed=0)[0].enqueue(0)
        await drain(source)
        await source.copy_to(target)

        assert await target.prune() == 0
        assert await target.queue().job(failed.id).skip()
        await eventually(target.prune, 1)


@on_memory
async def test_a_hook_is_told_that_its_job_blocks_a_sequence(app):
    post, posted = ledger_of(app, broken={0})

    @app.on_failure
    async def go_on(job: JobInfo) -> None:
        if job.blocks_sequence and job.since == job.finished_at:
            await post.job(job.id).skip()

    await app.enqueue_many(post.call(n) for n in range(2))
    await drain(app)
    assert posted == [1]


@pytest.mark.stores("sqlite", "redis")
async def test_batch_items_from_a_producer_that_cannot_refuse_them_keep_their_order(app, make_app):
    batches, producer = [], make_app()

    @app.batch(size=10, name="insert", retry=Retry(base=0))
    async def insert(rows: list[str]) -> None:
        batches.append(sorted(rows))
        if len(batches) == 1:
            raise OSError

    await producer.enqueue_many(
        producer.call("insert", {"item": row}, sequence=row[0]) for row in ("a1", "a2", "b1", "b2")
    )
    await drain(app)
    assert batches == [["a1", "b1"], ["a1", "b1"], ["a2", "b2"]]


@on_memory
async def test_each_tick_of_a_schedule_joins_its_sequence(app):
    post, posted = ledger_of(app, broken={0})
    failed = await post.enqueue(0)
    await app.schedule("interest", Cron(every=HOUR, catch_up="all"), post.call(1))
    skip_ahead(app, 3 * HOUR)
    await drain(app)
    assert (posted, (await app.queue().sequence("acct")).behind) == ([], 3)
    await failed.skip()
    await drain(app)
    assert posted == [1, 1, 1]


@pytest.mark.stores("memory", "redis")
async def test_a_workflows_children_join_a_sequence_in_the_order_of_the_calls(app):
    post, posted = ledger_of(app)

    @app.workflow
    async def batch() -> None:
        await post.enqueue(0)
        await gather([post.options(priority=n).call(n) for n in range(1, 8)], limit=3)

    async with Worker(app):
        await (await batch.enqueue()).result(WAIT)
    assert posted == list(range(8))


@on_memory
async def test_a_job_that_would_wait_for_a_later_job_of_its_sequence_is_refused(app):
    post, _ = ledger_of(app)

    @app.task(retry=ONCE)
    async def impatient() -> None:
        await (await post.enqueue(1)).result()

    job = await impatient.options(sequence="acct").enqueue()
    await drain(app)
    assert "behind it in sequence 'acct'" in (await job.info()).error.message


@on_memory
async def test_a_sequence_is_refused_with_a_key_on_a_batch_task_and_without_a_name(app):
    record, _ = recorder(app)

    @app.batch(size=10, name="insert")
    async def insert(rows: list[int]) -> None: ...

    for attempt, complaint in [
        (lambda: record.options(key="k", sequence="s"), "not both"),
        (lambda: record.options(sequence="s").options(key="k"), "not both"),
        (lambda: insert.options(sequence="s"), "batch task"),
        (lambda: app.call("insert", {"item": 1}, sequence="s"), "batch task"),
        (lambda: record.options(sequence=""), "a sequence's name"),
    ]:
        with pytest.raises(ConfigurationError, match=complaint):
            attempt()


@on_memory
@pytest.mark.parametrize("wait", ["result", "gather"])
async def test_a_workflow_that_would_wait_for_a_child_behind_it_is_refused(app, wait):
    post, _ = ledger_of(app)

    @app.workflow(retry=ONCE)
    async def impatient() -> None:
        await (gather([post.call(1)]) if wait == "gather" else (await post.enqueue(1)).result())

    job = await impatient.options(sequence="acct").enqueue()
    await drain(app)
    assert "sequence 'acct'" in (await job.info()).error.message


@pytest.mark.stores("memory", "redis")
async def test_a_cancelled_workflow_keeps_its_turn_until_it_has_cleaned_up(app):
    post, posted = ledger_of(app)

    @step
    async def release() -> None:
        posted.append("released")

    @app.workflow
    async def booking() -> None:
        try:
            await sleep(HOUR)
        finally:
            await release()

    first, second = await booking.options(sequence="acct").enqueue(), await post.enqueue(1)
    await drain(app)
    assert await first.cancel()
    async with Worker(app):
        await second.result(WAIT)
    assert posted == ["released", 1]
