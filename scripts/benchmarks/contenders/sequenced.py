"""asyncqueue with its jobs dealt among as many sequences as `variant` says, or none for 0."""

import itertools
import sys

from asyncqueue import App
from scripts.benchmarks.contenders.probe import ORDERS, handle, main, produce

app = App(ORDERS.url)


@app.task(name="task")
async def task(due: float) -> float:
    return handle(due)


turns = itertools.cycle([task.options(sequence=f"s{n}") for n in range(ORDERS.variant)] or [task])


async def producer():
    async with app:
        await produce(
            lambda due: next(turns).enqueue(due),
            lambda values: app.enqueue_many(next(turns).call(due) for due in values),
        )


if __name__ == "__main__":
    command = [sys.executable, "-m", "asyncqueue", "worker", f"{__spec__.name}:app"]
    main(producer, [*command, "--concurrency", ORDERS.concurrency, *ORDERS.flags])
