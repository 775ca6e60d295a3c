"""`current_job().complete(result, tx=)`: the job's end commits with the handler's own writes."""

import asyncio
import contextlib

import pytest
from structlog.testing import capture_logs

from asyncqueue import Fail, JobInfo, LockLost, Retry, Worker, current_job
from asyncqueue.workflows import step
from tests.stores.sql.helpers import DATABASES
from tests.stores.sql.test_transactions import WAYS, settle, transaction
from tests.support.jobs import ONCE, WAIT, drain, reaches

AT_ONCE = Retry(base=0)
on_databases = pytest.mark.stores(*DATABASES)
on_sqlite = pytest.mark.stores("sqlite")


@pytest.fixture
def complete(admin):
    """Call `complete()` in a transaction of its own, and then commit or roll back."""

    async def complete(result, *, how="async connection", end="commit"):
        job = current_job()
        async with transaction(admin, how) as (tx, control):
            call = job.complete_sync if how.startswith("sync") else job.complete
            await settle(call(result, tx=tx))
            await settle(getattr(control, end)())

    return complete


@on_databases
async def test_a_commit_completes_the_job_whatever_the_handler_does_next(app, complete):
    ran, failures = [], []

    @app.task(retry=ONCE)
    async def post(how: str) -> str:
        ran.append(how)
        await complete(how, how=how)
        raise OSError

    @app.on_failure
    async def alert(job: JobInfo) -> None:
        failures.append(job.id)

    jobs = await app.enqueue_many(post.call(how) for how in WAYS)
    with capture_logs() as lines:
        await drain(app)

    assert [await job.result(0) for job in jobs] == ran == WAYS
    assert failures == []
    assert {line["event"] for line in lines if "job_id" in line} == {"job completed"}


@on_sqlite
async def test_a_refusal_while_the_lock_is_held_uses_an_attempt(app, admin):
    @app.task(retry=Retry(attempts=2, base=0))
    async def twice() -> None:
        async with transaction(admin, "async connection") as (tx, _):
            await current_job().complete(None, tx=tx)
            await current_job().complete(None, tx=tx)

    job = await twice.enqueue()
    await drain(app)
    assert (await reaches(job, "failed", attempts=2)).error.type == "LockLost"


@on_databases
async def test_after_a_rollback_the_attempt_ends_as_it_would_have(app, complete):
    @app.task(retry=AT_ONCE)
    async def post() -> str:
        await complete("rolled back", end="rollback")
        if current_job().attempt == 1:
            raise OSError
        return "returned"

    job = await post.enqueue()
    await drain(app)
    assert (await job.result(0), (await job.info()).attempts) == ("returned", 2)


@on_databases
async def test_a_thread_commits_its_rows_once_and_only_while_it_has_the_job(app, admin, prefix):
    table, refused = f"entries_{abs(hash(prefix))}", []
    admin.sql(f"CREATE TABLE {table} (number INTEGER)")

    @app.task(retry=AT_ONCE)
    def post(number: int) -> None:
        job = current_job()
        if number == 0:
            asyncio.run_coroutine_threadsafe(post.job(job.id).cancel(), loop).result()
        with contextlib.closing(admin.connect()) as tx:
            tx.cursor().execute(f"INSERT INTO {table} VALUES ({number})")
            try:
                job.complete_sync(None, tx=tx)
            except LockLost:
                refused.append(number)
                raise
            tx.commit()
        raise OSError

    loop = asyncio.get_running_loop()
    jobs = await app.enqueue_many(post.call(number) for number in range(2))
    await drain(app)

    assert [(await job.info()).state for job in jobs] == ["cancelled", "completed"]
    assert (refused, admin.sql(f"SELECT number FROM {table}")) == ([0], [(1,)])


@on_databases
async def test_a_batch_completes_its_items_but_for_those_with_an_exception(app, complete):
    @app.batch(size=3)
    async def halve(numbers: list[int]) -> list[int | Exception]:
        results = [Fail("odd") if number % 2 else number // 2 for number in numbers]
        await complete(results)
        return [result if isinstance(result, Fail) else -1 for result in results]

    jobs = await app.enqueue_many(halve.call(number) for number in (2, 3, 4))
    await drain(app)
    infos = [await job.info() for job in jobs]
    assert [(info.state, info.result) for info in infos] == [
        ("completed", 1),
        ("failed", None),
        ("completed", 2),
    ]


@on_sqlite
async def test_a_cancelled_item_costs_the_rest_of_its_batch_no_attempt(app, complete):
    calls = []

    @app.batch(size=2, retry=ONCE)
    async def post(numbers: list[int]) -> list[int]:
        calls.append(numbers)
        await jobs[0].cancel()
        await complete(numbers)
        return numbers

    jobs = await app.enqueue_many(post.call(number) for number in range(2))
    await drain(app)
    assert (calls, await jobs[1].result(0)) == ([[0, 1], [1]], 1)


@on_databases
@pytest.mark.parametrize("how", ["async session", "sync driver"])
async def test_a_step_that_has_committed_is_not_run_again(app, complete, how, prefix):
    ran = []

    @step(retry=AT_ONCE, name=f"post {prefix}")
    async def post(number: int) -> int:
        ran.append(number)
        await complete(10 * number, how=how, end="rollback" if ran == [1] else "commit")
        raise OSError

    @app.workflow
    async def transfer() -> list[int]:
        return [await post(1), await post(2)]

    job = await transfer.enqueue()
    async with Worker(app):
        assert await job.result(WAIT) == [10, 20]
    assert ran == [1, 1, 2]


@on_sqlite
async def test_a_step_that_has_committed_is_not_run_again_after_a_shutdown(app, complete):
    ran, committed = [], asyncio.Event()

    @step(retry=Retry(attempts=2, base=0))
    async def post() -> int:
        ran.append("post")
        await complete(7)
        committed.set()
        await asyncio.Event().wait()

    @app.workflow
    async def transfer() -> int:
        return await post()

    job = await transfer.enqueue()
    async with Worker(app, grace=0):
        await committed.wait()
    await drain(app)
    assert (await job.result(0), ran) == (7, ["post"])


@on_sqlite
async def test_what_cannot_be_completed_is_refused_and_changes_nothing(app, complete):
    @step
    async def inner() -> None:
        await complete(1)

    @app.task(retry=ONCE)
    async def misuse(how: str) -> int:
        match how:
            case "no transaction":
                await current_job().complete(1, tx=None)
            case "wrong type":
                await complete("one")
            case "called step":
                await inner()
        return 1

    @app.workflow(retry=ONCE)
    async def own_code() -> None:
        await current_job().complete(None, tx=object())

    expected = {
        await misuse.enqueue("no transaction"): "open transaction",
        await misuse.enqueue("wrong type"): "integer",
        await misuse.enqueue("called step"): "in the caller",
        await own_code.enqueue(): "into a step",
    }
    await drain(app)
    for job, words in expected.items():
        assert words in (await reaches(job, "failed")).error.message


@pytest.mark.stores("redis")
async def test_redis_says_that_it_cannot_join_a_transaction(app):
    @app.task(retry=ONCE)
    async def post() -> None:
        await current_job().complete(None, tx=object())

    job = await post.enqueue()
    await drain(app)
    assert "needs a SQL store" in (await job.info()).error.message
