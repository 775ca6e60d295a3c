"""Several real worker processes on one store."""

import asyncio
import time
from collections import Counter

import pytest

from asyncqueue import Worker
from tests.support import eventually
from tests.support.jobs import WAIT, counts, live_workers, reaches, shared_stores
from tests.worker import tasks
from tests.worker.tasks import RATE

TARGET = "tests.worker.tasks:app"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


async def soak(app, ledger):
    queues = [app.queue("a"), app.queue("b")]
    for queue in queues:
        await live_workers(queue, 3)
    calls = [
        app.call(
            "retried" if n % 3 else "requeued",
            queue="ab"[n % 2],
            priority=n % 5 // 4,
            group=[None, "x", "y", None, "z", None, "x"][n % 7],
            delay=0.05 * (n % 11 == 0),
        )
        for n in range(600)
    ]
    parts = await asyncio.gather(*(app.enqueue_many(calls[n : n + 20]) for n in range(0, 600, 20)))
    ids = [job.id for part in parts for job in part]
    for queue in queues:
        await eventually(queue.counts, counts(completed=300), timeout=4 * WAIT, interval=0.1)

    deliveries = Counter((entry["id"], entry["attempt"]) for entry in ledger.entries("start"))
    assert deliveries == Counter((id, attempt) for id in ids for attempt in (1, 2))
    assert Counter(entry["id"] for entry in ledger.entries("end")) == Counter(ids)
    for queue in queues:
        assert {(info.attempts, info.errors[-1].attempt) async for info in queue.jobs()} == {(2, 1)}
        history = await queue.history()
        assert sum(s.completed for s in history) == sum(s.retried for s in history) == 300


@shared_stores
async def test_each_job_fails_once_and_succeeds_once_across_processes(app, ledger, spawn_worker):
    flags = ["--queues", "a", "b", "--concurrency", "10"]
    workers = [spawn_worker(TARGET, *flags) for _ in range(3)]

    await soak(app, ledger)

    assert len({entry["pid"] for entry in ledger.entries()}) > 1
    assert await asyncio.gather(*(worker.stop() for worker in workers)) == [0, 0, 0]


@pytest.mark.stores("memory")
async def test_each_job_fails_once_and_succeeds_once_across_workers(app, ledger, monkeypatch):
    monkeypatch.setattr(tasks, "ledger", ledger)
    for name in ["retried", "requeued"]:
        app.task(tasks.fails_once, name=name, retry=tasks.app.tasks[name].retry)
    first, second, third = (Worker(app, queues=["a", "b"], concurrency=10) for _ in range(3))
    async with first, second, third:
        await soak(app, ledger)


def peak(entries, killed_at):
    """The most jobs that ran at once. A run with no end lasted until the kill."""
    steps = [(entry["at"], 1 if entry["event"] == "start" else -1) for entry in entries]
    steps += [(killed_at, -1)] * sum(step for _, step in steps)
    running = highest = 0
    for _, step in sorted(steps):
        running += step
        highest = max(highest, running)
    return highest


@shared_stores
async def test_limits_hold_and_no_slot_leaks_when_one_of_three_workers_is_killed(
    app, ledger, spawn_worker
):
    flags = ["--queues", "slots", "rate", "--concurrency", "20", "--lease", "3"]
    workers = {worker.pid: worker for worker in (spawn_worker(TARGET, *flags) for _ in range(3))}
    slots, rate = app.queue("slots"), app.queue("rate")
    for queue in (slots, rate):
        await live_workers(queue, 3)

    def call(seconds, number):
        return app.call("work", {"seconds": seconds}, queue="slots", group=f"g{number % 3}")

    victim = await app.enqueue("work", {"hang_at_first": True}, queue="slots", group="g0")
    await app.enqueue_many(call(0.05, number) for number in range(90))
    await app.enqueue_many(app.call("work", queue="rate") for _ in range(4 * RATE))
    (start,) = await eventually(lambda: ledger.entries("start", id=victim.id))
    await eventually(lambda: ledger.count("end", queue="slots") >= 10)
    workers[start["pid"]].kill()
    killed_at = time.time()

    await reaches(victim, "completed", attempts=2)
    await eventually(slots.counts, counts(completed=91), interval=0.1)
    await eventually(rate.counts, counts(completed=4 * RATE), interval=0.1)

    assert peak(ledger.entries(queue="slots"), killed_at) <= 5
    for group in ["g0", "g1", "g2"]:
        assert peak(ledger.entries(group=group), killed_at) <= 2
    # The store knows when each job last started; the ledger's times lag by a varying amount.
    done = [info async for info in rate.jobs()]
    starts = sorted(info.started_at.timestamp() for info in done)
    gaps = [round(later - at, 3) for at, later in zip(starts, starts[RATE:], strict=False)]
    assert min(gaps) >= 1
    assert sorted(gaps)[len(gaps) // 4] <= 1 / 0.9, "under 90% of the rate was used"

    await app.enqueue_many(call(3600, number) for number in range(9))
    await eventually(slots.counts, counts(completed=91, active=5, waiting=4))


@pytest.mark.stores("redis")
async def test_twenty_recycled_processes_starve_neither_queue(app, ledger, spawn_worker):
    await app.enqueue_many(app.call("work", queue=queue) for queue in ["first", "second"] * 25)
    for _ in range(10):
        pair = [
            spawn_worker(TARGET, "--queues", "first", "second", "--max-tasks", "1") for _ in "ab"
        ]
        assert [await worker.wait(2 * WAIT) for worker in pair] == [0, 0]

    ran = ledger.entries("end")
    assert len(ran) == len({entry["pid"] for entry in ran}) == 20
    assert {entry["queue"] for entry in ran} == {"first", "second"}
