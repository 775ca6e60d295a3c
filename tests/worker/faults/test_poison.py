"""Jobs that kill real worker processes."""

import signal
import time

import pytest

from tests.support import eventually
from tests.support.jobs import WAIT, counts, live_workers

TARGET = "tests.worker.faults.poison:app"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.mark.stores("redis")
@pytest.mark.parametrize(("culprits", "most_crashes"), [(1, 12), (2, 24)])
async def test_only_the_jobs_that_segfault_fail(app, spawn_worker, culprits, most_crashes):
    calls = [
        app.call("parse", {"segfault": n in (20, 30)[:culprits]}) for n in range(99 + culprits)
    ]
    await app.enqueue_many(calls)
    workers = [spawn_worker(TARGET, "--lease", "0.5")]

    async def unfinished():
        if not workers[-1].alive:
            workers.append(spawn_worker(TARGET, "--lease", "0.5"))
        now = await app.queue().counts()
        return now["waiting"] + now["scheduled"] + now["active"]

    await eventually(unfinished, 0, timeout=8 * WAIT, interval=0.05)

    assert await app.queue().counts() == counts(completed=99, failed=culprits)
    assert [worker.returncode for worker in workers[:-1]] == [-signal.SIGSEGV] * len(workers[:-1])
    assert len(workers) - 1 <= most_crashes
    async for info in app.queue().jobs("failed"):
        assert info.error.type == "WorkerCrashed"
        assert (await app.queue().job(info.id).info()).arguments == {"segfault": True}
    assert max([info.attempts async for info in app.queue().jobs("completed")]) <= 1 + culprits


@pytest.mark.stores("redis", "postgres")
async def test_fifty_jobs_of_a_killed_worker_all_run_again_within_the_lease(
    app, ledger, spawn_worker
):
    victim = spawn_worker(TARGET, "--lease", "2")
    await app.enqueue_many(app.call("parse", {"seconds": 3600}) for _ in range(50))
    await eventually(lambda: ledger.count("start"), 50)
    spawn_worker(TARGET, "--lease", "2")
    await live_workers(app.queue(), 2)

    victim.kill()
    killed_at = time.time()

    await eventually(lambda: ledger.count("start", attempt=2), 50)
    assert ledger.entries("start")[-1]["at"] - killed_at < 2 + 2


@pytest.mark.stores("redis")
@pytest.mark.parametrize(
    ("die", "error"), [("before", "LockExpired"), ("after", "PermissionError")]
)
async def test_the_hook_runs_though_the_worker_is_killed_as_the_job_fails(
    app, ledger, spawn_worker, die, error
):
    job = await app.enqueue("refuse", {"die": die})
    assert await spawn_worker(TARGET, "--lease", "0.5").wait() == -signal.SIGKILL
    assert ledger.count("hook") == 0

    spawn_worker(TARGET)

    await eventually(app.queue().counts, counts(failed=1, completed=1))
    assert [(entry["id"], entry["error"]) for entry in ledger.entries("hook")] == [(job.id, error)]
