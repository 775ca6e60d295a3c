"""What a child shares with other processes and other jobs: waits, limiters and transactions."""

from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from asyncqueue import Worker
from tests.support import eventually
from tests.support.jobs import reaches
from tests.worker.executors import tasks
from tests.worker.executors.helpers import WAIT

pytestmark = pytest.mark.slow


async def result_of(enqueuing):
    return await (await enqueuing).result(WAIT)


@pytest.mark.stores("sqlite")
async def test_isolated_jobs_finish_when_each_awaits_one_that_the_other_worker_has(
    app, ledger, tmp_path
):
    gate, jobs = str(tmp_path / "gate"), []
    async with AsyncExitStack() as workers:
        for name, other in ["ab", "ba"]:  # each worker takes a parent and the other's child
            jobs.append(await tasks.tree.enqueue(other, gate))
            child = await tasks.tree.options(id=name).enqueue(None, gate)
            await workers.enter_async_context(Worker(app, max_isolated=1, concurrency=2, grace=0))
            await reaches(child, "active")
        await eventually(lambda: ledger.count("start"), 2)
        Path(gate).touch()
        for job in jobs:
            await job.result(WAIT)


@pytest.mark.stores("sqlite")
async def test_a_childs_place_in_a_limiter_returns_when_the_child_is_killed_or_dies(app, ledger):
    async with Worker(app, max_isolated=1, grace=0):
        hanging = await tasks.hog.enqueue("hang")
        await eventually(lambda: ledger.count("holding"))
        await hanging.cancel()
        await result_of(tasks.hog.enqueue("exit"))


@pytest.mark.stores("sqlite")
async def test_a_childs_place_in_a_limiter_returns_when_it_is_killed_at_its_timeout(app, ledger):
    async with Worker(app, max_isolated=1, grace=0):
        await result_of(tasks.hog.options(timeout=3).enqueue("hang"))
    assert ledger.count("holding") == 1


@pytest.mark.stores("memory")
async def test_a_child_flushes_a_jobs_writers_and_keeps_none_of_its_variables(app, ledger):
    async with Worker(app, max_isolated=1):
        assert [await result_of(tasks.swap_language.enqueue()) for _ in range(2)] == ["none"] * 2
        await result_of(tasks.write.enqueue())
        assert ledger.count("flushed") == 1


@pytest.mark.stores("sqlite", "postgres")
async def test_a_child_completes_its_job_or_its_batch_in_a_transaction(app, admin, ledger):
    jobs = [await tasks.post.enqueue(admin.alchemy_url(blocking=True))]
    jobs += await app.enqueue_many([tasks.post_all.call(admin.alchemy_url(blocking=False))] * 2)
    await Worker(app, max_isolated=1).run(burst=True)
    assert [await job.result(0) for job in jobs] == ["committed"] * 3
    assert ledger.count("posted") == 2
