"""SAQ. It has no call for many jobs, and needs a larger pool than its default at 100 slots."""

from saq import Queue, Worker

from scripts.benchmarks.contenders.probe import ORDERS, handle, main, produce

URL = f"{ORDERS.url}?max_connections=1000"


async def noop(ctx, *, due):
    return handle(due)


async def producer():
    queue = Queue.from_url(URL)
    await queue.connect()
    await produce(lambda due: queue.enqueue("noop", due=due))
    await queue.disconnect()


async def worker():
    queue = Queue.from_url(URL)
    await queue.connect()
    await Worker(queue, [noop], concurrency=ORDERS.concurrency).start()


main(producer, worker)
