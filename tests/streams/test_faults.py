"""Streams beside a lost reply, an absent store, and a handler's own transaction."""

import asyncio

import pytest

from asyncqueue import App, ConfigurationError, Worker, current_job
from asyncqueue.workflows import step
from tests.stores.sql.helpers import DATABASES
from tests.stores.sql.test_transactions import settle, transaction
from tests.streams.helpers import Reader, items_of, tokens, write
from tests.support import Proxy, eventually
from tests.support.jobs import ONCE, drain


async def test_a_lost_reply_and_an_outage_neither_lose_nor_double_an_item(redis_server, prefix):
    with Proxy(redis_server) as proxy:
        app, steps = App(proxy.url, prefix=prefix, store_timeout=0.2), asyncio.Queue()

        @app.task(retry=ONCE)
        async def talk() -> None:
            for word in ("first", "second", "third"):
                await tokens.write(word)
                await steps.get()

        async with Worker(app):
            direct = App(redis_server.url, prefix=prefix)
            async with direct:
                id = (await direct.enqueue(talk.name)).id
            reader = Reader(talk.job(id))
            reading = asyncio.create_task(reader.read())
            await eventually(lambda: reader.items, ["first"])
            lost = proxy.drop_reply(b'"second"')
            steps.put_nowait(None)
            await eventually(lambda: (lost.hits, len(reader.items)), (1, 2))
            proxy.refuse()
            steps.put_nowait(None)
            steps.put_nowait(None)
            await asyncio.sleep(0.5)  # an outage that is longer than store_timeout
            proxy.restore()
            assert (await reading, reader.rewinds) == (["first", "second", "third"], [])


@pytest.mark.stores(*DATABASES)
@pytest.mark.parametrize("end", ["commit", "rollback"])
@pytest.mark.parametrize("kind", ["task", "step"])
async def test_items_are_stored_no_later_than_a_completion(app, admin, prefix, kind, end):
    table, seen = f"rows_{abs(hash(prefix))}", []
    admin.sql(f"CREATE TABLE {table} (number INTEGER)")

    async def post() -> None:
        await write("a")
        async with transaction(admin, "async connection") as (tx, control):
            await tx.exec_driver_sql(f"INSERT INTO {table} VALUES (1)")  # SQLite is now locked
            await write("bc")
            await current_job().complete(None, tx=tx)
            await settle(getattr(control, end)())
        if end == "commit":
            seen.append(await items_of(job))
        if kind == "task":
            with pytest.raises(ConfigurationError, match="before calling it"):
                await write("d")

    async def flow() -> None:
        await step(post, retry=ONCE)()

    job = await (app.task(post, retry=ONCE) if kind == "task" else app.workflow(flow)).enqueue()
    await drain(app)
    await job.result(0)
    assert seen == [[*"abc"]] * (end == "commit")
    assert await items_of(job) == [*"abc"]
    admin.sql(f"DROP TABLE {table}")
