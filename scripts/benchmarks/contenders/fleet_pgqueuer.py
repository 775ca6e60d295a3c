"""PgQueuer in a fleet, with the largest `batch_size` that it allows: half of its slots."""

import json

import asyncpg
from pgqueuer import PgQueuer, Queries
from pgqueuer.db import AsyncpgDriver

from scripts.benchmarks.contenders import fleet_job
from scripts.benchmarks.contenders.probe import ORDERS, main, produce


async def producer():
    connection = await asyncpg.connect(ORDERS.url)
    queries = Queries(AsyncpgDriver(connection))
    if not await connection.fetchval("SELECT to_regclass('pgqueuer')"):
        await queries.install()

    async def many(values):
        payloads = [json.dumps(due).encode() for due in values]
        await queries.enqueue(["work"] * len(values), payloads, [0] * len(values))

    await produce(lambda due: many([due]), many)
    await connection.close()


async def worker():
    queuer = PgQueuer(AsyncpgDriver(await asyncpg.connect(ORDERS.url)))

    @queuer.entrypoint("work")
    async def work(job):
        await fleet_job.work(json.loads(job.payload))

    await queuer.run(batch_size=ORDERS.concurrency // 2, max_concurrent_tasks=ORDERS.concurrency)


main(producer, worker)
