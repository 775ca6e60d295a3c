import os
import signal
import subprocess

import httpx
import pytest

from tests.support import Port, eventually

pytestmark = [pytest.mark.slow, pytest.mark.fresh, pytest.mark.stores("sqlite")]

TASKS = "tests.cli.tasks:app"


def running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


async def pids(app, count, *, without=None):
    async def live():
        found = {worker.pid for worker in await app.workers()} - {without}
        return len(found) == count and found

    return await eventually(live, timeout=60, interval=0.1)


async def test_a_killed_child_is_replaced_and_a_stop_leaves_none(app, spawn_worker):
    supervisor = spawn_worker(TASKS, "--processes", "2")
    victim, survivor = await pids(app, 2)
    os.kill(victim, signal.SIGKILL)
    after = await pids(app, 2, without=victim)
    assert survivor in after
    assert supervisor.logs("process crashed", pid=victim)
    assert await supervisor.stop() == 0
    assert not any(map(running, after))


async def test_children_drain_and_exit_when_the_supervisor_is_killed(
    app, spawn_worker, ledger, tmp_path
):
    job = await app.enqueue("gated")
    supervisor = spawn_worker(TASKS, "--processes", "2")
    children = await pids(app, 2)
    await eventually(lambda: ledger.count("start"))
    supervisor.signal(signal.SIGKILL)
    await eventually(lambda: len(supervisor.logs("worker stopping")), 2)
    (tmp_path / "gate").touch()
    await eventually(lambda: not any(map(running, children)))
    assert (await job.info()).state == "completed"


async def test_a_burst_recycles_its_children_until_nothing_is_due(app, spawn_worker, ledger):
    await app.enqueue_many(app.call("quick") for _ in range(5))
    supervisor = spawn_worker(TASKS, "--processes", "2", "--burst", "--max-tasks", "2")
    assert await supervisor.wait(100) == 0
    ran_in = [entry["pid"] for entry in ledger.entries("done")]
    assert len(ran_in) == 5
    assert max(map(ran_in.count, ran_in)) <= 2


async def test_a_crash_loop_slows_down_and_ends_a_burst(spawn_worker, write, store_url):
    write(
        "broken.py",
        """
        from tests.support import app_from_env

        async def lifespan():
            raise ConnectionError("no database")
            yield

        app = app_from_env(lifespan=lifespan)
        """,
    )
    supervisor = spawn_worker("broken:app", "-q", "a", "--processes", "1", "--burst")
    assert await supervisor.wait(90) == 1
    pauses = [line["restart_in"] for line in supervisor.logs("process crashed")]
    assert all(most / 2 <= p <= most for p, most in zip(pauses, [0, 0.2, 0.4, 0.8], strict=True))
    assert "no database" in supervisor.logs("worker crashed")[0]["exception"]


async def test_an_error_that_a_restart_cannot_cure_ends_the_supervisor(
    spawn_worker, store_url, tmp_path
):
    (tmp_path / "jobs.db").write_text("not a database " * 100)
    supervisor = spawn_worker(TASKS, "--processes", "1")
    assert await supervisor.wait() == 1
    assert supervisor.output.count("error: ") == 1
    assert "Traceback" not in supervisor.output


async def test_a_child_serves_metrics(app, spawn_worker):
    with Port() as port:
        spawn_worker(TASKS, "--processes", "1", "--metrics", port.number)
        await (await app.enqueue("quick")).result(30)
        url = f"http://127.0.0.1:{port.number}/metrics"
        await eventually(lambda: 'task="quick"' in httpx.get(url, trust_env=False).text)


async def test_reload_runs_the_new_code_and_outlasts_a_syntax_error(app, spawn_worker, write):
    source = """
        from tests.support import app_from_env
        app = app_from_env()

        @app.task(name="version")
        async def version() -> str:
            return {!r}
        """
    write("edited.py", source.format("old"))
    supervisor = spawn_worker("edited:app", "--reload")
    assert await (await app.enqueue("version")).result(30) == "old"
    write("edited.py", "def (")
    await supervisor.logged("waiting for a file to change")
    write("edited.py", source.format("newer"))
    assert await (await app.enqueue("version")).result(30) == "newer"
    assert await supervisor.stop() == 0
