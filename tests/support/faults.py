import asyncio
import time
from contextlib import asynccontextmanager
from itertools import count

import pytest

from asyncqueue import current_job
from asyncqueue.stores.redis import keys, scripts
from tests.support import eventually
from tests.support.jobs import WAIT

TARGET = "tests.support.fault_tasks:app"
PROMPT = 3.0
"""Seconds that a wake-up stays under on a loaded machine, and half the time between polls."""

local_stores = pytest.mark.stores("redis", "sqlite")
lasting_stores = pytest.mark.stores("redis", "sqlite", "postgres", "mariadb")


def impatient(url, seconds=1):
    return f"{url}{'&' if '?' in url else '?'}socket_timeout={seconds}"


def request(verb):
    """What a proxy can recognise a verb's request by."""
    if verb == "exchange":  # it has many scripts, and no other verb has this key
        return b":receipts\r\n"
    return scripts.script(verb, scripts.Build("") if verb.endswith("add") else None).sha


def key(prefix, name, queue="default"):
    return keys.stem(prefix, queue).decode() + name


def calls(redis, command):
    return redis.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


def subscribers(redis):
    with redis.client() as client:
        return len(client.client_list("pubsub"))


async def idle_workers(redis, prefix, number, queue="default"):
    """Wait until this many workers are subscribed and asleep; the next to be woken comes last."""

    def probe():
        idle = redis.command("ZRANGE", key(prefix, "idle", queue), 0, -1)
        channels = redis.command("PUBSUB", "CHANNELS", key(prefix, "added:*", queue))
        assert len(idle) == len(channels) == number
        return idle

    return await eventually(probe, timeout=2 * WAIT)


async def quiet(redis):
    """Wait until a worker's chores of joining are over. A proxy's answer would jump their line."""
    seen = None
    while seen != (seen := calls(redis, "evalsha")):
        await asyncio.sleep(0.4)


def echo(app, **options):
    """A task that returns its argument, and a list of the (argument, attempt) of each run."""
    runs = []

    @app.task(name="echo", **options)
    async def echo(value: int | str = 0) -> int | str:
        runs.append((value, current_job().attempt))
        return value

    return echo, runs


async def wakes_promptly(app, **options):
    """Three jobs in a row, each sooner than a poll, so at least two came by wake-up."""
    for _ in range(3):
        await asyncio.sleep(0.05)
        job = await app.enqueue("echo", {"value": "prompt"}, **options)
        assert await job.result(timeout=WAIT) == "prompt"
        info = await job.info()
        assert (info.started_at - info.enqueued_at).total_seconds() < PROMPT


class Stream:
    """Enqueues a job to each queue, again and again, and keeps those that were acknowledged."""

    def __init__(self, app, queues=("default",)):
        self.jobs = []
        self._app, self._queues = app, queues
        self._stopping = False

    @asynccontextmanager
    async def flowing(self):
        async with asyncio.TaskGroup() as group:
            group.create_task(self._flow())
            await self.advances()
            yield self
            await self.advances()
            self._stopping = True

    async def advances(self):
        goal = len(self.jobs) + 10
        await eventually(lambda: len(self.jobs) >= goal, timeout=2 * WAIT)

    async def results(self):
        return await asyncio.gather(*(job.result(timeout=2 * WAIT) for job in self.jobs))

    async def _flow(self):
        for value in count():
            if self._stopping:
                return
            queue = self._queues[value % len(self._queues)]
            self.jobs.append(await self._app.enqueue("echo", {"value": value}, queue=queue))
            await asyncio.sleep(0.005)


class Stopwatch:
    def __init__(self):
        self._began = time.monotonic()

    @property
    def seconds(self):
        return time.monotonic() - self._began
