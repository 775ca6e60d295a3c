"""Run as a program: every blocking call works under gevent, and blocks only its own greenlet."""

import gevent
from gevent import monkey

monkey.patch_all()

import asyncio  # noqa: E402
import os  # noqa: E402
import sys  # noqa: E402

from asyncqueue import App, Limit, Worker  # noqa: E402
from asyncqueue.client import blocking  # noqa: E402

app = App(sys.argv[1], prefix=sys.argv[2], store_timeout=60)


@app.task
async def double(n: int) -> int:
    return 2 * n


def a_loop_is_running():
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def ask(n):
    result = double.enqueue_sync(n).result_sync(60)
    assert not a_loop_is_running()
    return result


async def look_up():
    """asyncio does this in a thread, which gevent has made a greenlet."""
    return await asyncio.get_running_loop().getaddrinfo("127.0.0.1", None)


assert blocking.run(look_up())

# These wait for a worker that only this greenlet can start, so it must be free to run.
first = double.enqueue_sync(21)
waiting = [gevent.spawn(ask, n) for n in range(50)]
with gevent.Timeout(0.1, False):
    first.result_sync()
    raise AssertionError("there is no worker yet")
assert not any(greenlet.ready() for greenlet in waiting)
many = app.enqueue_many_sync(double.call(n) for n in range(3))
by_name = app.enqueue_sync(double.name, {"n": 4})

worker = Worker(app, log_jobs=False)
blocking.run(worker.start())
gevent.joinall(waiting, raise_error=True)
assert [greenlet.value for greenlet in waiting] == [2 * n for n in range(50)]
assert [job.result_sync(60) for job in (first, *many, by_name)] == [42, 0, 2, 4, 8]
blocking.run(worker.stop())

limiter, inside, most = app.limiter("one", Limit(concurrency=1)), [], []


def hold():
    with limiter.acquire_sync(timeout=60):
        inside.append(1)
        gevent.sleep(0.01)
        most.append(len(inside))
        inside.pop()


gevent.joinall([gevent.spawn(hold) for _ in range(3)], raise_error=True)
assert most == [1, 1, 1]

if (child := os.fork()) == 0:
    os._exit(0 if double.enqueue_sync(1).created else 1)
assert os.waitpid(child, 0)[1] == 0
assert double.enqueue_sync(1).created
