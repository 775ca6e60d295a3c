"""The released code, run from this repository's history, beside the current code on one queue."""

import json
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from asyncqueue import Cron, IncompatibleStore, Limit, Worker
from tests.conformance.helpers import WAIT, counts, live_workers
from tests.support import Process, eventually
from tests.support.ledger import VARIABLE
from tests.support.processes import PREFIX_VARIABLE
from tests.upgrades import tasks

pytestmark = [pytest.mark.slow, pytest.mark.stores("redis", "sqlite", "postgres", "mariadb")]


@pytest.fixture
def run_released(released, store_url, prefix, ledger, tmp_path):
    env = {**released, "ASYNCQUEUE_URL": store_url, PREFIX_VARIABLE: prefix, VARIABLE: ledger.path}
    with ExitStack() as stack:
        yield lambda *words: stack.enter_context(
            Process([sys.executable, "-m", *words], env=env, cwd=tmp_path)
        )


def expected(numbers):
    return [n + len(tasks.padding(n)) for n in numbers]


async def results_of(producer):
    assert await producer.wait(2 * WAIT) == 0, producer.output
    return json.loads(producer.output.splitlines()[-1])


def most_at_once(ledger):
    running, most = Counter(), 0
    for entry in ledger.entries():
        if entry["group"]:
            running[entry["group"]] += 1 if entry["event"] == "start" else -1
            most = max(most, running[entry["group"]])
    return most


async def test_a_rolling_deploy_loses_nothing_and_stops_nobody_until_it_is_finished(
    app, released, run_released, spawn_worker, ledger
):
    task, call = tasks.declare(app, ledger)
    queue = app.queue()
    old_worker = spawn_worker("tests.upgrades.tasks:app", "--concurrency=3", env=released)
    assert await results_of(run_released("tests.upgrades.tasks", 0, 10)) == expected(range(10))

    # The first new process only adds to the store, and the old worker runs its jobs.
    assert await tasks.produce(app, call, range(10, 20)) == expected(range(10, 20))
    assert {entry["code"] for entry in ledger.entries("start")} == {"old"}

    async with Worker(app, concurrency=3):
        await live_workers(queue, 2)
        old_producer = run_released("tests.upgrades.tasks", 100, 200)
        await eventually(lambda: any(e["n"] >= 100 for e in ledger.entries("start")), timeout=WAIT)
        assert await tasks.produce(app, call, range(200, 300)) == expected(range(200, 300))
        assert await results_of(old_producer) == expected(range(100, 200))

    starts = ledger.entries("start")
    numbers = [*range(20), *range(100, 300)]
    assert Counter(entry["n"] for entry in starts) == {n: 1 + (n % 4 == 0) for n in numbers}
    assert {entry["code"] for entry in starts if entry["n"] >= 100} == {"old", "new"}
    assert most_at_once(ledger) <= tasks.GROUP_LIMIT
    assert await queue.counts() == counts(completed=len(numbers))

    # What the old code would mishandle is refused before anything is stored.
    @app.workflow
    async def workflow() -> None: ...

    @app.batch(size=2)
    async def batch(items: list[int]) -> None: ...

    for refused in [
        lambda: task.options(key="k").enqueue(1),
        lambda: app.enqueue_many([task.call(1), task.options(expires=60).call(1)]),
        lambda: workflow.enqueue(),
        lambda: batch.enqueue(1),
        lambda: queue.pause(duration=60),
        lambda: app.schedule("keyed", Cron(every=60), task.options(key="k").call(1)),
    ]:
        with pytest.raises(IncompatibleStore, match="asyncqueue migrate --finish"):
            await refused()
    assert await queue.counts() == counts(completed=len(numbers))
    assert await app.schedules() == []

    # What it has no need to know of works at once, and a new queue stays open to it.
    async with app.limiter("provider", Limit(concurrency=1)).acquire(timeout=WAIT):
        job = await task.options(headers={"user": "7"}).enqueue(1)
        assert await job.result(WAIT) == 1
    await task.options(queue="later").enqueue(1)
    status = run_released("asyncqueue", "status", "--json", "--app=tests.upgrades.tasks:app")
    assert await status.wait(WAIT) == 0, status.output
    assert "later" in status.output
    assert old_worker.alive

    assert await app.migrate(finish=True) == await app.migrate(finish=True) == 2
    keyed = await task.options(key="k").enqueue(3)
    assert await old_worker.wait(WAIT) != 0
    assert "upgrade asyncqueue" in old_worker.output
    assert (await keyed.info()).attempts == 0
    await Worker(app, queues=["default"]).run(burst=True)
    assert await keyed.result(0) == 3


async def test_the_released_code_finishes_what_the_current_code_left(
    app, released, run_released, spawn_worker, ledger
):
    """Rolling back, before the upgrade is finished."""
    task, call = tasks.declare(app, ledger)
    first = run_released("tests.upgrades.tasks", 0, 0)
    assert await first.wait(WAIT) == 0, first.output

    jobs = await app.enqueue_many(call(n) for n in range(40))
    cancelled = await task.enqueue(99)
    assert await cancelled.cancel()
    await Worker(app, concurrency=4, max_tasks=15).run()
    assert await cancelled.retry()

    spawn_worker("tests.upgrades.tasks:app", env=released)
    assert [await job.result(WAIT) for job in jobs] == expected(range(40))
    assert await cancelled.result(WAIT) == 99
    assert await app.queue().counts() == counts(completed=41)
