"""Many workers on one SQL queue, across a network, beside PgQueuer."""

import dataclasses
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from scripts.benchmarks import driving, environments, latency
from scripts.benchmarks.report import Target, grid
from tests.support import MariaDB, Postgres

ROUND_TRIP, JOB_TIME, GROUPS = 0.002, 0.02, 20
OURS = dataclasses.replace(environments.OURS, module="fleet_asyncqueue")
PGQUEUER = dataclasses.replace(environments.PGQUEUER, module="fleet_pgqueuer")
GROUPED, ON_MARIADB = "asyncqueue, 20 groups with a limit", "asyncqueue on MariaDB"
IDLE_FLEETS = (1, 8, 32)
_ORDERS = {"gate": None, "sleep": 0, "groups": 0, "group_limit": None}


class Shape(NamedTuple):
    workers: int
    slots: int
    jobs: int

    @property
    def metric(self):
        return f"{self.workers}x{self.slots}"


ALONE, SMALL, LARGE = Shape(1, 2, 100), Shape(8, 2, 800), Shape(8, 50, 10_000)


def measure(run):
    if run.chooses("postgres") or run.chooses(OURS.name) or run.chooses(PGQUEUER.name):
        contenders = run.enter([OURS, PGQUEUER]) or [OURS]
        with Postgres(fsync="on") as server:
            run.note_server("PostgreSQL", server.sql("SHOW server_version")[0][0].split()[0])
            _throughput_on_postgres(run, server, contenders)
            for size in IDLE_FLEETS:
                with run.attempt(f"waking {size} workers"):
                    _wake_ups(run, server, contenders, size)
    if run.chooses("mariadb"):
        server = MariaDB(innodb_flush_log_at_trx_commit=1)
        with server, latency.delayed(server, ROUND_TRIP) as address:
            run.note_server("MariaDB", server.sql("SELECT VERSION()")[0][0].partition("-")[0])
            for shape in (ALONE, SMALL) * run.rounds:
                _drain(run, ON_MARIADB, OURS, server, address, shape)


def _throughput_on_postgres(run, server, contenders):
    with latency.delayed(server, ROUND_TRIP) as address:
        for shape in (ALONE, SMALL, LARGE) * run.rounds:
            for contender in contenders:
                if contender is OURS or shape is not ALONE:
                    _drain(run, contender.title, contender, server, address, shape)
            if OURS in contenders and shape is not ALONE:
                # The lowest limit with which the groups can still fill every slot.
                limit = -(-shape.workers * shape.slots // GROUPS)
                _drain(run, GROUPED, OURS, server, address, shape, groups=GROUPS, group_limit=limit)


@contextmanager
def _database(server):
    url = server.create_database()
    try:
        yield url
    finally:
        force = " WITH (FORCE)" if isinstance(server, Postgres) else ""
        server.sql(f"DROP DATABASE {url.rpartition('/')[2]}{force}")


def _drain(run, row, contender, server, address, shape, **orders):
    """Jobs per second, from when a tenth of the backlog is done until most of it is."""
    slots = shape.workers * shape.slots
    jobs = run.scaled(shape.jobs, max(40, 3 * slots))
    every = max(1, jobs // 400)
    with run.attempt(row), _database(server) as url, tempfile.TemporaryDirectory() as folder:
        gate = Path(folder, "gate")
        orders = {**_ORDERS, **orders, "gate": str(gate), "sleep": JOB_TIME}
        driving.fill(contender, url, jobs, **orders)
        if isinstance(server, Postgres):
            # Nobody should be judged on a plan made for empty tables.
            server.sql("ANALYZE", database=url.rpartition("/")[2])
        orders |= {"size": shape.workers, "concurrency": shape.slots, "every": every}
        with driving.Workers(contender, url.replace(server.address, address), **orders) as fleet:
            fleet.wait_for(shape.workers)
            gate.touch()
            first, last = jobs // every // 10, jobs // every * 9 // 10
            fleet.wait_until(lambda: len(_marks(fleet, every)) > last)
            marks = _marks(fleet, every)
        run.record(row, **{shape.metric: (last - first) * every / (marks[last] - marks[first])})


def _marks(fleet, every):
    """The times at which some worker had finished another `every` jobs."""
    return sorted(r["at"] for r in fleet.reports if "at" in r and r["count"] % every == 0)


def _wake_ups(run, server, contenders, size):
    """From just before the enqueue of a lone job to its start, without the added time."""
    with ExitStack() as stack:
        fleets = []
        for contender in contenders:
            url = stack.enter_context(_database(server))
            driving.produce(contender, url, ("bulk", 0), **_ORDERS)
            fleet = driving.Workers(contender, url, size=size, concurrency=10, **_ORDERS)
            fleets.append((contender, url, stack.enter_context(fleet)))
            # One of our workers has a second connection, which listens.
            _await_connections(server, url, fleet, size * (2 if contender is OURS else 1))
            driving.warm_up(contender, url, fleet, **_ORDERS)
        for contender, url, fleet in fleets * run.rounds:
            lags = driving.lags(contender, url, fleet, run.scaled(60, 10), **_ORDERS)
            run.record(contender.title, **{f"wake{size}": statistics.median(lags)})


def _await_connections(server, url, fleet, count):
    sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s"
    while server.sql(sql, [url.rpartition("/")[2]])[0][0] < count:
        if not all(process.alive for process in fleet.processes):
            raise RuntimeError(fleet.processes[0].output[-3000:])
        time.sleep(0.25)
    time.sleep(0.5)


def tables(run):
    rates = {
        shape.metric: f"{shape.workers} x {shape.slots} slots, jobs/s"
        for shape in (ALONE, SMALL, LARGE)
    }
    wake_ups = {f"wake{size}": f"{size} idle, ms" for size in IDLE_FLEETS}
    titles = [OURS.title, PGQUEUER.title]
    return [
        grid(run, rates, [*titles, GROUPED, ON_MARIADB], "20 ms jobs, 2 ms round trip"),
        grid(run, wake_ups, titles, "A lone job starts, on loopback"),
    ]


def targets(run):
    def against_peer(what, row, metric, comparison, bound):
        value = run.ratio(row, metric, PGQUEUER.title)
        return Target(f"{what} / PgQueuer's", value, comparison, bound)

    return [
        *(against_peer(s.metric, OURS.title, s.metric, "at least", 1.5) for s in (SMALL, LARGE)),
        *(
            against_peer(f"{s.metric} with groups", GROUPED, s.metric, "at least", 1)
            for s in (SMALL, LARGE)
        ),
        *(
            Target(
                f"8 small workers / one, on {server}",
                run.ratio(row, SMALL.metric, row, ALONE.metric),
                "at least",
                5,
            )
            for row, server in [(OURS.title, "PostgreSQL"), (ON_MARIADB, "MariaDB")]
        ),
        *(
            against_peer(
                f"Start of a lone job, {size} idle", OURS.title, f"wake{size}", "at most", 1
            )
            for size in IDLE_FLEETS
        ),
    ]
