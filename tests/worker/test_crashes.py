"""Who pays for a crash. Here a worker only seems to die; tests/faults kills real ones."""

import asyncio
import time
from collections import Counter

import pytest

from asyncqueue import Retry, StoreUnavailable, Worker, current_job
from asyncqueue.api.app import state_of
from asyncqueue.api.context import running_job
from asyncqueue.stores.contract.records import ExchangeResult
from asyncqueue.worker import suspects
from tests.stores.contract.driver import let_pass
from tests.support import eventually
from tests.support.jobs import HOUR, WAIT, Gate, counts, crash_with, drain, reaches, recorder

one_store = pytest.mark.stores("memory")


class Host:
    """Runs one worker after another. After `crash()`, the store hears no more from the worker."""

    def __init__(self, app, monkeypatch):
        self.app, self.crashes = app, 0
        self.forgets = True
        """Each worker is as in a new process, and knows nothing of earlier suspects."""
        self._store = store = state_of(app).client.session().store
        self._dead, self._locks, self._task = asyncio.Event(), [], None
        exchange, amend = store.exchange, store.amend

        async def exchange_while_alive(queue, request):
            if not self._dead.is_set():
                result = await exchange(queue, request)
                self._locks += [(job.id, request.token) for job in result.jobs]
            return ExchangeResult(0) if self._dead.is_set() else result

        async def amend_while_alive(queue, amendments):
            if self._dead.is_set():
                return [False] * len(amendments)
            return await amend(queue, amendments)

        monkeypatch.setattr(store, "exchange", exchange_while_alive)
        monkeypatch.setattr(store, "amend", amend_while_alive)

    def crash(self):
        self._dead.set()

    async def __aenter__(self):
        await self.app.__aenter__()
        self._task = asyncio.create_task(self._serve())
        return self

    async def __aexit__(self, *_):
        self._task.cancel()
        await asyncio.wait([self._task])
        await self.app.__aexit__(None, None, None)

    async def _serve(self):
        while True:
            async with Worker(self.app, grace=0, log_jobs=False):
                await self._dead.wait()
            while self._locks:
                locks, self._locks = self._locks[:500], self._locks[500:]
                await self._store.extend("default", locks, 1)
            await let_pass(self._store, 1)
            self.crashes += 1
            if self.forgets:
                suspects._by_loop.clear()
            self._dead.clear()


@pytest.fixture
async def host(app, monkeypatch):
    return Host(app, monkeypatch)


def poison_and_healthy(app, host, **options):
    @app.task(name="work", **options)
    async def work(poison: bool) -> None:
        await asyncio.sleep(0 if poison else 0.01)
        if poison:
            host.crash()

    return work


async def settled(app, **expected):
    await eventually(app.queue().counts, counts(**expected), timeout=2 * WAIT, interval=0.05)
    return [info async for info in app.queue().jobs("completed")]


async def test_only_the_jobs_that_kill_their_workers_fail(app, host):
    work, culprits = poison_and_healthy(app, host), 2
    jobs = await app.enqueue_many(work.call(number < culprits) for number in range(12))

    async with host:
        healthy = await settled(app, completed=12 - culprits, failed=culprits)

    assert max(info.attempts for info in healthy) == 2
    assert host.crashes <= 8 * culprits
    for job in jobs[:culprits]:
        info = await job.info()
        assert (info.attempts, info.error.type, info.error.attempt) == (5, "WorkerCrashed", 5)
        assert "isolate=True" in info.error.message


@one_store
async def test_a_neighbour_with_two_attempts_survives_any_number_of_crashes(app, host):
    work = poison_and_healthy(app, host, retry=Retry(attempts=2))
    await app.enqueue_many(work.call(number == 3) for number in range(8))
    async with host:
        await settled(app, completed=7, failed=1)
    assert host.crashes > 2


async def test_a_suspect_whose_outcome_is_on_its_way_is_not_blamed_for_the_next(
    app, host, monkeypatch
):
    work = poison_and_healthy(app, host, retry=Retry(attempts=2))
    has_ended, store = asyncio.Event(), host._store
    exchange, has_crashed = store.exchange, False

    @app.task(name="crash_once", queue="other")
    async def crash_once() -> None:
        nonlocal has_crashed
        if not has_crashed:
            has_crashed = True
            host.crash()

    async def lose_outcomes_until_the_crash(queue, request):
        if request.outcomes and not has_crashed:
            has_ended.set()
            raise StoreUnavailable("the link is down")
        return await exchange(queue, request)

    async with app:
        healthy, culprit = await work.enqueue(False), await crash_once.enqueue()
        for job in (healthy, culprit):
            await crash_with(app, job)
        await app.queue("other").pause()
        monkeypatch.setattr(store, "exchange", lose_outcomes_until_the_crash)
        async with host:
            await eventually(has_ended.is_set)
            await app.queue("other").resume()
            await healthy.result(timeout=WAIT)
        assert (await healthy.info()).attempts == 2


@one_store
async def test_a_job_with_one_attempt_never_runs_twice(app, host):
    gate = Gate(app, retry=Retry(attempts=1))
    jobs = await app.enqueue_many(gate.task.call(number) for number in range(3))
    async with host:
        await gate.holds(3)
        host.crash()
        await settled(app, failed=3)
    assert gate.started == [0, 1, 2]
    assert {((await job.info()).attempts, (await job.info()).error.type) for job in jobs} == {
        (1, "LockExpired")
    }


async def test_after_one_crash_all_jobs_run_again_together_as_attempt_two(app, host):
    gate = Gate(app)
    await app.enqueue_many(gate.task.call(number) for number in range(50))
    async with host:
        await gate.holds(50)
        host.crash()
        await eventually(lambda: len(gate.started), 100)
        assert len(gate.running) == 50
        gate.open()
        assert {info.attempts for info in await settled(app, completed=50)} == {2}


@one_store
async def test_new_jobs_flow_while_suspects_take_turns(app, host):
    gate, (record, _) = Gate(app), recorder(app)
    await app.enqueue_many(gate.task.call(number) for number in range(20))
    async with host:
        for runs in (20, 40):
            await eventually(lambda: len(gate.started), runs)
            host.crash()
        await eventually(lambda: len(gate.started), 40 + 16)

        assert await (await record.enqueue("new")).result(timeout=WAIT) == "new"

        assert len(gate.running) == 16
        gate.open()
        await settled(app, completed=21)


@one_store
async def test_a_suspect_that_outlives_its_crashes_stops_holding_up_the_others(app):
    gate = Gate(app)
    jobs = []
    for priority in range(2):
        jobs.append(await gate.task.options(priority=priority).enqueue(priority))
        for _ in range(4):
            await crash_with(app, jobs[-1])
    async with Worker(app, lease=0.3, grace=0):
        await gate.holds(2)


async def after_four_crashes(app, task, values):
    jobs = await app.enqueue_many(task.call(value) for value in values)
    for _ in range(4):
        await crash_with(app, *jobs)
    return jobs


@one_store
async def test_a_crowd_of_suspects_does_not_come_back_all_at_once(app):
    gate = Gate(app)
    await after_four_crashes(app, gate.task, range(40))

    async def due_times():
        return [info.run_at async for info in app.queue().jobs("scheduled")]

    async def spread():
        due = await due_times()
        return len(due) > 20 and (max(due) - min(due)).total_seconds() > 2

    async with Worker(app, grace=0):
        await eventually(spread)
        assert len(gate.running) == 1


@pytest.fixture
def outlive_the_crashes(monkeypatch):
    """Call it, and the process has been up for longer than any of the crashes took to come."""
    return lambda: monkeypatch.setattr(suspects, "monotonic", lambda: time.monotonic() + 60)


@one_store
async def test_sets_grow_again_after_a_storm_of_kills(app, outlive_the_crashes):
    gate = Gate(app)
    record, _ = recorder(app)
    await after_four_crashes(app, record, "abcd")
    async with Worker(app, grace=0):
        await settled(app, completed=4)
    outlive_the_crashes()
    await after_four_crashes(app, gate.task, range(6))
    async with Worker(app, grace=0):
        await gate.holds(4)
        await eventually(app.queue().counts, counts(completed=4, active=4, scheduled=2))


@one_store
async def test_a_culprit_gets_into_a_grown_set_only_once(app, host, outlive_the_crashes):
    work, host.forgets = poison_and_healthy(app, host), False
    async with app:
        await after_four_crashes(app, work, [False] * 4)
        async with Worker(app, grace=0):
            await settled(app, completed=4)
        outlive_the_crashes()
        [culprit, *_] = await after_four_crashes(app, work, [True, False, False, False])
        async with host:
            healthy = await settled(app, completed=7, failed=1)
    assert host.crashes == 1 + 4, "one in the grown set, and its four attempts alone"
    assert {info.attempts for info in healthy} == {2}
    assert (await culprit.info()).error.type == "WorkerCrashed"


@one_store
async def test_failed_attempts_are_not_taken_for_crashes(app, host):
    seen = []

    @app.task(retry=Retry(attempts=5, base=0))
    async def flaky() -> None:
        seen.append(current_job().attempt)
        if len(seen) == 3:
            host.crash()
        raise OSError

    job = await flaky.enqueue()
    async with host:
        await reaches(job, "failed", attempts=5)
    assert seen == [1, 2, 3, 4, 5]


@one_store
async def test_crashes_with_progress_between_them_do_not_add_up(app, host):
    runs = Counter()
    store = state_of(app).client.session().store

    @app.task(retry=Retry(attempts=2))
    async def long() -> None:
        running_job(current_job()).progressed()

        async def attempts():
            return (await store.find("default", [job.id], bodies=False))[0].attempts

        await eventually(attempts, 1)
        runs["all"] += 1
        if runs["all"] < 5:
            host.crash()

    job = await long.enqueue()
    async with host:
        await reaches(job, "completed", attempts=1)
    assert host.crashes == 4


@one_store
async def test_one_item_that_kills_its_worker_fails_alone_and_its_batch_loses_nothing(app, host):
    @app.batch(size=16)
    async def convert(numbers: list[int]) -> list[int]:
        if 7 in numbers:
            host.crash()
        return numbers

    jobs = await app.enqueue_many(convert.call(number) for number in range(16))
    async with host:
        await settled(app, completed=15, failed=1)
    assert (await jobs.pop(7).info()).error.type == "WorkerCrashed"
    assert [await job.result() for job in jobs] == [n for n in range(16) if n != 7]


@one_store
async def test_a_retry_by_hand_starts_the_count_of_crashes_afresh(app):
    record, ran = recorder(app, retry=Retry(attempts=1), keep=HOUR)
    job = await record.enqueue("once")
    await crash_with(app, job)
    await drain(app)
    assert await job.retry()
    await drain(app)
    assert ran == ["once"]
