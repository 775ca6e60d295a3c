"""What every Python contender shares: the body of its handler, and the producer's routines.

A contender's orders are JSON in the variable BENCH, and it answers with JSON lines in the file
that they name. A job's one argument is the time at which it should start, on the monotonic clock,
which all processes share. bullmq.cjs does the same for Node.
"""

import asyncio
import json
import os
import random
import resource
import time
from pathlib import Path
from types import SimpleNamespace

import uvloop

ORDERS = SimpleNamespace(**json.loads(os.environ["BENCH"]))
BATCH, AT_ONCE, GAP = 1000, 100, 0.02

_report = os.open(ORDERS.report, os.O_WRONLY | os.O_APPEND)
_count, _next_mark = 0, 1


def report(**fields):
    os.write(_report, json.dumps(fields).encode() + b"\n")


def handle(due):
    """Report the first start and each `every`-th. In between, a job costs one comparison."""
    global _count, _next_mark
    _count += 1
    if _count == _next_mark:
        now = time.monotonic()
        _next_mark = (_count // ORDERS.every + 1) * ORDERS.every
        report(count=_count, at=now, lag=now - due, memory=ORDERS.memory and peak_memory())
    return due


def peak_memory():
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage() would count the parent's peak too
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


async def _one_at_a_time(client, jobs):
    for _ in range(jobs):
        await client.one(time.monotonic())


async def _in_bulk(client, jobs):
    for done in range(0, jobs, BATCH):
        await client.many([time.monotonic() for _ in range(min(BATCH, jobs - done))])


async def _at_once(client, jobs):
    for done in range(0, jobs, AT_ONCE):
        calls = (client.one(time.monotonic()) for _ in range(min(AT_ONCE, jobs - done)))
        await asyncio.gather(*calls)


async def _trickle(client, jobs):
    # Uneven gaps, so that the jobs don't fall in step with a worker that polls.
    gaps = random.Random(0)
    for _ in range(jobs):
        await asyncio.sleep(GAP * gaps.uniform(0.5, 1.5))
        await client.one(time.monotonic())


_ROUTINES = {"one": _one_at_a_time, "bulk": _in_bulk, "together": _at_once, "trickle": _trickle}


async def produce(one, many=None):
    """Carry out the orders' steps with a queue's own calls, and report the rate of each."""

    async def gathered(values):
        for first in range(0, len(values), 20):
            await asyncio.gather(*map(one, values[first : first + 20]))

    client = SimpleNamespace(one=one, many=many or gathered)
    for routine, jobs in ORDERS.steps:
        began = time.monotonic()
        await _ROUTINES[routine](client, jobs)
        report(rate=jobs / (time.monotonic() - began))


def main(producer, worker):
    """Play the part that the orders give. A worker is a coroutine function or a command."""
    if ORDERS.steps:
        uvloop.run(producer())
    elif callable(worker):
        uvloop.run(worker())
    else:
        os.execv(worker[0], [str(word) for word in worker])
