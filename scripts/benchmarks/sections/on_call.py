"""Cancelling one group's 50,000 jobs among a million, and copying a million to another store.

The jobs are made in Redis and copied to SQLite, where the cancelling is measured once more.
`--only postgres` copies them to PostgreSQL instead.
"""

import asyncio
import multiprocessing
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import psutil

from asyncqueue import App
from asyncqueue.api.selection import UNFINISHED, Selector
from asyncqueue.operations.bulk import BulkAction
from scripts.benchmarks.driving import percentile
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.verbs import QUEUE, hand_on
from tests.support import Postgres, RedisServer

GROUP, OTHER_GROUPS = "tenant", 100
CANCELLING = {
    "shallow": "Seconds among 60,000",
    "deep": "Among 1,000,000",
    "shallow p99": "Another client's enqueue among 60,000, p99 ms",
    "deep p99": "Among 1,000,000",
}
COPYING = {
    "shallow MB": "Peak MB for 60,000",
    "deep MB": "For 1,000,000",
    "deep rate": "Jobs a second",
}


def measure(run):
    chosen = run.scaled(50_000, 100)
    sizes = {"shallow": run.scaled(60_000, 120), "deep": run.scaled(1_000_000, 2_000)}
    with RedisServer() as shallow, RedisServer() as deep, _destinations(run) as (title, targets):
        run.note_server("Redis", deep.info("server")["redis_version"])
        sources = {"shallow": shallow.url, "deep": deep.url}
        for side, size in sizes.items():
            asyncio.run(_fill(sources[side], size, chosen))
            _copy(run, f"Redis to {title}", side, sources[side], targets[side], size)
        for row, urls, rounds in [("Redis", sources, run.rounds), (title, targets, 1)]:
            with run.attempt(row):
                for _ in range(rounds):
                    for side, url in urls.items():
                        asyncio.run(_cancel(run, row, side, url, chosen))


@contextmanager
def _destinations(run):
    if "postgres" in run.only:
        with Postgres() as server:
            yield "PostgreSQL", {"shallow": server.create_database(), "deep": server.url}
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield "SQLite", {side: f"sqlite:///{folder}/{side}.db" for side in ("shallow", "deep")}


async def _fill(url, size, chosen):
    """The group's jobs are spread evenly among the others."""

    def group(number):
        return GROUP if number * chosen % size < chosen else f"other-{number % OTHER_GROUPS}"

    async with hand_on(url) as hand:
        await hand.add(size, group)


def _copy(run, row, side, source, target, size):
    command = [sys.executable, "-m", "asyncqueue", "copy", target, "--url", source, "--yes"]
    began, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as copier:
        while copier.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, copier.memory_info().rss)
            time.sleep(0.05)
        said = copier.stdout.read()
    if not said.startswith(f"Copied {size:,} jobs"):
        raise RuntimeError(f"the copy of {size:,} jobs said {said!r}")
    rate = size / (time.perf_counter() - began)
    run.record(row, **{f"{side} MB": peak / 2**20, f"{side} rate": rate})


async def _cancel(run, row, side, url, chosen):
    """Counts and then cancels, as `asyncqueue cancel --group` does."""
    action = BulkAction(
        verb="cancel", queue=QUEUE, selector=Selector(states=UNFINISHED, group=GROUP)
    )
    undo = BulkAction(verb="retry", queue=QUEUE, selector=Selector(states=("cancelled",)))
    async with App(url) as app:
        with _bystander(url) as waits:
            began = time.perf_counter()
            cancelled = (await (await action.counted(app)).run(app)).changed
            seconds = time.perf_counter() - began
        if (cancelled, (await undo.run(app)).changed) != (chosen, chosen):
            raise RuntimeError(f"cancelled {cancelled:,} jobs of {chosen:,}")
        await app.queue(QUEUE).purge("waiting", group="bystander")
    run.record(row, **{side: seconds, f"{side} p99": percentile(waits, 99)})


@contextmanager
def _bystander(url):
    """Another process, which enqueues to the same queue and notes each call's milliseconds."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_enqueue_until_told, args=(url, theirs))
    process.start()
    theirs.close()
    waits = []
    try:
        ours.recv()
        yield waits
        ours.send("stop")
        waits += ours.recv()
    finally:
        process.kill()
        process.join()


def _enqueue_until_told(url, pipe):
    async def enqueue():
        waits = []
        async with App(url) as app:
            await app.enqueue("noop", queue=QUEUE, group="bystander")
            pipe.send("ready")
            while not pipe.poll() or len(waits) < 2:
                await asyncio.sleep(0.005)
                began = time.perf_counter()
                await app.enqueue("noop", queue=QUEUE, group="bystander")
                waits.append((time.perf_counter() - began) * 1000)
        return waits

    pipe.send(asyncio.run(enqueue()))


def _rows(run, metric):
    return [row for row, metrics in run.samples.items() if metric in metrics]


def tables(run):
    return [
        grid(run, CANCELLING, _rows(run, "deep"), corner="Cancelling a group of 50,000"),
        grid(run, COPYING, _rows(run, "deep MB"), corner="`asyncqueue copy`"),
    ]


def targets(run):
    goals = []
    for row in _rows(run, "deep"):
        growth = run.ratio(row, "deep", row, "shallow")
        goals.append(Target(f"{row}, cancelling among 1,000,000 / 60,000", growth, "at most", 1.5))
        goals.append(
            Target(f"{row}, another client's p99, ms", run.value(row, "deep p99"), "under", 10)
        )
    for row in _rows(run, "deep MB"):
        growth = run.ratio(row, "deep MB", row, "shallow MB")
        goals.append(Target(f"{row}, memory for 1,000,000 / 60,000", growth, "at most", 1.25))
    return goals
