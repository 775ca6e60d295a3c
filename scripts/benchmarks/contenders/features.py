"""asyncqueue with the one feature that `variant` names. With none, the last release runs it too."""

import sys
from contextvars import ContextVar
from pathlib import Path

import asyncqueue
from scripts.benchmarks.contenders.probe import ORDERS, handle, main, produce
from scripts.benchmarks.environments import ROOT

if Path(asyncqueue.__file__).is_relative_to(ROOT) == (ORDERS.variant == "released"):
    raise RuntimeError(f"{asyncqueue.__file__} is not the code that should be measured")

app = asyncqueue.App(ORDERS.url)
request_id = ContextVar("request_id", default="0f8fad5bd9cb469fa165")


async def async_generator():
    yield None


def plain_generator():
    yield None


if source := {"async": async_generator, "blocking": plain_generator}.get(ORDERS.variant):
    supplied = asyncqueue.Depends(source)

    @app.task(name="task")
    async def task(due: float, resource: None = supplied) -> float:
        return handle(due)

else:

    @app.task(name="task")
    async def task(due: float) -> float:
        return handle(due)


if ORDERS.variant == "headers":
    app.on_enqueue(lambda headers: headers.update(request_id=request_id.get()))


async def producer():
    async with app:
        await produce(task.enqueue, lambda values: app.enqueue_many(map(task.call, values)))


if __name__ == "__main__":
    command = [sys.executable, "-m", "asyncqueue", "worker", f"{__spec__.name}:app"]
    main(producer, [*command, "--concurrency", ORDERS.concurrency, *ORDERS.flags])
