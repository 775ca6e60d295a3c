"""Retries, backoff, Snooze, Fail, and jobs that can't run."""

import asyncio
from datetime import timedelta

import pytest

from asyncqueue import Fail, JobFailed, Requeue, Retry, Snooze, Worker, current_job
from asyncqueue.api.app import state_of
from asyncqueue.worker.leases import Leases
from tests.support import eventually
from tests.support.jobs import (
    HOUR,
    ONCE,
    WAIT,
    Gate,
    counts,
    crash_with,
    drain,
    live_workers,
    reaches,
    recorder,
    shared_stores,
    skip_ahead,
)


async def backoffs(app, job, times):
    """Fail a job on a new worker each time, skipping its delays, and return them in seconds."""
    delays = []
    async with app:
        for _ in range(times):
            await drain(app)
            info = await job.info()
            assert info.state == "scheduled"
            delays.append((info.run_at - info.error.at).total_seconds())
            assert await job.retry()
    return delays


def failing(app, **options):
    @app.task(**options)
    async def broken() -> None:
        raise ValueError(f"attempt {current_job().attempt} broke")

    return broken


async def test_a_job_is_retried_until_it_succeeds_and_keeps_its_errors(app):
    @app.task(retry=Retry(attempts=5, base=0.02))
    async def flaky() -> int:
        if current_job().attempt < 3:
            raise ConnectionError("not yet")
        return current_job().attempt

    job = await flaky.enqueue()
    async with Worker(app):
        assert await job.result(WAIT) == 3

    info = await job.info()
    assert (info.state, info.attempts, info.error) == ("completed", 3, None)
    assert [error.attempt for error in info.errors] == [1, 2]


async def test_the_last_attempt_makes_a_dead_letter_with_every_traceback(app):
    job = await failing(app, retry=Retry(attempts=3, base=0)).enqueue()
    await drain(app)

    with pytest.raises(JobFailed, match="attempt 3 broke") as raised:
        await job.result(0)
    info = await job.info()
    assert (info.state, info.attempts, info.error) == ("failed", 3, raised.value.error)
    assert [(e.attempt, e.type, e.message) for e in info.errors] == [
        (attempt, "ValueError", f"attempt {attempt} broke") for attempt in (1, 2, 3)
    ]
    assert all("in broken" in error.traceback for error in info.errors)


async def test_the_delay_grows_across_workers_up_to_the_cap(app):
    retry = Retry(attempts=9, base=100, factor=3, cap=1000, jitter=False)
    job = await failing(app, retry=retry).enqueue()
    assert await backoffs(app, job, 4) == [100, 300, 900, 1000]


async def test_jitter_spreads_the_retries_of_jobs_that_failed_together(app):
    broken = failing(app, retry=Retry(base=1000))
    await app.enqueue_many(broken.call() for _ in range(20))
    await drain(app, concurrency=20)
    delays = [(i.run_at - i.error.at).total_seconds() async for i in app.queue().jobs("scheduled")]
    assert len(set(delays)) > 15
    assert all(500 <= delay <= 1000 for delay in delays)


async def test_a_delay_function_gets_the_attempt_and_the_error(app):
    def delay(attempt, error):
        return timedelta(hours=attempt, seconds=isinstance(error, ValueError))

    job = await failing(app, retry=Retry(delay=delay)).enqueue()
    assert await backoffs(app, job, 2) == [HOUR + 1, 2 * HOUR + 1]


async def test_an_error_that_the_policy_does_not_name_is_not_retried(app):
    job = await failing(app, retry=Retry(base=0, on=(OSError, KeyError))).enqueue()
    await drain(app)
    await reaches(job, "failed", attempts=1)


async def test_fail_makes_a_dead_letter_whatever_attempts_remain(app):
    @app.task(retry=Retry(attempts=9, base=0))
    async def gone() -> None:
        raise Fail("endpoint gone")

    job = await gone.enqueue()
    await drain(app)
    info = await reaches(job, "failed", attempts=1)
    assert info.error.message == "endpoint gone"


async def test_snooze_costs_no_attempt_and_records_no_error(app):
    attempts = []

    @app.task(retry=ONCE)
    async def patient() -> None:
        attempts.append(current_job().attempt)
        if len(attempts) < 4:
            raise Snooze([0, 0.02, timedelta(hours=1)][len(attempts) - 1])

    job = await patient.enqueue()
    async with Worker(app):
        await eventually(lambda: len(attempts), 3)
        info = await reaches(job, "scheduled", attempts=0, errors=())
        assert info.run_at - info.enqueued_at > timedelta(hours=1)
        await job.retry()
        await job.result(WAIT)
    assert attempts == [1, 1, 1, 1]


async def test_a_timeout_is_a_failed_attempt_and_a_job_can_set_its_own(app):
    gate = Gate(app, timeout=HOUR, retry=Retry(attempts=2, base=0))
    job = await gate.task.options(timeout=0.02).enqueue()
    await drain(app)
    info = await reaches(job, "failed", attempts=2)
    assert all("timeout" in error.type.lower() for error in info.errors)


@pytest.mark.slow
async def test_a_job_longer_than_its_lease_runs_once(app):
    gate = Gate(app, retry=ONCE)
    job = await gate.task.enqueue()
    async with Worker(app, lease=1.5), Worker(app, lease=1.5):
        await gate.holds(1)
        await asyncio.sleep(2)
        gate.open()
        await job.result(WAIT)
    assert gate.started == [0]


@pytest.mark.stores("memory")
async def test_of_two_attempts_at_one_job_that_end_together_only_the_later_counts(app, monkeypatch):
    async def unrefreshed(leases, queue):
        return True

    monkeypatch.setattr(Leases, "refresh", unrefreshed)
    gate, heard = Gate(app), []
    state_of(app).observers.append(lambda job, outcome, *_: heard.append((job.attempt, outcome)))
    job = await gate.task.enqueue()
    async with Worker(app, lease=HOUR):
        await gate.holds(1)
        skip_ahead(app, 2 * HOUR)
        await eventually(lambda: gate.started, [0, 0])
        gate.open()
        await job.result(WAIT)
    assert (heard, gate.cancelled) == ([(1, "lost"), (2, "completed")], [])


async def test_a_crash_uses_an_attempt_and_the_job_keeps_its_priority(app):
    record, ran = recorder(app)
    await record.enqueue("ordinary")
    job = await record.options(priority=1).enqueue("crashed")
    await crash_with(app, job)
    await drain(app)
    assert ran == ["crashed", "ordinary"]
    await reaches(job, "completed", attempts=2)


async def test_a_crash_on_the_last_attempt_makes_a_dead_letter_that_says_so(app):
    record, ran = recorder(app, retry=Retry(attempts=1))
    job = await record.enqueue(0)
    await crash_with(app, job)
    await drain(app)
    info = await reaches(job, "failed", attempts=1)
    assert ([error.type for error in info.errors], ran) == (["LockExpired"], [])


async def test_requeue_runs_the_job_again_after_the_next_offset_plus_one(app):
    record, ran = recorder(app)

    @app.task(retry=Requeue(attempts=3, offset=2))
    async def flaky() -> None:
        ran.append("flaky")
        raise OSError

    job = await flaky.enqueue()
    await app.enqueue_many(record.call(number) for number in range(8))
    await drain(app)
    assert ran == ["flaky", 0, 1, 2, "flaky", 3, 4, 5, "flaky", 6, 7]
    await reaches(job, "failed", attempts=3)


async def test_a_requeued_job_runs_on_another_worker(app):
    @app.task(retry=Requeue(attempts=2))
    async def flaky(id: str) -> str:
        holder = (await flaky.job(id).info()).worker
        if current_job().attempt == 1:
            raise OSError(holder)
        return holder

    async with Worker(app), Worker(app):
        await live_workers(app.queue(), 2)
        for id in "abc":
            job = await flaky.options(id=id).enqueue(id)
            second = await job.result(WAIT)
            info = await job.info()
            assert (info.attempts, len(info.errors)) == (2, 1)
            assert info.errors[0].message != second


async def test_arguments_that_no_longer_fit_fail_the_job_at_once_and_the_next_runs(app):
    bad = await app.enqueue("record", {"value": [1]})
    stray = await app.enqueue("record", {})
    record, ran = recorder(app)
    await record.enqueue("next")
    await drain(app)

    for job in (bad, stray):
        assert "value" in (await reaches(job, "failed", attempts=1)).error.message
    assert ran == ["next"]


@shared_stores
async def test_a_task_that_only_a_newer_worker_knows_waits_for_it(make_app):
    old, new = make_app(), make_app()
    recorder(old)

    @new.task(retry=ONCE)
    async def feature() -> int:
        return current_job().attempt

    job = await feature.enqueue()
    async with Worker(old):
        assert await (await old.enqueue("record", {"value": 1})).result(WAIT) == 1
        info = await reaches(job, "scheduled", attempts=0)
        # It rests in the store, so the old worker doesn't spin on it.
        assert info.run_at - info.enqueued_at > timedelta(seconds=0.4)

    async with Worker(new):
        assert await job.result(WAIT) == 1
    assert await new.queue().counts() == counts(completed=2)


@pytest.mark.stores("memory")
async def test_a_task_that_no_worker_knows_fails_visibly_after_an_hour(app):
    recorder(app)
    job = await app.enqueue("misspelt")
    for seconds, state in [(0, "scheduled"), (HOUR - 300, "scheduled"), (300, "failed")]:
        skip_ahead(app, seconds)
        await drain(app)
        info = await job.info()
        assert (info.state, info.attempts) == (state, 0)
    assert "misspelt" in info.error.message


@pytest.mark.stores("memory")
async def test_a_job_keeps_its_expiry_while_no_worker_has_its_task(app):
    recorder(app)
    job = await app.enqueue("of a later release", expires=3600)
    expires_at = (await job.info()).expires_at
    await drain(app)
    info = await job.info()
    assert (info.state, info.error.type) == ("scheduled", "UnknownTask")
    assert info.expires_at == expires_at is not None
