"""taskiq, with the Redis stream broker and result backend, through its command line."""

import sys

from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from scripts.benchmarks.contenders.probe import ORDERS, handle, main, produce

broker = RedisStreamBroker(ORDERS.url).with_result_backend(RedisAsyncResultBackend(ORDERS.url))


@broker.task(task_name="noop")
async def noop(due: float) -> float:
    return handle(due)


async def producer():
    await broker.startup()
    await produce(noop.kiq)
    await broker.shutdown()


if __name__ == "__main__":
    command = [sys.executable, "-m", "taskiq", "worker", f"{__spec__.name}:broker"]
    flags = ["--workers", 1, "--max-async-tasks", ORDERS.concurrency, "--log-level", "WARNING"]
    main(producer, [*command, *flags])
