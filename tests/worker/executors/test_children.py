"""`isolate=True`, under a worker in this process. Starting a child is dear, so tests share them."""

import os
import signal
from datetime import date

import pytest
import structlog

from asyncqueue import App, ConfigurationError, Worker
from asyncqueue.api.app import state_of
from asyncqueue.testing import Harness
from tests.support import eventually
from tests.support.ledger import VARIABLE
from tests.worker.executors import tasks
from tests.worker.executors.helpers import WAIT, failure_of, living

pytestmark = [pytest.mark.slow, pytest.mark.stores("memory")]


async def result_of(enqueuing):
    return await (await enqueuing).result(WAIT)


async def test_a_warm_child_gives_a_handler_what_the_worker_would(app, ledger, tmp_path, caplog):
    page = tasks.Page(number=1, day=date(2030, 1, 2))
    async with Worker(app, max_isolated=1):
        turn = tasks.turn.options(id="one", headers={"user": "7"})
        turned, facts = await result_of(turn.enqueue(page))
        child = facts["pid"]
        assert turned == tasks.Page(number=2, day=page.day)
        assert facts == {"id": "one", "last": False, "user": "7", "state": child, "pid": child}
        assert await result_of(tasks.pid.enqueue()) == child != os.getpid()

        assert await result_of(tasks.depends.enqueue()) == "real"
        assert ledger.count("closed", pid=child) == 1

        even, odd, other = await app.enqueue_many(map(tasks.halve.call, [4, 5, 6]))
        assert [await even.result(WAIT), await other.result(WAIT)] == [2, 3]
        assert (await failure_of(odd)).message == "odd"

        pytest.importorskip("structlog", "25.5", reason="its capture_logs takes no processors")
        merging = [structlog.contextvars.merge_contextvars]
        with structlog.testing.capture_logs(merging) as lines:
            job = await tasks.chatty.enqueue(str(tmp_path / "gate"))

            async def progress():
                return getattr((await job.info()).progress, "message", None)

            await eventually(progress, "half")
        (tmp_path / "gate").touch()
        await job.result(WAIT)
    [line] = [line for line in lines if line["event"] == "from structlog"]
    assert (line["order"], line["job_id"]) == (7, job.id)
    [record] = [record for record in caplog.records if record.name == "shop"]
    assert (record.getMessage(), record.process) == ("from logging", child)
    assert [e["event"] for e in ledger.entries(pid=child)] == ["entered", "closed", "left"]
    assert not living([child])


async def test_errors_arrive_with_their_class_and_traceback(app, monkeypatch):
    seen = []

    async def watch(job, call_next):
        try:
            return await call_next()
        except Exception as error:
            seen.append(error)
            raise

    async def attempts_and_error(what):
        job = await tasks.raises.enqueue(what)
        error = await failure_of(job)
        return (await job.info()).attempts, error

    monkeypatch.setattr(state_of(app), "middleware", [watch])
    async with Worker(app, max_isolated=1):
        attempts, error = await attempts_and_error("api")
        assert (attempts, error.type, error.message) == (2, "ApiError", "status 503")
        assert "raise ApiError(503" in error.traceback and "the cause" in error.traceback
        assert (type(seen[0]), seen[0].status) == (tasks.ApiError, 503)
        assert type(seen[0].__cause__) is KeyError

        attempts, error = await attempts_and_error("local")
        assert (attempts, error.type) == (1, "Local")
        assert isinstance(seen[-1], LookupError)

        for what, name in [("fail", "Fail"), ("group", "Fail"), ("bad result", "InvalidResult")]:
            attempts, error = await attempts_and_error(what)
            assert (attempts, error.type) == (1, name)

        job = await tasks.raises.enqueue("snooze")
        assert await job.result(WAIT) == 7
        assert (await job.info()).attempts == 1


async def test_a_death_is_one_failed_attempt_that_names_its_cause(app, ledger):
    causes = {
        "segfault": ("ProcessDied", "killed by SIGSEGV"),
        "sys.exit": ("SystemExit", "4"),
        "exit": ("ProcessDied", "exited with code 3"),
        str(signal.SIGTERM): ("ProcessDied", "killed by SIGTERM"),
    }
    async with Worker(app, max_isolated=1):
        for how, (name, words) in causes.items():
            error = await failure_of(await tasks.die.enqueue(how))
            assert error.type == name and words in error.message
        assert not living(pid for entry in ledger.entries("family") for pid in entry["pids"])


async def test_a_timeout_a_cancel_and_a_stop_each_kill_all_that_the_job_started(app, ledger):
    async def family(number):
        return (await eventually(lambda: ledger.entries("family")[number:]))[0]["pids"]

    async with Worker(app, max_isolated=1, grace=0):
        error = await failure_of(await tasks.hang.options(timeout=1).enqueue())
        assert error.type == "TimeoutError"
        assert not living(await family(0))

        cancelled = await tasks.hang.enqueue()
        pids = await family(1)
        assert living(pids) == pids
        await cancelled.cancel()
        await eventually(lambda: living(pids), [])

        stopped = await tasks.hang.enqueue()
        pids = await family(2)
    assert not living(pids)
    assert (await stopped.info()).state == "waiting"


async def test_max_memory_kills_only_the_job_that_passes_it(app):
    async with Worker(app, max_isolated=1):
        # Each leaks 150 MB, and the second would be over the limit in the first one's process.
        first, second = [await result_of(tasks.allocate.enqueue(150, 0.1)) for _ in range(2)]
        assert first != second
        for elsewhere in (False, True):
            error = await failure_of(await tasks.allocate.enqueue(300, WAIT, elsewhere))
            assert error.type == "MemoryLimitExceeded"
            assert "max_memory of 300 MB" in error.message


async def test_waiting_for_a_child_uses_no_timeout_and_holds_up_no_other_queue(
    app, ledger, tmp_path
):
    gate = tmp_path / "gate"
    async with Worker(app, max_isolated=1, concurrency=3):
        running = await tasks.gated.enqueue(str(gate))
        await eventually(lambda: ledger.count("start"))
        waiting = [await tasks.pid.options(timeout=1).enqueue() for _ in range(5)]
        # By the time that this one is due, the timeouts of those that wait would have passed.
        assert await result_of(tasks.light.options(delay=1.2).enqueue()) == os.getpid()
        gate.touch()
        child = await running.result(WAIT)
        assert [await job.result(WAIT) for job in waiting] == [child] * 5
    assert [(await job.info()).errors for job in waiting] == [()] * 5


@pytest.mark.stores("memory", "sqlite")
async def test_an_isolated_job_can_wait_for_another(app):
    async with Worker(app, max_isolated=1, concurrency=1):
        first, second = await result_of(tasks.parent.enqueue())
    assert len({first, second, os.getpid()}) == 3


async def test_an_isolated_job_can_wait_for_one_that_waits_for_an_isolated_job(app):
    async with Worker(app, max_isolated=1, concurrency=1):
        first, second = await result_of(tasks.grandparent.enqueue())
    assert len({first, second, os.getpid()}) == 3


async def test_a_harness_runs_children_with_its_store_and_its_overrides(app):
    with Harness(app, overrides={tasks.get_session: tasks.get_fake_session}) as harness:
        await tasks.depends.enqueue()
        await tasks.parent.enqueue()
        ran = {job.task: job.result for job in await harness.drain()}
        harness.assert_enqueued(tasks.pid.call(), times=1)
    assert ran["depends"] == "fake"
    assert ran["parent"][1] == ran["pid"] != os.getpid()


async def test_a_child_that_cannot_start_fails_an_attempt_and_is_tried_again(app, monkeypatch):
    async with Worker(app, max_isolated=1):
        with monkeypatch.context() as patch:
            patch.delenv(VARIABLE)  # the lifespan needs it
            await failure_of(await tasks.die.enqueue("exit"))
            error = await failure_of(await tasks.die.enqueue("exit"))
        assert error.message.startswith("cannot start a child process: KeyError")
        assert await result_of(tasks.pid.enqueue()) != os.getpid()


async def test_a_task_that_a_child_cannot_load_is_reported_at_the_start(app, monkeypatch):
    def nested() -> None: ...

    local = App("memory://")
    local.task(nested, name="nested", isolate=True)
    with pytest.raises(ConfigurationError, match=r"cannot load nested .* top level"):
        await Worker(local).start()

    monkeypatch.setitem(state_of(app).tasks, "nested", state_of(local).tasks["nested"])
    with pytest.raises(ConfigurationError, match=r"test_children doesn't register 'nested'"):
        await Worker(app).start()
