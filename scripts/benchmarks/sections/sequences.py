"""A backlog over many sequences, and a job beside one blocked sequence of a million."""

import asyncio
import statistics
from contextlib import ExitStack

from scripts.benchmarks import driving
from scripts.benchmarks.environments import OURS, Ours
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.verbs import QUEUE, hand_on
from tests.support import Postgres, RedisServer

CODE = Ours("asyncqueue", "asyncqueue", "sequenced", (), 0)
STORES = {"Redis": RedisServer, "PostgreSQL": lambda: Postgres(fsync="on")}
SEQUENCES, BACKLOG, BLOCKED = 1_000, 20_000, 1_000_000
METRICS = {
    "plain": "Plain drain, jobs/s",
    "sequenced": "Over 1,000 sequences",
    "empty": "Wake-up, ms",
    "blocked": "Beside a blocked 1,000,000",
}


def measure(run):
    run.versions[OURS.title] = OURS.prepare()
    for store, launcher in STORES.items():
        with run.attempt(store), launcher() as server:
            for _ in range(run.rounds):
                plain, sequenced = (_drain(run, server.url, n) for n in (0, SEQUENCES))
                run.record(store, plain=plain, sequenced=sequenced)
    with ExitStack() as stack:
        blocked = {store: stack.enter_context(launcher()) for store, launcher in STORES.items()}
        # Filling takes most of the section's time, so the stores are filled side by side.
        asyncio.run(_block_all([each.url for each in blocked.values()], run.scaled(BLOCKED)))
        for store, launcher in STORES.items():
            with run.attempt(store), launcher() as empty:
                _wake_ups(run, store, {"empty": empty.url, "blocked": blocked[store].url})


def _drain(run, url, sequences):
    jobs = run.scaled(BACKLOG, 200)
    driving.fill(CODE, url, jobs, variant=sequences)
    with driving.Workers(CODE, url, every=jobs, variant=0) as workers:
        first, last = workers.wait_for(2)
        workers.processes[0].terminate()  # or its last jobs would run again in the next drain
        workers.processes[0].wait_sync()
    return (jobs - 1) / (last["at"] - first["at"])


async def _block_all(urls, jobs):
    await asyncio.gather(*(_block(url, jobs) for url in urls))


async def _block(url, jobs):
    async with hand_on(url) as hand:
        await hand.add(jobs + 1, sequence="blocked")
        await hand.exchange(0, await hand.exchange(1), "fail")
        [sequence] = await hand.store.sequences(QUEUE)
        if sequence.behind != jobs:
            raise RuntimeError(f"expected {jobs:,} jobs behind a failed one, found {sequence}")


def _wake_ups(run, store, urls):
    with ExitStack() as stack:
        workers = {}
        for metric, url in urls.items():
            workers[metric] = stack.enter_context(driving.Workers(CODE, url, variant=0))
            driving.warm_up(CODE, url, workers[metric], variant=0)
        for metric, url in [*urls.items()] * run.rounds:
            lags = driving.lags(CODE, url, workers[metric], run.scaled(60), variant=0)
            run.record(store, **{metric: statistics.median(lags)})


def tables(run):
    return [grid(run, METRICS)]


def targets(run):
    def of(store, what, metric, base, *goal):
        return Target(f"{store}: {what}", run.ratio(store, metric, store, base), *goal)

    return [
        target
        for store in STORES
        for target in (
            of(store, "drain over sequences / plain", "sequenced", "plain", "at least", 0.7),
            # No later, with an allowance for noise.
            of(store, "wake-up beside the blocked / on empty", "blocked", "empty", "at most", 1.2),
        )
    ]
