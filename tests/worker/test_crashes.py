"""Who pays for a crash. Here a worker only seems to die; faults/ kills real ones."""

import asyncio

import pytest

from asyncqueue import Limit, Retry, StoreUnavailable, Worker, current_job
from asyncqueue.api.app import state_of
from asyncqueue.stores.contract.records import Amendment, ExchangeResult
from asyncqueue.stores.contract.store import MAX_ERRORS
from asyncqueue.worker.crashes import CrashRecord
from asyncqueue.workflows import step
from tests.stores.contract.driver import Claimer, let_pass
from tests.support import eventually
from tests.support.jobs import HOUR, WAIT, Gate, counts, crash_with, drain, reaches, recorder

one_store = pytest.mark.stores("memory")


class Host:
    """Runs one worker after another. After `crash()`, the store hears no more from the worker."""

    def __init__(self, app, monkeypatch):
        self.app, self.crashes = app, 0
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
    assert host.crashes <= 9 * culprits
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
async def test_new_jobs_flow_while_suspects_take_turns_in_shrinking_sets(app, host):
    gate, (record, _) = Gate(app), recorder(app)
    await app.enqueue_many(gate.task.call(number) for number in range(50))
    async with host:
        for runs in (50, 100):
            await eventually(lambda: len(gate.started), runs)
            host.crash()
        await eventually(lambda: len(gate.started), 100 + 16)

        assert await (await record.enqueue("new")).result(timeout=WAIT) == "new"

        assert len(gate.running) == 16
        gate.open()
        assert {info.attempts for info in await settled(app, completed=51)} == {1, 2}


@one_store
async def test_a_crash_counts_only_against_the_suspects_that_were_running(app):
    gate = Gate(app)
    jobs = await app.enqueue_many(gate.task.call(number) for number in range(16))
    for _ in range(6):  # with no note stored, they can't have started after the second
        await crash_with(app, *jobs)
    async with Worker(app, grace=0):
        await gate.holds(16)


@pytest.mark.parametrize("crashes", [2, 4])
async def test_a_group_keeps_its_order_through_any_number_of_crashes(app, crashes):
    app.queue(group_limit=Limit(concurrency=1))
    record, ran = recorder(app)
    await app.enqueue_many(record.options(group=f"g{n}").call(n) for n in range(20))
    async with app:
        store = state_of(app).client.session().store
        for crash in range(crashes):
            assert len(await Claimer(store, f"dead{crash}", "default").take(20, lease=1)) == 20
            await let_pass(store, 1)
    await app.enqueue_many(record.options(group=f"g{n}").call(100 + n) for n in range(20))

    await drain(app, concurrency=50)

    assert [n for n in range(20) if ran.index(100 + n) < ran.index(n)] == []


@one_store
async def test_a_suspect_that_outlives_its_crashes_stops_holding_up_the_others(app):
    gate = Gate(app)
    await after_four_crashes(app, gate.task, range(2))
    async with Worker(app, lease=0.3, grace=0):
        await gate.holds(2)


async def after_four_crashes(app, task, values):
    jobs = await app.enqueue_many(task.call(value) for value in values)
    async with app:
        store = state_of(app).client.session().store
        dead = Claimer(store, "dead", jobs[0].queue)
        await dead.take(len(jobs))
        note = CrashRecord(attempts=1, crashes=3, charged=1).note
        locks = list(dead.tokens.items())
        await store.amend(dead.queue, [Amendment(*lock, note, 2) for lock in locks])
        await store.extend(dead.queue, locks, 1)
        await let_pass(store, 1)
    return jobs


@one_store
async def test_a_stopping_worker_hands_back_the_suspects_that_wait_for_their_turn(app):
    gate = Gate(app)
    await after_four_crashes(app, gate.task, range(5))
    async with Worker(app) as worker:
        await gate.holds(1)
        worker.request_stop()
        await eventually(app.queue().counts, counts(active=1, waiting=4))
        gate.open()
    await drain(app)
    assert gate.started == list(range(5))
    assert {info.attempts for info in await settled(app, completed=5)} == {2}


@one_store
async def test_a_suspect_whose_turn_comes_waits_for_a_slot(app):
    suspect, other = Gate(app), Gate(app, name="other")
    await after_four_crashes(app, suspect.task, range(2))
    await other.task.enqueue()
    async with Worker(app, concurrency=2, lease=0.2):
        await other.holds(1)
        await asyncio.sleep(0.4)  # the first suspect's probation ends meanwhile
        assert suspect.started == [0]
        other.open()
        await suspect.holds(2)
        suspect.open()


@one_store
async def test_suspects_run_together_once_their_process_has_seen_others_survive(app):
    (record, _), gate = recorder(app), Gate(app)
    await after_four_crashes(app, gate.task.options(queue="later"), range(5))
    await after_four_crashes(app, record, range(3))
    await app.queue("later").pause()
    async with Worker(app, queues=["default", "later"], grace=0):
        await settled(app, completed=3)
        await app.queue("later").resume()
        await eventually(app.queue("later").counts, counts(active=5))
        await gate.holds(3)
        assert len(gate.started) == 3


@one_store
async def test_more_suspects_than_slots_all_run_once_their_turn_has_come(app):
    first, rest = Gate(app), Gate(app, name="rest")
    jobs = await app.enqueue_many(rest.task.options(queue="rest").call(n) for n in range(9))
    await crash_with(app, *jobs)
    await app.queue("rest").pause()
    await after_four_crashes(app, first.task, [0])
    async with Worker(app, queues=["default", "rest"], concurrency=3):
        await first.holds(1)
        await app.queue("rest").resume()
        await eventually(app.queue("rest").counts, counts(active=9))
        first.open()
        await rest.holds(3)
        assert len(rest.started) == 3
        rest.open()
        await eventually(app.queue("rest").counts, counts(completed=9))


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
    store = state_of(app).client.session().store
    crashed = set()

    async def attempts():
        return (await store.find("default", [job.id], bodies=False))[0].attempts

    @step
    async def advance() -> None: ...

    @step
    async def crash_once(number: int) -> None:
        if number not in crashed:
            await eventually(attempts, 1)
            crashed.add(number)
            host.crash()
            await asyncio.sleep(HOUR)

    @app.workflow(retry=Retry(attempts=2))
    async def long() -> None:
        for number in range(4):
            await advance()
            await crash_once(number)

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


@one_store
async def test_more_crashes_than_a_store_keeps_errors_cost_a_job_one_attempt(app):
    record, seen = recorder(app)
    job = await record.enqueue(1)
    async with app:
        store = state_of(app).client.session().store
        dead = Claimer(store, "dead", job.queue)
        for _ in range(MAX_ERRORS + 10):
            assert await dead.take(lease=1) == [job.id]
            await let_pass(store, 1)
    await drain(app)
    info = await job.info()
    assert (info.state, info.attempts, seen) == ("completed", 2, [1])
