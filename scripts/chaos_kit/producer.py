"""The jobs of a run, and the process that enqueues its share of them."""

import asyncio
import json
import random
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from asyncqueue import StoreUnavailable
from scripts.chaos_kit import flows, ledger, records, talk, workload
from scripts.chaos_kit.plan import PRODUCERS, Settings
from scripts.chaos_kit.workload import app
from tests.support import eventually

GUN = "began"
"""This file appears in the run's folder when the faults begin."""
_PAUSE = 0.25
_BATCH = 500
_KEYS = 6
_SLOW_JOBS = 25
"""About this many long jobs run at any time, so that every fault finds some in mid-flight."""
_POISONS = [("poison", "crash"), ("contained", "hang"), ("poison", "hang"), ("contained", "crash")]


class JobPlan(NamedTuple):
    """What a job's number stands for."""

    task: str
    queue: str
    arguments: dict
    options: dict


class JobMix:
    """Most jobs are as cheap as can be. The dearer ones come at a rate that doesn't grow with the
    number of jobs."""

    def __init__(self, settings):
        self._settings = settings
        self._longest = 1.3 * settings.lease
        per_second = {"slow": 2 * _SLOW_JOBS / self._longest, "limited": 4, "metered": 2}
        per_second |= {"flow": 2, "saga": 1, "talk": 2}
        shares = [min(0.1, n * settings.duration / settings.jobs) for n in per_second.values()]
        self._kinds, self._weights = [*per_second, "quick"], [*accumulate(shares), 1]
        # In the first half, since finding each one takes several leases.
        self._poisons = {
            int(index * settings.jobs / 2 / settings.poison): _POISONS[index % len(_POISONS)]
            for index in range(settings.poison)
        }

    def plan(self, number):
        if number in self._poisons:
            task, how = self._poisons[number]
            return JobPlan(task, "a", {"how": how}, {})
        rng = random.Random(self._settings.seed << 40 | number)
        [kind] = rng.choices(self._kinds, cum_weights=self._weights)
        brief = {"seconds": rng.uniform(0, 0.15)}
        if kind == "limited":
            return JobPlan(kind, "limited", brief, {"group": rng.choice("xyz")})
        if kind == "talk":
            return JobPlan(kind, "b", {"fails": int(rng.random() < 0.3)}, {})
        if kind in ("metered", "flow", "saga"):
            return JobPlan(kind, "a", brief if kind == "metered" else {}, {})
        arguments = {
            "seconds": rng.uniform(0, self._longest) if kind == "slow" else 0,
            "fails": int(rng.random() < 0.01),
            "doomed": rng.random() < 0.002,
        }
        options = {
            "priority": rng.choice([0, 0, 0, 5]),
            "group": rng.choice([None, None, "x", "y"]),
            "delay": int(rng.random() < 0.05),
        }
        return JobPlan("work", rng.choice("ab"), arguments, options)

    def call(self, number):
        task, queue, arguments, options = self.plan(number)
        return app.tasks[task].options(id=str(number), queue=queue, **options).call(**arguments)


async def produce(settings, name):
    """Enqueue this producer's share, at a pace that lasts as long as the faults."""
    print(json.dumps({"event": "producer started"}), flush=True)
    began = (await eventually(Path(GUN).stat, timeout=600, ignore=[FileNotFoundError])).st_mtime
    mix, listeners = JobMix(settings), []

    async def pace(what, total, own, send):
        # A replacement goes on from its predecessor's last acknowledged job, and may repeat some.
        progress = Path(f"{name}.{what}")
        done = int(progress.read_text()) if progress.exists() else 0
        while done < len(own):
            due = (time.time() - began) / settings.duration * total
            batch = [number for number in own[done : done + _BATCH] if number <= due]
            with suppress(StoreUnavailable):
                await send(batch)
                done += len(batch)
                progress.with_suffix(f".new-{what}").write_text(str(done))
                progress.with_suffix(f".new-{what}").replace(progress)
            if len(batch) < _BATCH:
                await asyncio.sleep(_PAUSE)

    async def post(entries):
        await app.enqueue_many(ledger.call(entry, settings.accounts) for entry in entries)

    place, share = PRODUCERS.index(name), len(PRODUCERS)
    # Each account has one producer, so its entries are enqueued in order.
    entries = [n for n in range(settings.entries) if n % settings.accounts % share == place]
    triggers = asyncio.create_task(_trigger_keys())
    await asyncio.gather(
        pace(
            "jobs",
            settings.jobs,
            range(place, settings.jobs, share),
            partial(_send, mix, listeners),
        ),
        pace("entries", settings.entries, entries, post),
    )
    if triggers.done():
        triggers.result()
    triggers.cancel()
    await asyncio.gather(*listeners)


async def _send(mix, listeners, numbers):
    calls = [mix.call(number) for number in numbers]
    # A lone job takes another path to the store than a batch does.
    sent = await asyncio.gather(app.enqueue_many(calls[:1]), app.enqueue_many(calls[1:]))
    follow_ups = []
    for number, job in zip(numbers, [*sent[0], *sent[1]], strict=True):
        match mix.plan(number).task:
            case "flow":
                follow_ups.append(flows.approved.send(job, -number, id="approval"))
            case "saga":
                follow_ups.append(flows.cancel.options(delay=number % 7 / 20).enqueue(job.id))
            case "talk":
                listeners.append(asyncio.create_task(talk.listen(job)))
    await asyncio.gather(*follow_ups)
    if numbers:
        records.write(records.Acknowledged(numbers))


async def _trigger_keys():
    while True:
        key, sent = random.randrange(_KEYS), time.time()
        timing = [{}, {"debounce": 0.2, "max_wait": 1}, {"throttle": 0.5}][key % 3]
        with suppress(StoreUnavailable):
            trigger = workload.keyed.options(key=str(key), **timing)
            job = await trigger.enqueue(str(key), random.uniform(0, 1))
            records.write(records.Triggered(str(key), job.id, sent))
        await asyncio.sleep(_PAUSE)


def main():
    name, settings = sys.argv[1], Settings(**json.loads(sys.argv[2]))
    workload.take_detours()
    asyncio.run(produce(settings, name))
