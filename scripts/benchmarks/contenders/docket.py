"""docket. It needs a larger pool than its default at 100 slots."""

from docket import Docket, Worker

from scripts.benchmarks.contenders.probe import ORDERS, handle, main, produce

URL = f"{ORDERS.url}?max_connections=1000"


async def noop(due: float) -> float:
    return handle(due)


async def producer():
    async with Docket(url=URL) as docket:
        await produce(
            lambda due: docket.add(noop)(due),
            lambda values: docket.add_many(docket.call(noop)(due) for due in values),
        )


async def worker():
    async with Docket(url=URL) as docket:
        docket.register(noop)
        async with Worker(docket, concurrency=ORDERS.concurrency) as running:
            await running.run_forever()


main(producer, worker)
