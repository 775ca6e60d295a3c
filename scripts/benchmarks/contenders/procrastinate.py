"""Procrastinate, on psycopg. It keeps each finished job, but has no results to keep."""

from procrastinate import App, PsycopgConnector

from scripts.benchmarks.contenders.probe import ORDERS, handle, main, produce

app = App(connector=PsycopgConnector(conninfo=ORDERS.url))


@app.task(name="noop")
async def noop(due):
    return handle(due)


async def producer():
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await produce(
            lambda due: noop.defer_async(due=due),
            lambda values: noop.batch_defer_async(*({"due": due} for due in values)),
        )


async def worker():
    async with app.open_async():
        await app.run_worker_async(concurrency=ORDERS.concurrency)


main(producer, worker)
