"""Stopping, at the worst moments."""

import asyncio
import gc
import os
import random
import signal
import sys
import threading

import pytest

from asyncqueue import Worker
from tests.support import Process, eventually
from tests.support.faults import TARGET, Stopwatch, local_stores
from tests.support.jobs import ONCE, WAIT, Gate, counts, drain, reaches

pytestmark = [pytest.mark.slow, pytest.mark.fresh]
OVERTIME = 6


@local_stores
async def test_sigterm_lets_a_job_longer_than_its_lease_finish(app, ledger, spawn_worker):
    worker = spawn_worker(TARGET, "--lease", "1.5")
    job = await app.enqueue("work", {"seconds": 3.5})
    await eventually(lambda: ledger.count("start"))
    rival = Gate(app, name="work")

    worker.terminate()
    async with Worker(app, lease=1):
        assert await worker.wait() == 0

    await reaches(job, "completed", attempts=1, errors=(), result=worker.pid)
    assert (ledger.count("start"), rival.started) == (1, [])


@pytest.mark.parametrize("fault", ["refuse", "silence"])
async def test_sigterm_ends_a_worker_whose_store_is_away(
    redis, proxy, connect, ledger, spawn_worker, fault
):
    app = connect(redis.url)
    worker = spawn_worker(TARGET, "--lease", "2", "--grace", "0.5", url=proxy.url)
    job = await app.enqueue("work", {"at_first": 3600})
    await eventually(lambda: ledger.count("start"))

    getattr(proxy, fault)()
    watch = Stopwatch()

    assert await worker.stop() == 0
    assert watch.seconds < 0.5 + OVERTIME
    assert worker.logs("stopping without the store", jobs=1)

    @app.task(name="work")
    async def work(at_first: float) -> None: ...

    async with Worker(app):
        await reaches(job, "completed", attempts=2)


@local_stores
async def test_sigterm_hands_back_a_job_that_ignores_cancellation(app, ledger, spawn_worker):
    worker = spawn_worker(TARGET, "--grace", "0")
    job = await app.enqueue("stubborn")
    await eventually(lambda: ledger.count("start"))
    watch = Stopwatch()

    assert await worker.stop() == 0

    assert watch.seconds < OVERTIME + 1
    await reaches(job, "waiting", attempts=0)


@local_stores
async def test_two_sigterms_abandon_no_job(app, ledger, spawn_worker):
    worker = spawn_worker(TARGET, "--grace", "2")
    long = await app.enqueue("work", {"seconds": 3600})
    await eventually(lambda: ledger.count("start"))
    short = await app.enqueue("work", {"seconds": 0.3})
    await eventually(lambda: ledger.count("start"), 2)

    worker.signal(signal.SIGTERM)
    await asyncio.sleep(0.01)
    worker.signal(signal.SIGTERM, group=True)

    assert await worker.wait() == 0
    assert ((await short.info()).state, (await long.info()).state) == ("completed", "waiting")


def resources():
    gc.collect()
    return asyncio.all_tasks(), set(threading.enumerate()), len(os.listdir("/dev/fd"))


@local_stores
@pytest.mark.timeout(300)
async def test_five_hundred_starts_and_stops_leave_nothing_behind(app, logs):
    rng = random.Random(0)

    @app.task(retry=ONCE)
    async def nap() -> None:
        await asyncio.sleep(rng.random() / 200)

    async with app:
        await app.enqueue_many(nap.call() for _ in range(1000))
    await asyncio.sleep(0.05)
    tasks, threads, files = resources()

    worker = Worker(app, concurrency=2, log_jobs=False)
    for _ in range(500):
        running = asyncio.create_task(worker.run())
        await asyncio.sleep(0)
        for _ in range(rng.randrange(3)):
            await asyncio.sleep(rng.choice([0, 0, rng.random() / 100, rng.random() / 50]))
        async with asyncio.timeout(WAIT):
            if rng.random() < 0.3:
                running.cancel()
            else:
                await worker.stop(grace=rng.choice([0, 0.002, 25]))
            await asyncio.wait([running])
        assert running.cancelled() or running.result() is None

    def nothing_is_left():
        now = resources()
        assert (now[0] - tasks, now[1] - threads, max(0, now[2] - files)) == (set(), set(), 0)
        return True

    await eventually(nothing_is_left, timeout=10, interval=0.2)
    assert (await app.queue().counts())["active"] == 0
    await drain(app, concurrency=100, log_jobs=False)
    assert await app.queue().counts() == counts(completed=1000)


FORGETFUL = """
import asyncio, sys
from asyncqueue import App, Worker

app, running = App(sys.argv[1], prefix=sys.argv[2]), asyncio.Event()

@app.task(name="hang")
async def hang() -> None:
    running.set()
    await asyncio.sleep(3600)

async def main():
    await Worker(app).start()
    await running.wait()

asyncio.run(main())
"""


@local_stores
async def test_a_program_that_ends_without_stopping_its_worker_hands_back(app, store_url, prefix):
    job = await app.enqueue("hang")

    with Process([sys.executable, "-X", "dev", "-c", FORGETFUL, store_url, prefix]) as program:
        assert await program.wait() == 0

    info = await job.info()
    assert (info.state, info.attempts, info.errors) == ("waiting", 0, ())
    for complaint in ["Traceback", "Warning:", "never retrieved", "was destroyed"]:
        assert complaint not in program.output
