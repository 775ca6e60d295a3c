"""Handlers that block the event loop."""

import time

import pytest

from asyncqueue import Worker
from tests.support import Python, eventually
from tests.support.faults import TARGET, echo, idle_workers, key, lasting_stores, local_stores
from tests.support.jobs import WAIT, live_workers, reaches
from tests.support.ledger import VARIABLE
from tests.support.processes import PREFIX_VARIABLE

pytestmark = pytest.mark.slow


@lasting_stores
async def test_a_handler_that_blocks_for_three_leases_runs_once(app, ledger, spawn_worker):
    workers = {w.pid: w for w in (spawn_worker(TARGET, "--lease", "1.5") for _ in range(2))}
    await live_workers(app.queue(), 2)

    job = await app.enqueue("block", {"seconds": 4.5})

    info = await reaches(job, "completed", attempts=1, errors=())
    assert ledger.count("start") == 1
    line = await workers[info.result].logged("event loop blocked", job_id=job.id)
    assert line["task"] == "block"
    assert line["stack"].endswith("time.sleep(seconds)  # the culprit")


@local_stores
async def test_a_worker_that_gevent_has_patched_keeps_its_locks_too(
    app, store_url, prefix, ledger, spawn_worker
):
    env = {"ASYNCQUEUE_URL": store_url, PREFIX_VARIABLE: prefix, VARIABLE: ledger.path}
    job = await app.enqueue("block", {"seconds": 3})

    with Python("-m", "tests.worker.faults.patched", env=env, fresh=True):
        await reaches(job, "active")
        spawn_worker(TARGET)
        await reaches(job, "completed", attempts=1, errors=())

    assert ledger.count("start") == 1


@local_stores
async def test_past_max_stall_the_job_goes_to_another_worker(app, ledger, spawn_worker):
    flags = ["--lease", "1", "--max-stall", "2"]
    workers = {w.pid: w for w in (spawn_worker(TARGET, *flags) for _ in range(2))}
    await live_workers(app.queue(), 2)

    job = await app.enqueue("block", {"seconds": 3600})

    await reaches(job, "completed", attempts=2)
    first, second = ledger.entries("start")
    assert second["at"] - first["at"] > 2
    assert workers[first["pid"]].logs("past max_stall")


async def test_a_claim_whose_reply_lies_unread_keeps_its_lock(redis, proxy, connect, prefix):
    app = connect(proxy.url)
    _, runs = echo(app)

    def lock_ends():
        seconds, micros = map(int, redis.command("TIME"))
        entry = redis.command("ZRANGE", key(prefix, "active"), 0, 0, "WITHSCORES")
        return entry and float(entry[1]) / 1000 - seconds - micros / 1e6

    async with Worker(app, lease=1.5):
        await idle_workers(redis, prefix, 1)
        proxy.delay = 0.15
        job = await connect(redis.url).enqueue("echo")
        await eventually(lock_ends, interval=0.005)
        proxy.delay = 0
        assert runs == [], "the reply came too soon for this test"

        margins = []
        for _ in range(30):  # two leases, during which the loop never turns
            time.sleep(0.1)
            margins.append(lock_ends())

        assert min(margins) > 0
        await job.result(timeout=WAIT)
    assert runs == [(0, 1)]


@local_stores
async def test_a_plain_function_blocks_nothing(app, logs):
    @app.task
    def slow() -> None:
        time.sleep(2.5)

    async with Worker(app, lease=2):
        await reaches(await slow.enqueue(), "completed", attempts=1)
    assert [line for line in logs("blocked") if "job_id" in line] == []
