"""Many workers on one SQL queue, across a network, beside PgQueuer."""

import dataclasses
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from scripts.benchmarks import driving, environments, latency
from scripts.benchmarks.report import Target, grid
from tests.support import MariaDB, Postgres

ROUND_TRIP, JOB_TIME, GROUPS, STEPS = 0.002, 0.02, 20, 3
OURS = dataclasses.replace(environments.OURS, module="fleet_asyncqueue")
PGQUEUER = dataclasses.replace(environments.PGQUEUER, module="fleet_pgqueuer")
GROUPED, ON_MARIADB = "asyncqueue, 20 groups with a limit", "asyncqueue on MariaDB"
SETTING = "20 ms jobs, 2 ms round trip"
ORDERS = {"gate": None, "sleep": 0, "groups": 0, "group_limit": None}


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
            note_postgres(run, server)
            _throughput_on_postgres(run, server, contenders)
    if run.chooses("mariadb"):
        server = MariaDB(innodb_flush_log_at_trx_commit=1)
        with server, latency.delayed(server, ROUND_TRIP) as address:
            run.note_server("MariaDB", server.sql("SELECT VERSION()")[0][0].partition("-")[0])
            for shape in (ALONE, SMALL) * run.rounds:
                drain(run, ON_MARIADB, OURS, server, address, shape)


def note_postgres(run, server):
    run.note_server("PostgreSQL", server.sql("SHOW server_version")[0][0].split()[0])


def _throughput_on_postgres(run, server, contenders):
    with latency.delayed(server, ROUND_TRIP) as address:
        for shape in (ALONE, SMALL, LARGE) * run.rounds:
            for contender in contenders:
                if contender is OURS or shape is not ALONE:
                    drain(run, contender.title, contender, server, address, shape)
            if OURS in contenders and shape is not ALONE:
                # The lowest limit with which the groups can still fill every slot.
                limit = -(-shape.workers * shape.slots // GROUPS)
                drain(run, GROUPED, OURS, server, address, shape, groups=GROUPS, group_limit=limit)


@contextmanager
def database(server):
    url = server.create_database()
    try:
        yield url
    finally:
        force = " WITH (FORCE)" if isinstance(server, Postgres) else ""
        server.sql(f"DROP DATABASE {url.rpartition('/')[2]}{force}")


def drain(run, row, contender, server, address, shape, **orders):
    """Jobs or steps a second, from when a tenth of the backlog is done until most of it is."""
    slots = shape.workers * shape.slots
    jobs = run.scaled(shape.jobs, max(40, 3 * slots))
    every = max(1, jobs // 400)
    with run.attempt(row), database(server) as url, tempfile.TemporaryDirectory() as folder:
        gate = Path(folder, "gate")
        orders = {**ORDERS, **orders, "gate": str(gate), "sleep": JOB_TIME}
        variant = orders.get("variant")
        delayed = jobs // 10 if variant == "delayed" else 0
        backlog = -(-jobs // STEPS) if variant == "workflows" else jobs - delayed
        driving.fill(contender, url, backlog, **orders | ({"variant": "noop"} if delayed else {}))
        if isinstance(server, Postgres):
            # Nobody should be judged on a plan made for empty tables.
            server.sql("ANALYZE", database=url.rpartition("/")[2])
        orders |= {"size": shape.workers, "concurrency": shape.slots, "every": every}
        with driving.Workers(contender, url.replace(server.address, address), **orders) as fleet:
            fleet.wait_for(shape.workers)
            if delayed:  # only now, so that they fall due while the fleet is at work
                driving.fill(contender, url, delayed, **orders)
            gate.touch()
            first, last = jobs // every // 10, jobs // every * 9 // 10
            fleet.wait_until(lambda: len(_marks(fleet, every)) > last)
            marks = _marks(fleet, every)
        run.record(row, **{shape.metric: (last - first) * every / (marks[last] - marks[first])})


def _marks(fleet, every):
    """The times at which some worker had finished another `every` jobs."""
    return sorted(r["at"] for r in fleet.reports if "at" in r and r["count"] % every == 0)


def tables(run):
    rates = {
        shape.metric: f"{shape.workers} x {shape.slots} slots, jobs/s"
        for shape in (ALONE, SMALL, LARGE)
    }
    return [grid(run, rates, [OURS.title, PGQUEUER.title, GROUPED, ON_MARIADB], SETTING)]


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
    ]
