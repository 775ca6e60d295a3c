"""One app in several event loops, threads and processes."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncqueue import App, Worker
from tests.support import Process
from tests.support.faults import echo, local_stores
from tests.support.jobs import WAIT

pytestmark = local_stores


async def round_trips(app, task):
    async with Worker(app) as worker:
        jobs = [await task.enqueue(value) for value in range(20)]
        assert [await job.result(timeout=WAIT) for job in jobs] == list(range(20))
    return [worker.id, *(job.id for job in jobs)]


def test_one_app_serves_one_event_loop_after_another(store_url, prefix):
    app = App(store_url, prefix=prefix)
    task, runs = echo(app)

    first = asyncio.run(task.enqueue("left open"))
    ids = [id for _ in range(2) for id in asyncio.run(round_trips(app, task))]

    assert asyncio.run(first.result(timeout=0)) == "left open"
    assert (len(set(ids)), len(runs)) == (42, 41)


def test_one_app_serves_two_threads_at_once(store_url, prefix):
    app = App(store_url, prefix=prefix)
    task, runs = echo(app)

    with ThreadPoolExecutor() as pool:
        parts = list(pool.map(asyncio.run, [round_trips(app, task) for _ in range(2)]))

    assert (len({id for part in parts for id in part}), len(runs)) == (42, 40)


FORKING = """
import asyncio, gc, json, os, sys
from asyncqueue import App
from tests.support.faults import echo
from tests.client.test_loops import round_trips

app = App(sys.argv[1], prefix=sys.argv[2])
task, _ = echo(app)

def work():
    ids = [task.enqueue_sync(0).id, *asyncio.run(round_trips(app, task))]
    gc.collect()
    os.write(1, json.dumps({"event": "ids", "ids": ids}).encode() + b"\\n")

work()  # the children inherit this process's open connections
children = []
for _ in range(2):
    if not (child := os.fork()):
        work()
        sys.exit()
    children.append(child)
work()
assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
work()
"""


@pytest.mark.slow
async def test_one_app_serves_forked_children_and_their_parent(app, store_url, prefix, request):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, store_url, prefix]
    with Process(command, cwd=request.config.rootpath) as program:
        assert await program.wait(2 * WAIT) == 0, program.output

    assert len({id for line in program.logs("ids") for id in line["ids"]}) == 5 * 22
    assert {info.attempts async for info in app.queue().jobs()} == {1}
    assert (await app.queue().counts())["completed"] == 5 * 21


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
def test_a_loop_that_starts_tasks_eagerly_runs_jobs(store_url, prefix):
    app = App(store_url, prefix=prefix)
    task, runs = echo(app)

    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        await round_trips(app, task)

    asyncio.run(main())

    assert len(runs) == 20


def test_uvloop_carries_jobs_and_reconnects(proxy, prefix):
    uvloop = pytest.importorskip("uvloop")
    app = App(proxy.url, prefix=prefix)
    task, runs = echo(app)

    async def main():
        async with app:
            await round_trips(app, task)
            proxy.cut()
            await round_trips(app, task)

    uvloop.run(main())

    assert len(runs) == 40
