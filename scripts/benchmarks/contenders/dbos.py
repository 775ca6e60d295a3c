"""DBOS. Its workflows start directly in this process, which is faster than through its queue."""

import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import uvloop
from dbos import DBOS

from scripts.benchmarks.contenders.probe import ORDERS, report

DBOS(
    config={
        "name": "bench",
        "system_database_url": ORDERS.url,
        "sys_db_pool_size": ORDERS.pool,
        "log_level": "WARNING",
    }
)


@DBOS.step()
def noop(number):
    return number


@DBOS.workflow()
def sequence(steps):
    return sum(noop(number) for number in range(steps))


@DBOS.step()
async def noop_async(number):
    return number


@DBOS.workflow()
async def sequence_async(steps):
    return sum([await noop_async(number) for number in range(steps)])


def in_threads(size):
    with ThreadPoolExecutor(ORDERS.concurrency) as pool:
        list(pool.map(sequence, [ORDERS.length] * size))


async def on_a_loop(size):
    slots = asyncio.Semaphore(ORDERS.concurrency)

    async def one():
        async with slots:
            await sequence_async(ORDERS.length)

    await asyncio.gather(*(one() for _ in range(size)))


async def main():
    for size in (ORDERS.warm_up, ORDERS.count):
        began = time.monotonic()
        await (asyncio.to_thread(in_threads, size) if ORDERS.threads else on_a_loop(size))
    report(seconds=time.monotonic() - began)
    threading.Event().wait()


if __name__ == "__main__":
    DBOS.launch()
    gc.freeze()
    uvloop.run(main())
