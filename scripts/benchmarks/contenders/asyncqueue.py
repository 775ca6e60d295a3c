"""asyncqueue, through its command line. `variant` picks the task; `flags` go to the worker."""

import asyncio
import sys

from pydantic import BaseModel

from asyncqueue import App
from scripts.benchmarks.contenders.probe import ORDERS, handle, main, produce

DELAY = 0.2

app = App(ORDERS.url)


class Line(BaseModel):
    sku: str
    title: str
    quantity: int
    price: float


class Order(BaseModel):
    due: float
    customer: str
    lines: list[Line]


# With these, an order is 1 KB of JSON.
LINES = [Line(sku=f"SKU-{n:06}", title="t" * 38, quantity=n, price=19.99) for n in range(10)]
# With this, the arguments are 250 bytes of JSON.
PADDING = "x" * 217


@app.task(name="noop")
async def noop(due: float) -> float:
    return handle(due)


@app.task(name="model")
async def model(order: Order) -> float:
    return handle(order.due)


@app.task(name="padded")
async def padded(due: float, text: str) -> float:
    return handle(due)


@app.task(name="sleeper")
async def sleeper(due: float) -> float:
    await asyncio.sleep(ORDERS.sleep)
    return handle(due)


CALLS = {
    "noop": noop.call,
    "model": lambda due: model.call(Order(due=due, customer="customer-1", lines=LINES)),
    "padded": lambda due: padded.call(due, PADDING),
    "sleeper": sleeper.call,
}


def delayed(now):
    return noop.options(delay=DELAY).enqueue(now + DELAY)


async def producer():
    async with app:
        await produce(
            delayed if ORDERS.variant == "delayed" else noop.enqueue,
            lambda values: app.enqueue_many(map(CALLS[ORDERS.variant], values)),
        )


if __name__ == "__main__":
    command = [sys.executable, "-m", "asyncqueue", "worker", f"{__spec__.name}:app"]
    main(producer, [*command, "--concurrency", ORDERS.concurrency, *ORDERS.flags])
