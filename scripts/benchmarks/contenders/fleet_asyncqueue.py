"""asyncqueue in a fleet. `variant` picks the feature that the jobs use.

With `groups`, jobs take turns among so many, each with `group_limit`.
"""

import itertools
import random
import sys

from asyncqueue import App, Limit, current_job
from asyncqueue.workflows import step
from scripts.benchmarks.contenders import fleet_job
from scripts.benchmarks.contenders.probe import ORDERS, main, produce

FAILING_EVERY, SEQUENCES, DELAYS = 20, 1000, (0.5, 1.5)

app = App(ORDERS.url)
if ORDERS.groups:
    app.queue("default", group_limit=Limit(concurrency=ORDERS.group_limit))
if ORDERS.variant == "rate":
    app.queue("default", limit=Limit(rate="1000000/s"))


@app.task(name="work")
async def work(due: float) -> float:
    return await fleet_job.work(due)


@app.task(name="fail_once")
async def fail_once(due: float) -> float:
    return await fleet_job.work(due, fails=current_job().attempt == 1)


@step(name="stage")
async def stage(due: float) -> float:
    return await fleet_job.work(due)


@app.workflow(name="three_steps")
async def three_steps(due: float) -> float:
    return await stage(await stage(await stage(due)))


def task_for(number):
    match ORDERS.variant:
        case "failing" if number % FAILING_EVERY == 0:
            return fail_once
        case "delayed":
            return work.options(delay=random.Random(number).uniform(*DELAYS))
        case "keys":
            return work.options(key=f"key-{number}")
        case "sequences":
            return work.options(sequence=f"account-{number % SEQUENCES}")
        case "workflows":
            return three_steps
    return work.options(group=f"tenant-{number % ORDERS.groups}") if ORDERS.groups else work


async def producer():
    tasks = map(task_for, itertools.count())
    async with app:
        await produce(
            work.enqueue, lambda values: app.enqueue_many(next(tasks).call(due) for due in values)
        )


if __name__ == "__main__":
    command = [sys.executable, "-m", "asyncqueue", "worker", f"{__spec__.name}:app"]
    main(producer, [*command, "--concurrency", ORDERS.concurrency, *ORDERS.flags])
