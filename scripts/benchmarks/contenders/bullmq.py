"""BullMQ for Python."""

import asyncio

from bullmq import Queue, Worker

from scripts.benchmarks.contenders.probe import ORDERS, handle, main, produce


async def noop(job, token):
    return handle(job.data["due"])


async def producer():
    queue = Queue("default", {"connection": ORDERS.url})
    await produce(
        lambda due: queue.add("noop", {"due": due}),
        lambda values: queue.addBulk([{"name": "noop", "data": {"due": due}} for due in values]),
    )
    await queue.close()


async def worker():
    running = Worker("default", noop, {"connection": ORDERS.url, "concurrency": ORDERS.concurrency})
    try:
        await asyncio.Event().wait()
    finally:
        await running.close()


main(producer, worker)
