"""The app that the workers run and, as a program, one producer. Both write to the ledger."""

import asyncio
import json
import random
import sys
import time
from pathlib import Path

from asyncqueue import Fail, StoreUnavailable, current_job
from asyncqueue.api.app import state_of
from scripts.chaos_kit.plan import PRODUCERS, Settings
from tests.support import Ledger, app_from_env, eventually

QUEUES = ["a", "b"]
GUN = Path("began")
"""This file appears in the run's folder when the faults begin."""
_SLOW_JOBS = 25
"""About this many long jobs run at any time, so that every fault finds some in mid-flight."""

app = app_from_env()
ledger = Ledger()


@app.task(name="work")
async def work(seconds: float, fails: int = 0, doomed: bool = False) -> str:
    job = current_job()
    retries = job.attempt <= fails
    claimed = job._now / 1000
    ledger.append("start", id=job.id, token=job._token, claimed=claimed, retries=retries)
    await asyncio.sleep(seconds)
    if retries:
        raise ConnectionError("a planned failure")
    if doomed:
        raise Fail("a planned dead letter")
    return job._token


def note_outcome(job, outcome, waited, took):
    """Called once the store has accepted the outcome, or with "lost" if it never will."""
    ledger.append("outcome", id=job.id, token=job._token, outcome=outcome)


state_of(app).observers.append(note_outcome)


def queue_of(id):
    return QUEUES[int(id) // len(PRODUCERS) % len(QUEUES)]


def call_of(number, settings):
    rng = random.Random(f"{settings.seed} {number}")
    longest = 1.3 * settings.lease
    slow = rng.random() < _SLOW_JOBS / (settings.jobs / settings.duration * longest / 2)
    seconds = rng.uniform(0, longest if slow else 0.05)
    return work.options(
        id=str(number),
        queue=queue_of(number),
        priority=rng.choice([0, 0, 0, 5]),
        group=rng.choice([None, None, "x", "y"]),
        delay=rng.choice([0] * 19 + [1]),
    ).call(seconds, fails=int(rng.random() < 0.03), doomed=rng.random() < 0.005)


async def produce(settings, first):
    """Enqueue this producer's share from `first` on, at a pace that lasts as long as the faults."""
    print(json.dumps({"event": "producer started"}), flush=True)
    began = (await eventually(GUN.stat, timeout=600, ignore=[FileNotFoundError])).st_mtime
    numbers = range(first, settings.jobs, len(PRODUCERS))
    while numbers:
        due = (time.time() - began) / settings.duration * settings.jobs
        batch = [number for number in numbers[:200] if number <= due]
        calls = [call_of(number, settings) for number in batch]
        try:
            await asyncio.gather(app.enqueue_many(calls[1:]), app.enqueue_many(calls[:1]))
        except StoreUnavailable:
            continue
        if batch:
            ledger.append("acknowledged", numbers=batch)
        numbers = numbers[len(batch) :]
        await asyncio.sleep(0.02)


if __name__ == "__main__":
    settings, first = map(json.loads, sys.argv[1:])
    asyncio.run(produce(Settings(**settings), first))
