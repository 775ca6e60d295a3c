"""A Celery program on every store, beside native tasks, and where Celery has no answer."""

import asyncio
import sys
from datetime import timedelta

import pytest

from asyncqueue import Worker
from asyncqueue.celery import Celery, Task, chord, group
from asyncqueue.celery.exceptions import ChordError, TaskRevokedError
from asyncqueue.celery.jobs import NOTE
from asyncqueue.testing import Harness
from tests.support import eventually


class Declined(Exception):
    pass


@pytest.fixture
def tasks(celery):
    return declare(celery)


def declare(celery):
    class Tasks:
        add = celery.task(name="add")(lambda x, y: x + y)
        total = celery.task(name="total")(sum)

        @staticmethod
        @celery.task
        def fail(*args):
            raise Declined(*args)

        @staticmethod
        @celery.task(bind=True)
        def again(self, secret):
            if not self.request.retries:
                raise self.retry(args=[secret * 2], countdown=0)
            return len(secret)

    return Tasks


def get(result, **options):
    return asyncio.to_thread(result.get, 30, **options)


async def test_a_canvas_runs_on_every_store(store_url, prefix, monkeypatch):
    monkeypatch.setenv("ASYNCQUEUE_PREFIX", prefix)
    celery = Celery(broker=store_url, worker_pool="threads")
    t = declare(celery)
    async with Worker(celery.load_asyncqueue()):
        result = chord([t.add.s(1, 2) | t.add.s(3), t.again.s("ab")])(t.total.s())
        failed = (t.fail.s("no") | t.add.s(1))()
        assert await get(result) == 10
        assert repr(await get(celery.AsyncResult(failed.id), propagate=False)) == "Declined('no')"


async def test_a_native_task_can_be_sent_by_name_and_be_in_a_canvas(celery, tasks):
    @celery.asyncqueue.task(name="double")
    async def double(x: int) -> int:
        return 2 * x

    async with Worker(celery.load_asyncqueue()):
        assert await get(celery.send_task("double", [4])) == 8
        steps = celery.signature("double") | tasks.add.s(1)
        assert await get((tasks.add.s(1, 2) | steps)()) == 7
        refused = await get((tasks.add.s("a", "b") | steps)(), propagate=False)
        assert type(refused).__name__ == "InvalidArguments"


async def test_a_failure_is_a_failed_job_that_can_be_retried(celery, tasks):
    async with Worker(celery.load_asyncqueue()):
        result = tasks.fail.delay("no")
        await get(result, propagate=False)
    job = celery.asyncqueue.queue("celery").job(result.id)
    info = await job.info()
    assert (info.state, info.attempts, str(info.error)) == ("failed", 1, "Declined: no")
    assert await job.retry()
    assert celery.AsyncResult(result.id).state == "PENDING"


@pytest.mark.parametrize(
    ("backend", "ignored", "state"),
    [("memory://", False, "SUCCESS"), ("memory://", True, None), (None, False, None)],
)
async def test_a_job_stays_for_a_day_only_if_celery_would_keep_its_result(
    celery, backend, ignored, state
):
    celery.conf.result_backend = backend
    task = celery.task(name="t", ignore_result=ignored)(lambda: 1)
    app = celery.load_asyncqueue()
    with Harness(app) as harness:
        result = task.delay()
        await harness.advance(timedelta(hours=2))
        await app.prune()
        assert (await app.queue("celery").counts())["completed"] == (1 if state else 0)
        assert result.state == (state or "PENDING")


async def test_a_retrys_arguments_outlast_results(celery, tasks):
    celery.conf.result_expires = 1
    app = celery.load_asyncqueue()
    with Harness(app) as harness:
        tasks.again.delay("ab")
        await harness.advance(timedelta(days=1))
        await app.prune()
        assert [job.task for job in (await app.queue("celery").page("completed")).jobs] == [NOTE]


async def test_a_hook_that_reports_a_state_is_told_that_it_is_too_late(celery, caplog):
    class Reporting(Task):
        def on_failure(self, *details):
            self.update_state(state="GAVE_UP")

    task = celery.task(name="t", base=Reporting)(lambda: 1 / 0)
    async with Worker(celery.load_asyncqueue()):
        assert isinstance(await get(task.delay(), propagate=False), ZeroDivisionError)
    assert "doesn't support update_state() after the task has ended" in caplog.text


def test_a_worker_serves_the_default_queue_and_those_of_native_tasks(celery):
    celery.task(name="routed", queue="other")(lambda: None)
    native = celery.load_asyncqueue()
    assert native.worker_options()["queues"] == ["celery"]
    native.task(lambda: None, name="moved", queue="new")
    assert native.worker_options()["queues"] == ["celery", "new"]


async def test_an_exception_with_huge_arguments_keeps_its_class(celery, tasks):
    async with Worker(celery.load_asyncqueue()):
        with pytest.raises(Declined, match="😀😀"):
            await get(tasks.fail.delay("😀" * 20_000))


async def test_arguments_stay_out_of_logs_and_errors(celery, tasks, capfd, caplog):
    async with Worker(celery.load_asyncqueue()):
        result = tasks.again.delay("hunter" + "2")
        assert await get(result) == 14
    info = await celery.asyncqueue.queue("celery").job(result.id).info()
    assert len(info.errors) == 1
    assert "hunter2" not in f"{capfd.readouterr()}{caplog.text}{info.errors}"


async def test_a_failure_in_an_inner_header_fails_the_outer_chord(celery, tasks):
    inner = chord([tasks.fail.s(), tasks.add.s(1, 1)], tasks.total.s())
    async with Worker(celery.load_asyncqueue()):
        result = chord([inner, tasks.add.s(2, 2)])(tasks.total.s())
        with pytest.raises(ChordError, match="Declined"):
            await get(celery.AsyncResult(result.id))


@pytest.mark.parametrize("by_id", [False, True])
async def test_a_headers_task_is_revoked_before_it_has_a_job(celery, tasks, by_id):
    result = (group(tasks.add.s(n, n) for n in range(5)) | tasks.total.s())()
    header = result.parent
    (celery.AsyncResult(header[3].id) if by_id else header[3]).revoke()
    async with Worker(celery.load_asyncqueue()):
        values = await get(header, propagate=False)
        await eventually(lambda: result.state == "FAILURE")
    assert isinstance(values.pop(3), TaskRevokedError)
    assert values == [0, 2, 4, 8]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_may_name_types_that_only_a_type_checker_imports(celery, tasks):
    seen = []

    @celery.task
    def errback(request: Context, error: Exception, traceback: str) -> None:  # noqa: F821
        seen.append(error.args)

    tasks.fail.apply([1], link_error=errback.s())
    assert seen == [(1,)]
