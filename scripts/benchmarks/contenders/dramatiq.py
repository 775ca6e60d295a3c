"""Dramatiq's threads. It keeps no results, and has only the middleware that retries."""

import os
import sys

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import Retries

from scripts.benchmarks.contenders.plain_work import handler
from scripts.benchmarks.contenders.probe import ORDERS, main, produce

dramatiq.set_broker(RedisBroker(url=ORDERS.url, middleware=[Retries()]))
handle = handler(ORDERS.ends, ORDERS.spins)


@dramatiq.actor
def work(due):
    handle(due)


async def producer():
    async def one(due):
        work.send(due)

    await produce(one)


if __name__ == "__main__":
    os.environ["dramatiq_queue_prefetch"] = str(ORDERS.prefetch)  # noqa: SIM112
    sizes = ["--processes", ORDERS.processes, "--threads", ORDERS.threads]
    main(producer, [sys.executable, "-m", "dramatiq", __spec__.name, *sizes])
