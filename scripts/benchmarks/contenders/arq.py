"""arq. It has no call for many jobs."""

from arq import Worker, create_pool
from arq.connections import RedisSettings

from scripts.benchmarks.contenders.probe import ORDERS, handle, main, produce

settings = RedisSettings.from_dsn(ORDERS.url)


async def noop(ctx, due):
    return handle(due)


async def producer():
    pool = await create_pool(settings)
    await produce(lambda due: pool.enqueue_job("noop", due))
    await pool.aclose()


async def worker():
    await Worker([noop], redis_settings=settings, max_jobs=ORDERS.concurrency).async_run()


main(producer, worker)
