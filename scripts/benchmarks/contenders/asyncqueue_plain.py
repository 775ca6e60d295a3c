"""asyncqueue with a plain `def` handler: in threads or, with `isolate`, in child processes."""

import sys

from asyncqueue import App
from scripts.benchmarks.contenders.plain_work import handler
from scripts.benchmarks.contenders.probe import ORDERS, main, produce

app = App(ORDERS.url)
handle = handler(ORDERS.ends, ORDERS.spins)


@app.task(name="work", isolate=ORDERS.isolate)
def work(due: float) -> float:
    return handle(due)


async def producer():
    async with app:
        await produce(work.enqueue, lambda values: app.enqueue_many(map(work.call, values)))


if __name__ == "__main__":
    command = [sys.executable, "-m", "asyncqueue", "worker", f"{__spec__.name}:app"]
    main(producer, [*command, "--max-isolated", ORDERS.processes, *ORDERS.flags])
