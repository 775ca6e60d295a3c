"""The commands that act on many jobs at once."""

import os
import pty
import subprocess
import sys
from dataclasses import replace

import pytest

from asyncqueue import App, Fail, Worker
from tests.support import Python, eventually

on_sqlite = pytest.mark.stores("sqlite")


async def ids_in(queue, state=None):
    return [job.id async for job in queue.jobs(state)]


@pytest.mark.stores("sqlite", "redis")
async def test_a_tenant_is_named_and_cancelled_after_a_question(app, cli):
    calls = [app.call("t", group="acme" if n % 4 else "small") for n in range(12)]
    await app.enqueue_many([*calls, app.call("t", group="acme", queue="mail", delay=600)])

    assert "9  acme" in cli("status").out
    assert [(g["name"], g["waiting"]) for g in cli("groups", "-q", "default", "--json").json] == [
        ("acme", 9),
        ("small", 3),
    ]
    assert cli("jobs", "--group", "acme", "--count").out == "10\n"
    refused = cli("cancel", "--group", "acme", check=False)
    assert refused.code == 1 and "nothing was cancelled" in refused.err
    assert "Cancel 9 unfinished jobs of group 'acme' in default" in refused.err
    assert "Cancel these 10 jobs at" in refused.err

    done = cli("cancel", "--group", "acme", input=b"y\n")
    assert done.out.endswith("Cancelled 9 jobs in default.\nCancelled 1 job in mail.\n")
    assert (await app.queue().counts())["waiting"] == 3
    assert "Retried 9 jobs" in cli("retry", "--state", "cancelled", "--group", "acme", "-y").out


@on_sqlite
async def test_jobs_are_chosen_by_argument_and_a_slip_chooses_none(app, cli):
    orders = [7, "7", {"id": 7}, 8]
    await app.enqueue_many(
        app.call("shop.t", {"order": o}, id=str(n)) for n, o in enumerate(orders)
    )

    for where, id in [("order=7", "0"), ('order="7"', "1"), ("order.id=7", "2")]:
        assert [job["id"] for job in cli("jobs", "--where", where, "--json").json] == [id]
    purge = ["purge", "default", "-s", "waiting", "--yes"]
    assert "such as shop.t" in cli(*purge, "--task", "t").err
    for slip in (["--group", ""], ["--error", ""], ["--where", "order"]):
        assert cli(*purge, *slip, check=False).error
    assert "not both" in cli("cancel", "0", "--group", "a", check=False).error
    assert cli(*purge, "--where", "order=8").out == "Deleted 1 waiting job from default.\n"
    assert await ids_in(app.queue()) == ["0", "1", "2"]


@on_sqlite
async def test_jobs_that_arrive_during_the_question_are_left_alone(app, store_url, prefix):
    await app.enqueue_many(app.call("t") for _ in range(3))
    words = ["purge", "default", "-s", "waiting", "--url", store_url, "--prefix", prefix]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "asyncqueue", *words], **pipes) as purge:
        assert purge.stderr.read(21) == b"Delete 3 waiting jobs"
        await app.enqueue("t", id="later", priority=9)
        assert b"Deleted 3 waiting jobs" in purge.communicate(b"y\n")[0]
    assert await ids_in(app.queue()) == ["later"]


@on_sqlite
async def test_progress_is_drawn_on_a_terminal(app, store_url, prefix):
    await app.enqueue_many(app.call("t") for _ in range(250))
    words = ["cancel", "--all", "--yes", "--url", store_url, "--prefix", prefix]
    screen, terminal = pty.openpty()
    env = {**os.environ, "TERM": "xterm"}
    subprocess.run(
        [sys.executable, "-m", "asyncqueue", *words], stderr=terminal, env=env, check=True
    )
    drawn = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert b"/250" in drawn


@on_sqlite
async def test_a_job_that_crashed_its_workers_is_named_and_left_out_of_a_replay(app, cli):
    class WorkerCrashed(Fail):
        """An error of the type that workers record for a crash."""

    @app.task(name="extract")
    async def extract(crash: bool) -> None:
        raise WorkerCrashed if crash else Fail

    await app.enqueue_many([extract.options(id="bad").call(True), extract.call(False)])
    await Worker(app).run(burst=True)
    assert "Leaving out 1 job that crashed a worker" in cli("retry", "--all").err
    status = cli("status").out
    assert "job bad (extract) crashed the workers that ran it" in status
    assert "retry --all" not in status
    assert cli("retry", "--error", "WorkerCrashed").out == "Retried 1 job in default.\n"


@on_sqlite
async def test_move_asks_first_and_reports_what_stayed(app, cli):
    await app.enqueue_many(app.call(task, id=id) for task, id in zip("aaab", "wxyz", strict=True))
    await app.enqueue("a", id="x", queue="slow")
    words = ["move", "default", "slow", "--task", "a"]
    assert "Move 3 jobs of a from default to slow" in cli(*words, check=False).err
    moved = cli(*words, "--yes")
    assert moved.out == "Moved 2 jobs from default to slow.\n"
    assert moved.err == "warning: no worker serves queue 'slow'\n1 job stayed: the id is taken.\n"
    assert await ids_in(app.queue("slow")) == ["x", "w", "y"]


async def kill_half_way(words, arrived):
    with Python("-m", "asyncqueue", *words) as command:
        await eventually(arrived, interval=0.005)
        command.kill()


@pytest.mark.slow
@pytest.mark.stores("sqlite", "cluster")
async def test_a_move_that_is_killed_and_run_again_loses_and_doubles_nothing(
    app, cli, store_url, prefix
):
    ids = [f"{n:04}" for n in range(2000)]
    await app.enqueue_many(app.call("t", id=id) for id in ids)
    words, slow = ["move", "default", "slow", "--yes"], app.queue("slow")

    async def arrived():
        return (await slow.counts())["waiting"]

    await kill_half_way([*words, "--url", store_url, "--prefix", prefix], arrived)
    cli(*words)
    assert (await ids_in(app.queue()), await ids_in(slow)) == ([], ids)


@pytest.mark.slow
@on_sqlite
async def test_a_copy_that_is_killed_and_run_again_loses_and_doubles_nothing(
    app, cli, store_url, prefix, redis_server
):
    @app.task(name="doomed")
    async def doomed() -> None:
        raise Fail("on purpose")

    dead = await doomed.enqueue()
    await Worker(app).run(burst=True)
    ids = [f"{n:04}" for n in range(3000)]
    await app.enqueue_many(app.call("t", id=id) for id in ids)
    await app.queue().pause()

    async with App(redis_server.url, prefix=prefix) as other:

        async def arrived():
            return (await other.queue().counts())["waiting"]

        words = ["copy", redis_server.url]
        await kill_half_way([*words, "--url", store_url, "--prefix", prefix], arrived)
        assert "Copied 3,001 jobs" in cli(*words).out
        assert await ids_in(other.queue(), "waiting") == ids
        copied = await other.queue().job(dead.id).info()
        assert replace(copied, since=None) == replace(await dead.info(), since=None)
        assert (await other.queue().info()).paused


@on_sqlite
async def test_copy_refuses_a_store_that_would_lose_the_jobs_or_run_them_twice(app, cli, store_url):
    await app.enqueue("t", delay=600)
    assert "ends with this command" in cli("copy", "memory://", check=False).error
    assert "another prefix" in cli("copy", store_url, check=False).error
    async with Worker(app, queues=["default"]):
        await eventually(app.workers)
        assert "live workers" in cli("copy", "sqlite:///new.db", check=False).error
