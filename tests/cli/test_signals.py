import asyncio
import signal

import pytest

from tests.support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.fresh, pytest.mark.stores("sqlite")]

TASKS = "tests.cli.tasks:app"
MODES = pytest.mark.parametrize("flags", [[], ["--processes", "1"]], ids=["alone", "supervised"])


@MODES
async def test_repeated_sigterms_let_the_job_finish(app, spawn_worker, ledger, tmp_path, flags):
    job = await app.enqueue("gated")
    worker = spawn_worker(TASKS, *flags)
    await eventually(lambda: ledger.count("start"))
    worker.terminate()
    await worker.logged("worker stopping")
    later = await app.enqueue("quick")
    for _ in range(3):
        worker.signal(signal.SIGTERM, group=True)
        await asyncio.sleep(0.01)
    (tmp_path / "gate").touch()
    assert await worker.wait() == 0
    assert ((await job.info()).state, ledger.count("start")) == ("completed", 1)
    assert (await later.info()).state == "waiting"


@MODES
async def test_a_second_ctrl_c_hands_back_at_once(app, spawn_worker, ledger, flags):
    job = await app.enqueue("gated")
    worker = spawn_worker(TASKS, "--grace", "600", *flags)
    await eventually(lambda: ledger.count("start"))
    worker.signal(signal.SIGINT, group=True)
    await worker.logged("worker stopping", grace=600)
    await asyncio.sleep(0.2)  # for a Ctrl-C that was counted twice to show
    assert (await job.info()).state == "active"
    worker.signal(signal.SIGINT, group=True)
    assert await worker.wait() == 0
    info = await job.info()
    assert (info.state, info.attempts) == ("waiting", 0)
    assert "Traceback" not in worker.output


async def test_the_process_ends_even_if_a_handler_will_not(app, spawn_worker, ledger):
    stubborn = await app.enqueue("stubborn", queue="a")
    blocking = await app.enqueue("blocking", queue="b")
    workers = [spawn_worker(TASKS, "-q", queue, "--grace", "0.1") for queue in "ab"]
    await eventually(lambda: ledger.count("start"), 2)
    assert await asyncio.gather(*(worker.stop() for worker in workers)) == [0, 0]
    assert (await stubborn.info()).state == "waiting"
    assert (await blocking.info()).state == "active"
    assert workers[1].logs("did not stop in time")


async def test_a_signal_during_a_slow_import_ends_the_process(spawn_worker, write, store_url):
    write("slow.py", "import time\nprint('importing')\ntime.sleep(600)")
    worker = spawn_worker("slow:app")
    await eventually(lambda: "importing" in worker.output)
    assert await worker.stop() == 0


async def test_a_process_that_a_handler_forks_can_be_terminated(app, spawn_worker, write):
    write(
        "forks.py",
        """
        import multiprocessing, time
        from tests.cli.tasks import app

        def idle(ready):
            ready.set()
            time.sleep(600)

        @app.task(name="fork")
        def fork() -> int:
            forks = multiprocessing.get_context("fork")
            ready = forks.Event()
            child = forks.Process(target=idle, args=[ready])
            child.start()
            ready.wait()
            child.terminate()
            child.join()
            return child.exitcode
        """,
    )
    worker = spawn_worker("forks:app")
    assert await (await app.enqueue("fork")).result(30) == -signal.SIGTERM
    assert not worker.logs("worker stopping")
