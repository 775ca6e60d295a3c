"""PgQueuer, on asyncpg. It logs each finished job, but has no results to keep."""

import json

import asyncpg
from pgqueuer import PgQueuer, Queries
from pgqueuer.db import AsyncpgDriver

from scripts.benchmarks.contenders.probe import ORDERS, handle, main, produce


async def producer():
    connection = await asyncpg.connect(ORDERS.url)
    queries = Queries(AsyncpgDriver(connection))
    await queries.install()

    async def many(values):
        payloads = [json.dumps(due).encode() for due in values]
        await queries.enqueue(["noop"] * len(values), payloads, [0] * len(values))

    await produce(lambda due: many([due]), many)
    await connection.close()


async def worker():
    queuer = PgQueuer(AsyncpgDriver(await asyncpg.connect(ORDERS.url)))

    @queuer.entrypoint("noop")
    async def noop(job):
        handle(json.loads(job.payload))

    await queuer.run(max_concurrent_tasks=ORDERS.concurrency)


main(producer, worker)
