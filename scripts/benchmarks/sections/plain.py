"""A task that uses no feature, beside the last release; and what Depends and headers add."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from scripts.benchmarks import driving
from scripts.benchmarks.environments import OURS, Ours
from scripts.benchmarks.report import Target, grid, table
from tests.support import RedisServer, releases

RELEASED, NOW = "the last release", "this code"
FEATURES = {
    "async": "an async generator as a dependency",
    "blocking": "a plain generator as a dependency",
    "headers": "a header from on_enqueue",
}
JOBS = {"Redis": 30_000, "SQLite": 15_000}
METRICS = {"one": "Enqueue singly", "bulk": "Enqueue in bulk", "drain": "Drain at 100"}


@dataclass(frozen=True)
class _Code(Ours):
    environment: dict = field(default_factory=dict)

    @property
    def variables(self):
        return self.environment


def _row(store, what):
    return f"{store}, {what}"


def measure(run):
    run.versions[OURS.title] = OURS.prepare()
    with tempfile.TemporaryDirectory() as folder:
        now = _Code("asyncqueue", "asyncqueue", "features", (), 0)
        environment = releases.unpack(releases.RELEASES[-1], Path(folder))
        released = _Code("asyncqueue", "asyncqueue", "features", (), 0, environment)
        for round in range(run.rounds):
            pair = [(RELEASED, released, "released"), (NOW, now, "none")]
            if round % 2:  # so that neither always goes first
                pair.reverse()
            for store in JOBS:
                for what, code, variant in pair:
                    _measure(run, store, what, code, variant)
                for variant, what in FEATURES.items() if store == "Redis" else ():
                    _measure(run, store, what, now, variant)


def _measure(run, store, what, code, variant):
    with (
        run.attempt(_row(store, what)),
        RedisServer() as redis,
        tempfile.TemporaryDirectory() as folder,
    ):
        run.note_server("Redis", redis.info("server")["redis_version"])
        url = redis.url if store == "Redis" else f"sqlite:///{folder}/jobs.db"
        # A thread for each job is slow enough to need fewer of them.
        many = run.scaled(JOBS[store] // (5 if variant == "blocking" else 1), 200)
        steps = [("one", 20), ("one", run.scaled(2_000)), ("bulk", many)]  # the first connects
        _, one, bulk = driving.produce(code, url, *steps, variant=variant)
        drain = driving.drain(code, url, sum(jobs for _, jobs in steps), variant=variant)
        run.record(_row(store, what), one=one, bulk=bulk, drain=drain)


def tables(run):
    shares = [
        [what, *(run.ratio(_row("Redis", what), metric, _row("Redis", NOW)) for metric in METRICS)]
        for what in FEATURES.values()
    ]
    return [
        grid(run, METRICS, corner="Jobs/s"),
        table(["Share of a plain task's rate, on Redis", *METRICS.values()], shares),
    ]


def targets(run):
    return [
        Target(
            f"{title} on {store}, over the last release",
            run.ratio(_row(store, NOW), metric, _row(store, RELEASED)),
            "at least",
            0.95,  # no slower, with an allowance for noise
        )
        for store in JOBS
        for metric, title in METRICS.items()
    ]
