"""What becomes of Celery's tasks and canvases when their worker is killed or stopped."""

import signal

import pytest

from asyncqueue.celery import Celery, chord
from tests.celery.porting import Installed
from tests.support import RedisServer, eventually_sync

pytestmark = pytest.mark.slow


class Shop:
    """The shop's workers, and a client that sends its tasks by name."""

    def __init__(self, folder, url):
        self.folder, self.app = folder, Celery(broker=url)
        self.installed = Installed("shop", "asyncqueue", folder, BROKER=url)

    def worker(self, *flags):
        return self.installed.worker("--lease", 1, *flags)

    def s(self, task, *args):
        return self.app.signature(f"shop.tasks.{task}", args)

    def log(self, name):
        path = self.folder / f"{name}.log"
        return path.read_text().splitlines() if path.exists() else []

    def await_entry(self, *gates):
        eventually_sync(lambda: all(map(self.log, gates)), timeout=60)

    def open(self, *gates):
        for gate in gates:
            (self.folder / f"{gate}-open.log").write_text("[]\n")


@pytest.fixture
def shop(tmp_path):
    with RedisServer() as redis:
        yield Shop(tmp_path, redis.url)


def test_after_a_kill_a_chord_goes_on_and_only_late_acknowledged_tasks_run_again(shop):
    header = [shop.s("add", 1, 1), shop.s("gate", "late"), shop.s("add", 2, 2)]
    survivor = chord(header)(shop.s("note").clone(kwargs={"log": "body"}))
    body = shop.s("echo").on_error(shop.s("errback").clone(kwargs={"log": "errback"}))
    with shop.worker("-c", 2) as worker:
        shop.await_entry("late")
        survivor.parent[2].get(60)
        doomed = chord([shop.s("progress", "early")])(body)
        shop.await_entry("early")
        worker.kill()
    shop.open("late", "early")
    with shop.worker("-c", 2):
        assert survivor.get(60) == [[2, "late", 4]]
        assert type(doomed.get(60, propagate=False)).__name__ == "ChordError"
        shop.await_entry("errback")
    assert type(doomed.parent[0].result).__name__ == "WorkerLostError"
    assert [len(shop.log(name)) for name in ("late", "early", "body", "errback")] == [2, 1, 1, 1]


def test_a_stop_waits_for_a_running_task_and_sends_the_signals(shop):
    result = shop.s("progress", "warm").delay()
    with shop.worker("-c", 1) as worker:
        shop.await_entry("warm")
        worker.terminate()
        eventually_sync(lambda: worker.logs("stopping"))
        shop.open("warm")
        assert worker.wait_sync() == 0
    assert worker.logs("tasks don't see what the receivers of worker_init set up")
    assert result.get(1) == "warm"
    assert shop.log("worker")[-2:] == ['["worker_process_shutdown"]', '["worker_shutdown"]']


def test_a_stop_with_no_grace_hands_back_only_late_acknowledged_tasks(shop):
    early, late = shop.s("progress", "early").delay(), shop.s("gate", "late").delay()
    with shop.worker("-c", 2, "--grace", 0) as worker:
        shop.await_entry("early", "late")
        worker.signal(signal.SIGTERM)
        worker.wait_sync()
    assert (early.state, late.ready()) == ("REVOKED", False)
