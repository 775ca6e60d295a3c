"""Workers that die or freeze in mid-job."""

import time

import pytest

from tests.support import eventually
from tests.support.faults import TARGET, lasting_stores, local_stores
from tests.support.jobs import WAIT, counts, live_workers, reaches

pytestmark = pytest.mark.slow


@lasting_stores
async def test_a_killed_workers_job_runs_again_within_the_lease(app, ledger, spawn_worker):
    workers = {w.pid: w for w in (spawn_worker(TARGET, "--lease", "2") for _ in range(2))}
    await live_workers(app.queue(), 2)
    job = await app.enqueue("work", {"at_first": 3600})
    (first,) = await eventually(lambda: ledger.entries("start"))

    workers.pop(first["pid"]).kill()
    killed_at = time.time()

    assert [await job.result(timeout=WAIT)] == list(workers)
    assert ledger.entries("start", attempt=2)[0]["at"] - killed_at < 2 + 2
    info = await job.info()
    assert (info.attempts, [error.type for error in info.errors]) == (2, ["LockExpired"])


@local_stores
async def test_a_job_that_kills_every_worker_ends_as_a_dead_letter(app, ledger, spawn_worker):
    job = await app.enqueue("die")
    for _ in range(2):
        assert await spawn_worker(TARGET, "--lease", "0.5").wait() == 1

    survivor = spawn_worker(TARGET)

    info = await reaches(job, "failed", attempts=2)
    assert [error.type for error in info.errors] == ["LockExpired"] * 2 + ["WorkerCrashed"]
    assert ledger.count("start") == 2
    assert survivor.alive


@lasting_stores
async def test_a_thawed_worker_changes_nothing(app, ledger, spawn_worker):
    """It wakes with three stale attempts, while the other worker still runs all three."""
    sleeper = spawn_worker(TARGET, "--lease", "1")
    jobs = [await app.enqueue("outlive", {"then": then}) for then in ["finish", "fail", "wait"]]
    await eventually(lambda: ledger.count("start"), 3)
    sleeper.freeze()
    other = spawn_worker(TARGET)
    await eventually(lambda: ledger.count("start", pid=other.pid), 3)

    ledger.append("go")
    sleeper.thaw()

    await eventually(lambda: ledger.count("outcome", pid=sleeper.pid), 3)
    assert {entry["outcome"] for entry in ledger.entries("outcome")} == {"lost"}
    assert ledger.count("cancelled", id=jobs[2].id) == 1
    assert {entry["recorded"] for entry in ledger.entries("progress")} == {False}
    assert await app.queue().counts() == counts(active=3)
    await sleeper.logged("lock lost", job_id=jobs[2].id)

    ledger.append("done")
    for job in jobs:
        info = await reaches(job, "completed", attempts=2, result=other.pid, progress=None)
        assert [error.type for error in info.errors] == ["LockExpired"]


@local_stores
async def test_a_worker_thawed_after_the_job_finished_works_on(app, ledger, spawn_worker):
    sleeper = spawn_worker(TARGET, "--lease", "1")
    job = await app.enqueue("outlive", {"then": "fail"})
    await eventually(lambda: ledger.count("start"))
    sleeper.freeze()
    ledger.append("go")
    ledger.append("done")
    other = spawn_worker(TARGET, "--max-tasks", "1")
    finished = await reaches(job, "completed", result=other.pid)

    sleeper.thaw()

    await eventually(lambda: ledger.count("outcome", pid=sleeper.pid, outcome="lost"))
    assert await job.info() == finished
    assert await (await app.enqueue("work")).result(timeout=WAIT) == sleeper.pid
