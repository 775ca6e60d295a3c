import asyncio
from collections import Counter
from datetime import timedelta

import pytest

from asyncqueue import App, ConfigurationError, Retry, current_job
from asyncqueue.api.app import state_of
from asyncqueue.durable.control import outbox
from asyncqueue.durable.runtime import children
from asyncqueue.testing import Harness
from asyncqueue.values.model import JobRef
from asyncqueue.worker import workflows as glue
from asyncqueue.workflows import Signal, gather, sleep
from tests.durable.helpers import ONCE, forever, store_of, suspended, working
from tests.support import eventually
from tests.support.jobs import WAIT, counts, drain, reaches

go = Signal[None]("go")


def doubler(app, **options):
    ran = []

    @app.task(**{"name": "double", "retry": ONCE, **options})
    async def double(value: int) -> int:
        ran.append(value)
        if value < 0:
            raise ValueError(value)
        return 2 * value

    return double, ran


def gatherer(app, calls, **options):
    """A workflow that gathers `calls()`, and gives each failure as its type's name."""

    @app.workflow(name="parent")
    async def parent() -> list[int | str]:
        parent.runs += 1
        results = await gather(calls(), return_exceptions=True, **options)
        return [each if isinstance(each, int) else type(each).__name__ for each in results]

    parent.runs = 0
    return parent


async def children_of(app, job):
    refs = [ref for each in await job.steps() for ref in each.children]
    return [app.queue(ref.queue).job(ref.id) for ref in dict.fromkeys(refs)]


async def test_gather_gives_results_in_order_across_queues_and_resumes_once(app):
    double, ran = doubler(app, keep=0)
    queues = [f"queue-{number % 3}" for number in range(520)]
    for name in queues[:3]:
        app.queue(name)
    parent = gatherer(app, lambda: [double.options(queue=q).call(n) for n, q in enumerate(queues)])

    job = await parent.enqueue()
    await drain(app, queues=["default"])
    await drain(app, queues=queues[:2], concurrency=50)
    await app.prune()
    info = await job.info()
    assert (str(info.waiting_for), info.progress.message) == (
        "children double",
        "347 of 520 children ended",
    )
    await drain(app, queues=["default", *queues[:3]], concurrency=50)

    assert await job.result(0) == [2 * number for number in range(520)]
    assert (sorted(ran), parent.runs) == (list(range(520)), 2)
    [entry] = await job.steps()
    assert (entry.kind, entry.child_count, len(entry.children)) == ("gather", 520, 100)
    assert entry.result[-1] == 1038


async def test_every_ending_reaches_the_parent_though_no_worker_serves_the_children(
    app, monkeypatch
):
    monkeypatch.setattr(glue, "_SWEEP_PAUSE", 0.05)
    double, _ = doubler(app, queue="nobody")
    parent = gatherer(
        app, lambda: [*map(double.call, range(3)), double.options(expires=0.05).call(3)]
    )
    job = await parent.enqueue()
    async with working(app, queues=["default"]):
        await suspended(job)
        cancelled, deleted, _purged, expired = await children_of(app, job)
        assert (await cancelled.info()).parent == JobRef(queue="default", id=job.id)
        await reaches(expired, "cancelled")
        await cancelled.cancel()
        await deleted.delete()
        assert await app.queue("nobody").purge("waiting") == 1
        assert await job.result(WAIT) == ["JobCancelled", *["JobNotFound"] * 2, "JobCancelled"]


async def test_a_child_that_is_retried_or_delivered_twice_counts_once(app):
    attempts = Counter()

    @app.task(queue="children", retry=Retry(attempts=2, base=0))
    async def child(value: int) -> int:
        attempts[value] += 1
        if attempts[value] <= value:
            raise ValueError
        return value

    parent = gatherer(
        app, lambda: [child.call(1), child.call(2), child.options(delay=3600).call(0)]
    )
    job = await parent.enqueue()
    await drain(app)
    _, failed, late = await children_of(app, job)
    assert await failed.retry()
    await drain(app)
    info = await job.info()
    assert (info.state, info.progress.message) == ("scheduled", "2 of 3 children ended")

    await late.retry()
    await drain(app)
    assert await job.result(0) == [1, 2, 0]


async def test_a_worker_that_dies_between_finishing_and_telling_loses_nothing(app, monkeypatch):
    double, _ = doubler(app, queue="children")
    job = await gatherer(app, lambda: [double.call(1)]).enqueue()
    await drain(app, queues=["default"])

    async def die(client, queue):
        if await store_of(app).endings(queue):
            died.set()
            await forever()

    died = asyncio.Event()
    with monkeypatch.context() as patch:
        patch.setattr(outbox, "deliver", die)
        async with working(app, queues=["children"]):
            await eventually(died.is_set)
    assert (await job.info()).state == "scheduled"

    await eventually(lambda: _no_workers(app.queue("children")))
    async with working(app, queues=["default"]):
        assert await job.result(WAIT) == [2]


async def _no_workers(queue):
    return not (await queue.info()).workers


async def test_gather_raises_the_first_failure_once_all_have_ended(local, harness):
    double, ran = doubler(local)

    @local.workflow
    async def parent() -> None:
        await gather([double.options(delay=9).call(-1), double.call(-2), double.call(3)])

    job = await parent.enqueue()
    await harness.drain()
    info = await job.info()
    assert (info.state, info.attempts, info.error.type) == ("failed", 1, "JobFailed")
    assert "ValueError: -1" in info.error.message and sorted(ran) == [-2, -1, 3]


async def test_a_limit_bounds_the_unfinished_children_without_replaying_the_parent(app):
    unfinished = []

    @app.task(queue="children")
    async def child(value: int) -> int:
        found = await app.queue("children").counts()
        unfinished.append(found["waiting"] + found["active"] + found["scheduled"])
        return value

    parent = gatherer(app, lambda: map(child.call, range(12)), limit=3)
    job = await parent.enqueue()
    await drain(app, queues=["default"])
    assert await app.queue("children").counts() == counts(waiting=3)
    await drain(app, concurrency=10)
    assert await job.result(0) == list(range(12))
    assert (max(unfinished), len(unfinished), parent.runs) == (3, 12, 2)


async def test_a_child_is_enqueued_once_and_its_result_outlasts_it(app):
    double, ran = doubler(app, keep=0)

    @app.workflow
    async def parent() -> list[int]:
        jobs = [await double.enqueue(1), *await app.enqueue_many(map(double.call, [2, 3]))]
        await go.wait()
        return [await each.result() for each in jobs]

    job = await parent.enqueue()
    await drain(app)
    assert await app.prune() <= 3
    assert await app.queue().counts() == counts(scheduled=1)
    await go.send(job, None)
    await drain(app)
    assert (await job.result(0), ran) == ([2, 4, 6], [1, 2, 3])


async def test_a_workflow_can_wait_for_any_job_and_time_out(local, harness):
    double, _ = doubler(local)

    @local.workflow
    async def flow(id: str) -> list[int | str]:
        results = []
        for job, timeout in [(id, 10), (id, None), ("missing", None)]:
            try:
                results.append(await double.job(job).result(timeout))
            except (TimeoutError, LookupError) as error:
                results.append(type(error).__name__)
        return results

    other = await double.options(delay=60).enqueue(4)
    job = await flow.enqueue(other.id)
    await harness.drain()
    assert await job.result(0) == ["ResultTimeout", 8, "JobNotFound"]


@pytest.mark.parametrize("how", ["cancel", "delete"])
async def test_a_cancelled_parent_cancels_its_descendants_and_no_job_that_it_joined(app, how):
    double, _ = doubler(app, queue="nobody")
    started = asyncio.Event()

    @app.task
    async def running() -> None:
        started.set()
        await forever()

    @app.workflow
    async def middle(wait: bool) -> None:
        await double.options(id=f"grandchild-{wait}").enqueue(1)
        if wait:
            await go.wait()

    @app.workflow
    async def parent() -> None:
        await (await middle.enqueue(False)).result()
        await middle.enqueue(True)
        await running.enqueue()
        by_id = await double.options(id="theirs").enqueue(1)
        by_key = await double.options(key="theirs").enqueue(1)
        assert not by_id.created and not by_key.created and by_key.id == keyed.id
        await gather([double.options(key="mine").call(1), *map(double.call, range(70))])

    await double.options(id="theirs").enqueue(1)
    keyed = await double.options(key="theirs").enqueue(1)
    job = await parent.enqueue()
    async with working(app, queues=["default"]):
        await eventually(app.queue("nobody").counts, counts(waiting=75))
        await eventually(started.is_set)
        assert await getattr(job, how)()
        await eventually(app.queue("nobody").counts, counts(waiting=3, cancelled=72))
        await eventually(app.queue().counts, counts(completed=1, cancelled=2 + (how == "cancel")))
    spared = {each.id async for each in app.queue("nobody").jobs("waiting")}
    assert spared == {"theirs", keyed.id, "grandchild-False"}  # whose parent had completed


async def test_a_cancel_just_before_the_children_arrive_still_cancels_them(app, monkeypatch):
    double, _ = doubler(app, queue="nobody")
    job = await gatherer(app, lambda: map(double.call, range(1200))).enqueue()
    monkeypatch.setattr("asyncqueue.durable.runtime.run._LAST_WRITES", 0.01)
    ended = []
    state_of(app).observers.append(lambda *_: ended.append(True))
    async with app:
        store = store_of(app)
        add = store.add

        async def cancel_then_add(queue, jobs):
            await job.cancel(force=True)
            created = await add(queue, jobs)
            await eventually(lambda: ended)  # the reply is so slow that the attempt ends first
            return created

        monkeypatch.setattr(store, "add", cancel_then_add)
        async with working(app, queues=["default"]):
            await eventually(app.queue("nobody").counts, counts(cancelled=500))


@pytest.mark.parametrize("fails", [False, True])
async def test_completing_or_failing_cancels_no_child(local, harness, fails):
    double, ran = doubler(local)

    @local.workflow(retry=ONCE)
    async def parent() -> None:
        await double.options(delay=60).enqueue(1)
        assert not fails

    await parent.enqueue()
    await harness.drain()
    assert ran == [1]


async def test_children_may_be_batched_keyed_and_carry_the_parents_headers(local, harness):
    batches = []

    @local.batch(size=4, wait=10)
    async def embed(values: list[int]) -> list[int]:
        batches.append((values, dict(current_job().headers)))
        return [-value for value in values]

    same = embed.options(key="same", debounce=30)
    parent = gatherer(local, lambda: [*map(embed.call, range(4)), same.call(8), same.call(9)])
    began, job = harness.now, await parent.options(headers={"user": "7"}).enqueue()
    await harness.drain()
    assert await job.result(0) == [0, -1, -2, -3, -9, -9]
    assert batches == [([0, 1, 2, 3], {"user": "7"}), ([9], {"user": "7"})]
    assert harness.now - began == timedelta(seconds=40)


async def test_a_later_job_with_the_same_id_has_children_of_its_own(local, harness):
    double, ran = doubler(local)
    parent = gatherer(local, lambda: [double.call(1)]).options(id="nightly")
    for _ in range(2):
        job = await parent.enqueue()
        await harness.drain()
        assert await job.result(0) == [2]
        await job.delete()
    assert ran == [1, 1]


@pytest.mark.stores("redis", "sqlite")
async def test_a_waiting_workflow_carries_on_in_a_copy_of_its_store(app, tmp_path):
    ran = []

    def declare(app):
        double, doubled = doubler(app, queue="children")
        ran.append(doubled)
        return gatherer(app, lambda: map(double.call, range(5)), limit=2)

    job = await declare(app).enqueue()
    await drain(app, queues=["default"])
    await drain(app, queues=["children"])
    await drain(app, queues=["default"])
    target = App(f"sqlite:///{tmp_path}/copy.db")
    copied = declare(target).job(job.id)
    async with target:
        await app.copy_to(target)
        await drain(target)
        assert await copied.result(0) == [0, 2, 4, 6, 8]
    assert ran == [[0, 1], [2, 3, 4]]


async def test_a_workflow_can_run_on_a_schedule_and_its_failure_calls_hooks(local):
    double, ran = doubler(local)
    heard = []

    @local.cron(every=60)
    @local.workflow
    async def nightly() -> None:
        await gather([double.call(-1)])

    @nightly.on_failure
    async def alert(job) -> None:
        heard.append(job.error.type)

    with Harness(local) as harness:
        await harness.advance(120)
    assert (ran, heard) == ([-1, -1], ["JobFailed", "JobFailed"])


async def test_too_many_children_fail_the_job_before_any_is_added(local, harness, monkeypatch):
    monkeypatch.setattr(children, "MAX_CHILDREN", 5)
    double, _ = doubler(local)
    await gatherer(local, lambda: map(double.call, range(6))).enqueue()
    [info] = await harness.drain()
    assert (info.state, info.attempts, info.error.type) == ("failed", 1, "WorkflowTooLarge")


async def test_calls_that_cannot_be_durable_are_refused(local, harness):
    double, _ = doubler(local)

    @local.workflow
    async def flow() -> None:
        with pytest.raises(ConfigurationError, match="tx="):
            await double.options(tx=object()).enqueue(1)
        with pytest.raises(ConfigurationError, match="enqueue_sync"):
            double.enqueue_sync(1)
        with pytest.raises(ConfigurationError, match="result_sync"):
            double.job("x").result_sync()
        with pytest.raises(ConfigurationError, match="list of calls"):
            await gather(double.call(1))
        with pytest.raises(ConfigurationError, match="limit must be"):
            await gather([], limit=0)
        assert await gather([]) == []
        await sleep(0)

    await flow.enqueue()
    [info] = await harness.drain()
    assert info.state == "completed", info.error
    with pytest.raises(ConfigurationError, match="only in a workflow"):
        await gather([double.call(1)])
