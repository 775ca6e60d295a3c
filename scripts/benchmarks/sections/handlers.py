"""Plain `def` jobs in child processes and in threads, beside Celery and Dramatiq."""

import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from scripts.benchmarks import driving
from scripts.benchmarks.contenders.plain_work import END, SPINS, spin
from scripts.benchmarks.environments import Contender, Ours
from scripts.benchmarks.report import Target, grid
from tests.support import RedisServer

OURS = Ours("asyncqueue", "asyncqueue", "asyncqueue_plain", ("asyncqueue",), 30_000)
CELERY = Contender("celery", "Celery, prefork", "celery", ("celery[redis]", "hiredis"), 3_000)
DRAMATIQ = Contender("dramatiq", "Dramatiq", "dramatiq", ("dramatiq[redis]", "hiredis"), 6_000)
CONTENDERS = (OURS, CELERY, DRAMATIQ)
ONE_CORE = "One core, with no queue"
COLUMNS = {
    "isolated": "No-op in 2 child processes, jobs/s",
    "cpu": "CPU-bound in 2 child processes, jobs/s",
    "threads": "No-op in one process's threads, jobs/s",
}
_CPU_JOBS = 300


@dataclass(frozen=True)
class Case:
    metric: str
    contender: Contender
    processes: int
    orders: dict = field(default_factory=dict)


# The peers' settings are the fastest that a sweep of prefetch sizes and thread counts found.
CASES = [
    Case("isolated", OURS, 2, {"isolate": True}),
    Case("isolated", CELERY, 2, {"prefetch": 1000}),
    Case("threads", OURS, 1, {"isolate": False}),
    Case("threads", DRAMATIQ, 1, {"threads": 2, "prefetch": 100}),
    Case("cpu", CELERY, 2, {"prefetch": 1000}),
    Case("cpu", OURS, 2, {"isolate": True}),
]


def measure(run):
    contenders = run.enter(CONTENDERS)
    for _ in range(run.rounds):
        for case in CASES:
            if case.contender in contenders:
                jobs = run.scaled(_CPU_JOBS if case.metric == "cpu" else case.contender.jobs, 40)
                with run.attempt(case.contender.title), RedisServer() as redis:
                    run.note_server("Redis", redis.info("server")["redis_version"])
                    run.record(case.contender.title, **{case.metric: drain(case, redis.url, jobs)})
        run.record(ONE_CORE, cpu=_one_core(run.scaled(_CPU_JOBS / 4, 5)))


def drain(case, url, jobs):
    """Jobs per second, from when every process that took part had run one, so that none is cold."""
    with tempfile.NamedTemporaryFile() as file:
        path, spins = Path(file.name), SPINS if case.metric == "cpu" else 0
        orders = {**case.orders, "ends": file.name, "spins": spins, "processes": case.processes}
        driving.fill(case.contender, url, jobs, **orders)
        with driving.Workers(case.contender, url, **orders) as workers:
            workers.wait_until(lambda: path.stat().st_size >= jobs * END.size)
        ends = sorted(END.iter_unpack(path.read_bytes()), key=lambda end: end[1])
    firsts = dict(reversed(ends))
    times = [at for _, at in ends if at >= max(firsts.values())]
    if len(times) < 2:  # in a tiny run, a process may start only in time for the last job
        times = [at for _, at in ends]
    return (len(times) - 1) / (times[-1] - times[0])


def _one_core(jobs):
    began = time.monotonic()
    for _ in range(jobs):
        spin(SPINS)
    return jobs / (time.monotonic() - began)


def tables(run):
    return [grid(run, COLUMNS)]


def targets(run):
    def against(metric, row):
        return run.ratio(OURS.title, metric, row)

    return [
        Target("Isolated no-op / Celery's", against("isolated", CELERY.title), "at least", 3),
        Target("Isolated CPU-bound / one core's", against("cpu", ONE_CORE), "at least", 1.7),
        Target("Plain `def` / Dramatiq's", against("threads", DRAMATIQ.title), "at least", 1),
    ]
