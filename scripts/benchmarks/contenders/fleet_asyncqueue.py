"""asyncqueue in a fleet. With `groups`, jobs take turns among so many, each with `group_limit`."""

import itertools
import sys

from asyncqueue import App, Limit
from scripts.benchmarks.contenders import fleet_job
from scripts.benchmarks.contenders.probe import ORDERS, main, produce

app = App(ORDERS.url)
if ORDERS.groups:
    app.queue("default", group_limit=Limit(concurrency=ORDERS.group_limit))


@app.task(name="work")
async def work(due: float) -> float:
    return await fleet_job.work(due)


async def producer():
    grouped = [work.options(group=f"tenant-{number}") for number in range(ORDERS.groups)]
    tasks = itertools.cycle(grouped or [work])
    async with app:
        await produce(
            work.enqueue, lambda values: app.enqueue_many(next(tasks).call(due) for due in values)
        )


if __name__ == "__main__":
    command = [sys.executable, "-m", "asyncqueue", "worker", f"{__spec__.name}:app"]
    main(producer, [*command, "--concurrency", ORDERS.concurrency, *ORDERS.flags])
