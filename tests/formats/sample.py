"""A store with a job in every state, and one of everything else that is stored.

`python -m tests.formats.sample N` records it as format N. Do that once for each new format.
"""

import asyncio
import json
import sqlite3
import sys
import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from redis import Redis

from asyncqueue import App, Cron, Fail, Limit, Worker, current_job
from asyncqueue.api.app import state_of
from asyncqueue.stores.contract.records import Exchange
from tests.support import RedisServer

FOLDER = Path(__file__).parent
QUEUE = "a {queue}"
FAR = datetime(2120, 1, 1, tzinfo=UTC)
LARGE = "é" * 1100


def make_app(url):
    app = App(url)

    @app.task(name="echo", queue=QUEUE, keep=timedelta(days=30_000))
    async def echo(text: str) -> str:
        await current_job().progress(0.5, "half")
        if text == "fail":
            raise Fail("on purpose")
        return text

    # The stored traceback would otherwise hold the path of whoever made the recording.
    echo._function.__code__ = echo._function.__code__.replace(co_filename="tasks.py")
    return app, echo


async def populate(url):
    app, echo = make_app(url)
    queue = app.queue(QUEUE)
    await echo.options(id="completed").enqueue("done")
    await echo.options(id="failed").enqueue("fail")
    await Worker(app).run(burst=True)
    await echo.options(id="active", group="g").enqueue("held")
    await state_of(app).client.ask(
        lambda store: store.exchange(QUEUE, Exchange("gone", 1, count=1, lease=1))
    )
    await echo.options(id="waiting", priority=5, group="g", timeout=60).enqueue(LARGE)
    await echo.options(id="scheduled", at=FAR).enqueue("later")
    await (await echo.options(id="cancelled").enqueue("never")).cancel()
    await app.schedule("nightly", Cron("0 3 * * *", tz="Europe/Paris"), echo.call("tick"))
    await queue.set_limits(limit=Limit(rate="100/s"), group_limit=Limit(concurrency=1))
    await queue.pause()
    await queue.counts()


def dump_redis(client):
    """Text, with bytes as Latin-1, so that any server version can load it."""
    commands = []
    for key in sorted(client.keys()):
        kind = client.type(key)
        if kind == b"hash":
            commands += [[b"HSET", key, *pair] for pair in sorted(client.hgetall(key).items())]
        elif kind == b"zset":
            entries = client.zrange(key, 0, -1, withscores=True)
            commands += [[b"ZADD", key, b"%d" % score, member] for member, score in entries]
        else:
            commands.append([b"SADD", key, *client.smembers(key)])
    return "".join(json.dumps([part.decode("latin-1") for part in c]) + "\n" for c in commands)


def record(number):
    with RedisServer() as server, (FOLDER / f"redis-{number}.jsonl").open("x") as file:
        asyncio.run(populate(server.url))
        file.write(dump_redis(Redis.from_url(server.url)))
    with (
        tempfile.TemporaryDirectory() as folder,
        (FOLDER / f"sqlite-{number}.sql").open("x") as file,
    ):
        asyncio.run(populate(f"sqlite:///{folder}/jobs.db"))
        with closing(sqlite3.connect(f"{folder}/jobs.db")) as database:
            file.write("\n".join(database.iterdump()) + "\n")


if __name__ == "__main__":
    record(int(sys.argv[1]))
