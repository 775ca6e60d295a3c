"""How soon a lone job starts in an idle fleet on PostgreSQL, beside PgQueuer."""

import statistics
import time
from contextlib import ExitStack

from scripts.benchmarks import driving
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.sections import fleet
from scripts.benchmarks.sections.fleet import ORDERS, OURS, PGQUEUER
from tests.support import Postgres

SIZES = (1, 8, 32)


def measure(run):
    contenders = run.enter([OURS, PGQUEUER])
    with Postgres(fsync="on") as server:
        fleet.note_postgres(run, server)
        for size in SIZES:
            with run.attempt(f"waking {size} workers"):
                _wake_ups(run, server, contenders, size)


def _wake_ups(run, server, contenders, size):
    """From just before the enqueue of a lone job to its start, without the added time."""
    with ExitStack() as stack:
        fleets = []
        for contender in contenders:
            url = stack.enter_context(fleet.database(server))
            driving.produce(contender, url, ("bulk", 0), **ORDERS)
            workers = driving.Workers(contender, url, size=size, concurrency=10, **ORDERS)
            fleets.append((contender, url, stack.enter_context(workers)))
            # One of our workers has a second connection, which listens.
            _await_connections(server, url, workers, size * (2 if contender is OURS else 1))
            driving.warm_up(contender, url, workers, **ORDERS)
        for contender, url, workers in fleets * run.rounds:
            lags = driving.lags(contender, url, workers, run.scaled(60, 10), **ORDERS)
            run.record(contender.title, **{f"wake{size}": statistics.median(lags)})


def _await_connections(server, url, workers, count):
    sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s"
    while server.sql(sql, [url.rpartition("/")[2]])[0][0] < count:
        if not all(process.alive for process in workers.processes):
            raise RuntimeError(workers.processes[0].output[-3000:])
        time.sleep(0.25)
    time.sleep(0.5)


def tables(run):
    columns = {f"wake{size}": f"{size} idle, ms" for size in SIZES}
    return [grid(run, columns, corner="A lone job starts, on loopback")]


def targets(run):
    return [
        Target(
            f"Start of a lone job, {size} idle / PgQueuer's",
            run.ratio(OURS.title, f"wake{size}", PGQUEUER.title),
            "at most",
            1,
        )
        for size in SIZES
    ]
