"""What surrounds a handler: lifespan, middleware, threads and logs."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
import structlog

from asyncqueue import App, Fail, JobFailed, Retry, Snooze, Worker, current_job
from tests.support import eventually


@pytest.fixture
def lines():
    """What the host's own structlog set-up receives."""
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, capture])
    yield capture.entries
    structlog.reset_defaults()


@pytest.mark.parametrize("form", ["takes the app", "takes nothing", "ready made"])
async def test_the_lifespan_surrounds_all_jobs_and_yields_their_state(form):
    events = []

    @asynccontextmanager
    async def lifespan():
        events.append("enter")
        yield "pool"
        events.append("exit")

    forms = {"takes the app": lambda app: lifespan(), "takes nothing": lifespan}
    app = App("memory://", lifespan=forms.get(form) or lifespan())
    task = app.task(name="t")(lambda: events.append(current_job().state))
    for _ in range(2):
        await app.enqueue_many([task.call(), task.call()])
        await Worker(app).run(burst=True)
    assert events == ["enter", "pool", "pool", "exit"] * 2


async def test_a_delay_function_sees_the_error_inside_a_task_groups_wrapper():
    app, seen = App("memory://"), []

    @app.task(retry=Retry(attempts=2, delay=lambda attempt, error: seen.append(type(error)) or 0))
    async def wrapped() -> None:
        raise ExceptionGroup("tasks", [TimeoutError()])

    await wrapped.enqueue()
    await Worker(app).run(burst=True)
    assert seen == [TimeoutError]


async def test_a_lifespan_that_fails_stops_the_start_and_touches_no_job():
    @asynccontextmanager
    async def lifespan():
        raise OSError("no database")
        yield

    app = App("memory://", lifespan=lifespan)
    job = await app.task(name="t")(lambda: None).enqueue()
    worker = Worker(app)
    with pytest.raises(OSError, match="no database"):
        await worker.start()
    assert (worker.healthy, (await job.info()).attempts) == (False, 0)


async def test_middleware_nests_in_order_and_may_change_the_outcome():
    def layer(name):
        async def middleware(job, call_next):
            try:
                return f"{name}({await call_next()})"
            except KeyError:
                raise Fail(f"{name} gave up on {job.task}") from None

        return middleware

    app = App("memory://", middleware=[layer("outer"), layer("inner")])

    @app.task(name="look")
    async def look(key: str) -> str:
        return {"a": "found"}[key]

    good, bad = await look.enqueue("a"), await look.enqueue("b")
    await Worker(app).run(burst=True)
    assert await good.result(0) == "outer(inner(found))"
    with pytest.raises(JobFailed, match="inner gave up on look"):
        await bad.result(0)


async def test_plain_functions_run_side_by_side_in_threads_and_report_progress():
    app = App("memory://")
    together = threading.Barrier(45)  # more than any default thread pool holds

    @app.task
    def meet() -> bool:
        together.wait(30)
        return current_job().progress_sync(1, "met")

    jobs = await app.enqueue_many(meet.call() for _ in range(45))
    await Worker(app).run(burst=True)
    assert all([await job.result(0) for job in jobs])
    assert (await jobs[0].info()).progress.message == "met"


async def test_snooze_and_retry_types_are_seen_through_a_task_group():
    app = App("memory://")
    errors = [Snooze(0), KeyError("retried"), ValueError("not retried")]

    async def stumble():
        raise errors.pop(0)

    @app.task(retry=Retry(base=0, on=KeyError))
    async def grouped() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(stumble())

    job = await grouped.enqueue()
    await Worker(app).run(burst=True)
    info = await job.info()
    assert (info.state, info.attempts, errors) == ("failed", 2, [])


async def test_synchronous_code_enqueues_and_waits_from_any_thread():
    app = App("memory://")

    @app.task(name="double")
    async def double(n: int) -> int:
        return n * 2

    def script(n):
        jobs = [double.enqueue_sync(n), app.enqueue_sync("double", {"n": n})]
        return [job.result_sync(30) for job in jobs + app.enqueue_many_sync([double.call(n)])]

    async with Worker(app):
        results = await asyncio.gather(*(asyncio.to_thread(script, n) for n in range(4)))
    assert results == [[n * 2] * 3 for n in range(4)]


async def test_no_more_jobs_run_at_once_than_the_concurrency():
    app = App("memory://")
    running, peak, go = set(), [], asyncio.Event()

    @app.task
    async def hold() -> None:
        running.add(current_job().id)
        peak.append(len(running))
        await go.wait()
        running.remove(current_job().id)

    jobs = await app.enqueue_many(hold.options(queue=f"q{n % 3}").call() for n in range(30))
    async with Worker(app, queues=["q0", "q1", "q2"], concurrency=4):
        await eventually(lambda: len(running) == 4)
        assert sum([(await queue.counts())["active"] for queue in await app.queues()]) == 4
        go.set()
        await asyncio.gather(*(job.result(30) for job in jobs))
    assert max(peak) == 4


async def test_a_handlers_own_lines_name_its_job_and_the_hosts_set_up_is_kept(lines):
    before = structlog.get_config()
    app = App("memory://")

    @app.task(name="talk", queue="chat")
    async def talk(secret: str) -> None:
        structlog.get_logger().info("hello")

    job = await talk.enqueue("hunter2")
    await Worker(app).run(burst=True)
    fields = {"job_id": job.id, "task": "talk", "queue": "chat", "attempt": 1}
    told = {line["event"]: line for line in lines if fields.items() <= line.items()}
    assert set(told) == {"hello", "job completed"}
    assert "hunter2" not in repr(lines)
    assert structlog.get_config() == before
    assert structlog.contextvars.get_contextvars() == {}


async def test_without_job_logs_only_failures_are_told(lines):
    app = App("memory://")
    task = app.task(name="divide", retry=Retry(1))(lambda n: 1 / n)
    await app.enqueue_many([task.call(1), task.call(0)])
    await Worker(app, log_jobs=False).run(burst=True)
    assert [line["event"] for line in lines if "job_id" in line] == ["job failed"]


def test_a_thread_that_outlives_the_workers_loop_is_told_that_its_progress_went_nowhere():
    app, jobs = App("memory://"), []
    app.task(name="t")(lambda: jobs.append(current_job())).enqueue_sync()
    asyncio.run(Worker(app).run(burst=True))
    assert jobs[0].progress_sync(0.5) is False
    assert asyncio.run(jobs[0].progress(0.5)) is False


@pytest.mark.parametrize(("other", "attempts"), [(KeyError(), 2), (ValueError(), 1)])
async def test_a_group_of_errors_is_retried_if_each_of_them_would_be(other, attempts):
    app = App("memory://")

    @app.task(retry=Retry(attempts=2, base=0, on=KeyError))
    async def fan_out() -> None:
        raise ExceptionGroup("outer", [KeyError(), ExceptionGroup("inner", [other])])

    job = await fan_out.enqueue()
    await Worker(app).run(burst=True)
    assert (await job.info()).attempts == attempts
