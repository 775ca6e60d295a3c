"""Keys, debounce, throttle, expiry and holds, through the public interface."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from asyncqueue import (
    ConfigurationError,
    Cron,
    Fail,
    JobCancelled,
    Retry,
    Snooze,
    Worker,
    current_job,
)
from tests.support import eventually
from tests.support.jobs import (
    HOUR,
    ONCE,
    WAIT,
    Gate,
    counts,
    crash_with,
    drain,
    reaches,
    recorder,
    skip_ahead,
)

on_memory = pytest.mark.stores("memory")


async def test_an_enqueue_joins_its_keys_pending_job(app):
    record, ran = recorder(app)
    other, _ = recorder(app, name="other")
    first = await record.options(key="k").enqueue(1)
    joined = await asyncio.to_thread(record.options(key="k").enqueue_sync, 2)
    many = await app.enqueue_many(record.options(key=key).call(3) for key in "kjj")
    apart = [
        await other.options(key="k").enqueue(4),
        await record.options(key="k", queue="b").enqueue(5),
    ]

    assert [job.created for job in (first, joined, *many, *apart)] == [1, 0, 0, 1, 0, 1, 1]
    assert (joined.id, many[0].id, many[2].id) == (first.id, first.id, many[1].id)
    assert (await first.info()).key == "k"
    await drain(app)
    assert (ran, await joined.result(0)) == ([3, 3], 3)


async def test_each_group_has_a_key_to_itself(app):
    record, _ = recorder(app)
    jobs = [await record.options(key="monthly", group=name).enqueue(name) for name in "ab"]
    await drain(app)
    assert [await job.result(0) for job in jobs] == ["a", "b"]


async def test_an_enqueue_is_no_worse_off_for_joining_a_pending_job(app):
    record, ran = recorder(app)
    await record.options(key="doc", delay=HOUR, expires=2 * HOUR, headers={"v": "1"}).enqueue(1)
    job = await record.options(key="doc", priority=5, headers={"v": "2"}).enqueue(2)

    info = await job.info()
    assert (info.expires_at, info.priority, info.headers) == (None, 5, {"v": "2"})
    await drain(app)
    assert ran == [2]


@pytest.mark.stores("memory", "redis")
async def test_someone_who_is_waiting_for_a_retry_gets_the_result_of_the_job_in_its_place(app):
    @app.task(retry=Retry(base=HOUR))
    async def sync(n: int) -> int:
        if n < 3:
            raise OSError
        return n

    async with Worker(app):
        job = await sync.options(key="k").enqueue(1)
        waiting = asyncio.create_task(job.result(WAIT))
        for n in (2, 3):
            await reaches(job, "scheduled", attempts=1)
            job = await sync.options(key="k").enqueue(n)
        assert await waiting == 3


@on_memory
async def test_a_job_that_would_wait_for_its_own_successor_is_refused(app):
    @app.task(retry=ONCE)
    async def sync(again: bool) -> None:
        if again:
            await (await sync.options(key="k").enqueue(False)).result()

    job = await sync.options(key="k").enqueue(True)
    await drain(app)
    assert "would wait for ever" in (await job.info()).error.message


async def test_a_trigger_during_the_run_makes_a_successor_that_starts_after_it(app):
    gate = Gate(app)
    keyed = gate.task.options(key="k")
    async with Worker(app):
        await keyed.enqueue(1)
        await gate.holds(1)
        successor, joined = await keyed.enqueue(2), await keyed.enqueue(3)
        await gate.task.enqueue("plain")
        await gate.holds(2)
        assert (successor.created, joined.id) == (True, successor.id)
        assert (await reaches(successor, "scheduled")).waiting_for.kind == "key"
        assert (await app.queue().info()).behind_key == 1
        gate.open()
        assert await successor.result(WAIT) == 3
    assert gate.started == [1, "plain", 3]


async def test_a_successor_supersedes_a_retry(app):
    @app.task(retry=Retry(base=HOUR))
    async def sync(n: int) -> int:
        if n == 1:
            await sync.options(key="k").enqueue(2)
            raise OSError
        return n

    first = await sync.options(key="k").enqueue(1)
    await drain(app)

    info = await first.info()
    assert (info.state, info.error.type) == ("cancelled", "Superseded")
    assert await first.result(0) == await sync.job(info.superseded_by).result(0) == 2
    assert await app.queue().counts() == counts(completed=1, cancelled=1)


@pytest.mark.parametrize("ending", ["delete", "purge", "cancel", "fail", "expire", "crash"])
async def test_a_key_is_free_once_its_job_has_ended_in_any_way(app, ending):
    @app.task(retry=ONCE)
    async def sync(n: int) -> int:
        if n == 1:
            raise Fail
        return n

    old = await sync.options(key="k", expires=0.001 if ending == "expire" else None).enqueue(1)
    if ending == "purge":
        await app.queue().purge("waiting")
    elif ending in ("delete", "cancel"):
        await getattr(old, ending)()
    elif ending == "crash":
        await crash_with(app, old)
    elif ending == "expire":
        await eventually(lambda: expired(app, old))
    await drain(app)

    new = await sync.options(key="k").enqueue(2)
    await old.delete()  # removing the old job must not free the new one's key
    assert (new.created, (await sync.options(key="k").enqueue(3)).id) == (True, new.id)
    await drain(app)
    assert await new.result(0) == 3


async def expired(app, job):
    await app.queue(job.queue).prune()
    return (await job.info()).state == "cancelled"


async def test_debounce_runs_once_with_the_latest_arguments(app):
    record, ran = recorder(app)
    edits = [await record.options(key="doc", debounce=HOUR).enqueue(n) for n in range(10)]

    assert await app.queue().counts() == counts(scheduled=1)
    assert await edits[3].retry()
    await drain(app)
    assert ran == [9]


@on_memory
async def test_a_steady_stream_of_triggers_postpones_the_run_only_to_max_wait(app):
    record, ran = recorder(app)
    for second in range(0, 130, 4):
        await record.options(key="doc", debounce=5, max_wait=58).enqueue(second)
        skip_ahead(app, 3)
        await drain(app)
        skip_ahead(app, 1)
    assert ran == [56, 116]


@on_memory
async def test_throttle_runs_at_once_and_then_once_a_period_with_the_latest_arguments(app):
    record, ran = recorder(app)
    for second in range(0, 140, 25):
        await record.options(key="feed", throttle=60).enqueue(second)
        await drain(app)
        skip_ahead(app, 20)
        await drain(app)
        skip_ahead(app, 5)
    assert ran == [0, 50, 125]


async def test_a_job_that_has_not_started_when_it_expires_never_does(app):
    record, ran = recorder(app)
    late = await record.options(expires=datetime.now(UTC) - timedelta(minutes=1)).enqueue("late")
    timely = await record.options(expires=HOUR).enqueue("timely")
    info = await timely.info()
    await drain(app)

    assert info.expires_at - info.enqueued_at == timedelta(hours=1)
    assert ran == ["timely"]
    with pytest.raises(JobCancelled, match="Expired"):
        await late.result(0)


@on_memory
async def test_a_job_that_has_started_is_retried_past_its_expiry(app):
    @app.task(retry=Retry(base=60))
    async def flaky() -> int:
        if current_job().attempt == 1:
            raise OSError
        return 2

    job = await flaky.options(expires=5).enqueue()
    await drain(app)
    skip_ahead(app, 60)
    await drain(app)
    assert await job.result(0) == 2


@on_memory
async def test_a_schedules_ticks_share_a_key_and_expire(app):
    record, ran = recorder(app, queue="keyed")
    await app.schedule("keyed", Cron(every=60, catch_up="all"), record.options(key="k").call("k"))
    stale = record.options(expires=30)
    await app.schedule("stale", Cron(every=HOUR, catch_up="all"), stale.call("stale"))
    await app.queue("keyed").pause()
    skip_ahead(app, 3 * HOUR)
    await drain(app)
    skip_ahead(app, 31)
    await app.unschedule("keyed")
    await app.queue("keyed").resume()
    await drain(app)
    assert ran == ["k"]


@pytest.mark.parametrize(("scope", "others"), [("group", ["b", "free"]), ("queue", [])])
async def test_a_scoped_snooze_holds_back_its_group_or_its_queue(app, scope, others):
    ran = []

    @app.task
    async def call(name: str) -> None:
        if name == "first":
            raise Snooze(HOUR, scope=scope)
        ran.append(name)

    await call.options(group="a").enqueue("first")
    for name, group in [("a", "a"), ("b", "b"), ("free", None)]:
        await call.options(group=group).enqueue(name)
    async with Worker(app, concurrency=1):
        left = counts(scheduled=1, waiting=3 - len(others), completed=len(others))
        await eventually(app.queue().counts, left)
    assert ran == others
    info, groups = await app.queue().info(), await app.queue().groups()
    assert (info.paused_until is not None) == (scope == "queue")
    assert [g.name for g in groups if g.held_until] == (["a"] if scope == "group" else [])


async def test_a_timed_pause_ends_by_itself(app):
    record, _ = recorder(app)
    queue = app.queue()
    await queue.pause(duration=0.3)
    until = (await queue.info()).paused_until
    job = await record.enqueue(1)
    async with Worker(app):
        await job.result(WAIT)
    assert until is None or (await job.info()).started_at >= until
    assert not (await queue.info()).paused


@on_memory
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"debounce": 5}, "needs a key"),
        ({"throttle": 5}, "needs a key"),
        ({"key": "k", "max_wait": 5}, "give debounce= too"),
        ({"key": "k", "debounce": 5, "max_wait": 4}, "at least as long"),
        ({"key": "k", "debounce": 5, "throttle": 5}, "not both"),
        ({"key": "k", "debounce": 5, "delay": 1}, "decides when"),
        ({"key": "k", "debounce": 0}, "more than 0"),
        ({"key": "k", "id": "1"}, "not both"),
        ({"key": ""}, "a job's key"),
        ({"expires": 5, "delay": 5}, "expire before"),
        ({"key": "k", "debounce": 5, "expires": 4}, "expire before"),
        ({"expires": datetime.now(UTC), "at": datetime.now(UTC) + timedelta(1)}, "expire before"),
        ({"expires": datetime(2100, 1, 1)}, "time zone"),  # noqa: DTZ001
        ({"expires": "soon"}, "seconds or a timedelta"),
    ],
)
async def test_options_that_contradict_each_other_store_nothing(app, options, complaint):
    record, _ = recorder(app)
    with pytest.raises(ConfigurationError, match=complaint):
        await record.options(**options).enqueue(1)
    assert await app.queue().counts() == counts()
