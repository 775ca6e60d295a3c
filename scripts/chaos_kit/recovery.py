"""How long two faults hold a job up, with every setting at its default."""

import asyncio
import time
from contextlib import ExitStack

from asyncqueue import App, current_job
from tests.support import Ledger, Proxy, RedisServer, WorkerProcess, app_from_env, eventually

PHASES = [0.0, 0.7, 1.5, 2.3, 3.1, 3.9, 4.7, 5.5]
"""Seconds to wait before each trial's fault, to meet the worker's timers at different points."""

app = app_from_env()


@app.task(name="work")
async def work() -> None:
    Ledger().append("start", id=current_job().id)
    await asyncio.sleep(3600)


class Trial(ExitStack):
    def __init__(self, redis, ledger, name):
        super().__init__()
        self.ledger, self.name = ledger, name
        self.app = App(redis.url, prefix=name)
        self.proxy = self.enter_context(Proxy(redis))

    async def workers(self, number):
        options = {"url": self.proxy.url, "prefix": self.name, "ledger": self.ledger}
        workers = [WorkerProcess(f"{__name__}:app", **options) for _ in range(number)]

        async def live():
            return len((await self.app.queue().info()).workers)

        found = {self.enter_context(worker).pid: worker for worker in workers}
        await eventually(live, number, timeout=120, interval=0.2)
        return found

    async def enqueue(self):
        await self.app.enqueue("work", id=self.name)

    async def start(self, number):
        """The ledger's entry for the job's first start, or its second."""
        starts = await eventually(
            lambda: self.ledger.entries("start", id=self.name)[number - 1 :], timeout=120
        )
        return starts[0]


async def after_kill(trial, phase):
    """From `kill -9` of a job's worker to the job's start on another."""
    workers = await trial.workers(2)
    await trial.enqueue()
    victim = workers[(await trial.start(1))["pid"]]
    await asyncio.sleep(phase)
    killed_at = time.time()
    victim.kill()
    return (await trial.start(2))["at"] - killed_at


async def after_silence(trial, phase):
    """From the silent loss of an idle worker's connections to the start of a job enqueued then."""
    await trial.workers(1)
    await asyncio.sleep(phase)
    lost_at = time.time()
    trial.proxy.black_hole()
    await trial.enqueue()
    return (await trial.start(1))["at"] - lost_at


async def measure(scenario, ledger, phases=PHASES):
    """Run one trial for each phase, side by side, and return their seconds."""

    async def run(number, phase):
        with Trial(redis, ledger, f"{scenario.__name__}-{number}") as trial:
            async with trial.app:
                return await scenario(trial, phase)

    with RedisServer() as redis:
        return await asyncio.gather(*(run(*numbered) for numbered in enumerate(phases)))
