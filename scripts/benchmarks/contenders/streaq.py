"""streaQ."""

from streaq import Worker

from scripts.benchmarks.contenders.probe import ORDERS, handle, main, produce

worker = Worker(redis_url=ORDERS.url, concurrency=ORDERS.concurrency)


@worker.task(name="noop")
async def noop(due: float) -> float:
    return handle(due)


async def one(due):
    await noop.enqueue(due)


async def producer():
    async with worker:
        await produce(one, lambda values: worker.enqueue_many([noop.enqueue(v) for v in values]))


main(producer, worker.run_async)
