"""Isolated and stuck jobs under the programs that people run."""

import os
import signal
import sys
import textwrap

import psutil
import pytest

from tests.support import Process, eventually
from tests.worker.executors import tasks
from tests.worker.executors.helpers import WAIT, failure_of, living

pytestmark = pytest.mark.slow
on_sqlite = pytest.mark.stores("sqlite")

TARGET = "tests.worker.executors.tasks:app"


@on_sqlite
async def test_a_segfault_among_healthy_jobs_crashes_no_worker(app, spawn_worker):
    calls = [tasks.pid.call() for _ in range(99)]
    calls.insert(10, tasks.die.call("segfault"))
    jobs = await app.enqueue_many(calls)

    supervisor = spawn_worker(TARGET, "--processes", "1", "--max-isolated", "2", "--burst")

    assert await supervisor.wait(WAIT) == 0
    infos = [await job.info() for job in jobs]
    assert [number for number, info in enumerate(infos) if info.state != "completed"] == [10]
    assert {info.attempts for info in infos} == {1}
    assert len(supervisor.logs("worker started")) == 1


@on_sqlite
async def test_killing_the_worker_leaves_no_descendant(app, spawn_worker, ledger):
    await tasks.hang.enqueue()
    worker = spawn_worker(TARGET)
    [family] = await eventually(lambda: ledger.entries("family"), timeout=WAIT)
    assert living(family["pids"]) == family["pids"]

    worker.signal(signal.SIGKILL)

    await eventually(lambda: living(family["pids"]), [])


@on_sqlite
async def test_sigterm_to_every_process_lets_the_job_finish(app, spawn_worker, ledger, tmp_path):
    job = await tasks.gated.enqueue(str(tmp_path / "gate"))
    worker = spawn_worker(TARGET)
    await eventually(lambda: ledger.count("start"), timeout=WAIT)

    for process in [worker.popen, *psutil.Process(worker.pid).children(recursive=True)]:
        os.kill(process.pid, signal.SIGTERM)

    stopping = await worker.logged("worker stopping")
    assert "job_id" not in stopping
    (tmp_path / "gate").touch()
    assert await worker.wait() == 0
    assert (await job.info()).state == "completed"


@on_sqlite
async def test_a_process_that_holds_the_gil_is_ended_and_replaced(app, spawn_worker, ledger):
    stuck = await tasks.freeze.options(queue="other").enqueue()
    flags = ["--processes", "1", "--queues", "other", "--max-stall", "2", "--lease", "1"]
    supervisor = spawn_worker(TARGET, *flags)

    line = await supervisor.logged("stopped answering", timeout=WAIT)

    assert line["pid"] == ledger.entries("start")[0]["pid"]
    assert "in hold_the_gil" in line["stack"]
    await failure_of(stuck)
    assert await (await tasks.light.enqueue()).result(WAIT) != line["pid"]


async def run_script(tmp_path, source, words=("script.py",), **modules):
    for name, text in {"script": source, **modules}.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
    with Process([sys.executable, *words], cwd=tmp_path) as script:
        await script.wait(WAIT)
    return script


@pytest.mark.parametrize("words", [["script.py"], ["-m", "script"]], ids=["path", "module"])
async def test_a_task_in_the_main_script_runs_inside_fastapi(tmp_path, words):
    script = await run_script(
        tmp_path,
        """
        import os
        from asyncqueue import App, Retry, Worker, current_job

        app = App("memory://")

        class Flaky(Exception): ...

        @app.task(isolate=True, retry=Retry(base=0.01, on=Flaky))
        def where() -> int:
            if current_job().attempt == 1:
                raise Flaky
            return os.getpid()

        if __name__ == "__main__":
            from fastapi import FastAPI
            from fastapi.testclient import TestClient

            api = FastAPI(lifespan=Worker(app).lifespan)

            @api.get("/")
            async def elsewhere():
                return await (await where.enqueue()).result() != os.getpid()

            with TestClient(api) as client:
                print("elsewhere:", client.get("/").text)
        """,
        words,
    )
    assert "elsewhere: true" in script.output, script.output


async def test_a_script_that_starts_its_worker_on_import_is_told_so(tmp_path):
    script = await run_script(
        tmp_path,
        """
        import asyncio
        from asyncqueue import App, Worker

        app = App("memory://")

        @app.task(isolate=True)
        def work() -> None: ...

        asyncio.run(Worker(app).run(burst=True))
        """,
    )
    assert script.returncode == 1
    assert "importing it starts a worker; put that under `if __name__" in script.output


async def test_a_task_that_imports_djangos_models_loads_in_the_child(tmp_path):
    script = await run_script(
        tmp_path,
        """
        import asyncio, os, django

        os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
        django.setup()

        from django.core.management import call_command
        from asyncqueue import Worker
        import jobs

        async def main():
            async with Worker(jobs.app):
                print("groups:", await (await jobs.add_group.enqueue("staff")).result())

        call_command("migrate", verbosity=0)
        asyncio.run(main())
        """,
        settings="""
        INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}}
        """,
        jobs="""
        from django.contrib.auth.models import Group
        from asyncqueue import App, Retry

        app = App("memory://")

        @app.task(isolate=True, retry=Retry(attempts=1))
        def add_group(name: str) -> int:
            Group.objects.create(name=name)
            return Group.objects.count()
        """,
    )
    assert "groups: 1" in script.output, script.output
