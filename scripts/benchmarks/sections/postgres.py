"""Drain on PostgreSQL, beside Graphile Worker, PgQueuer and Procrastinate."""

from scripts.benchmarks import driving
from scripts.benchmarks.environments import GRAPHILE, ON_POSTGRES, OURS, PGQUEUER, PROCRASTINATE
from scripts.benchmarks.report import Target, grid
from tests.support import Postgres


def measure(run):
    contenders = run.enter(ON_POSTGRES)
    with Postgres(fsync="on") as server:
        run.note_server("PostgreSQL", server.sql("SHOW server_version")[0][0].split()[0])
        for _ in range(run.rounds):
            for contender in contenders:
                with run.attempt(contender.title):
                    _drain(run, contender, server)


def _drain(run, contender, server):
    jobs, url = run.scaled(contender.jobs, 200), server.create_database()
    database = url.rpartition("/")[2]
    try:
        driving.fill(contender, url, jobs)
        # Nobody should be judged on a plan made for empty tables.
        server.sql("ANALYZE", database=database)
        run.record(contender.title, jobs=jobs, drain=driving.drain(contender, url, jobs))
    finally:
        server.sql(f"DROP DATABASE {database} WITH (FORCE)")


def tables(run):
    return [grid(run, {"drain": "Drain at 100, jobs/s", "jobs": "Jobs drained"})]


def targets(run):
    return [
        Target(f"Drain / {p.title}'s", run.ratio(OURS.title, "drain", p.title), "at least", bound)
        for p, bound in [(GRAPHILE, 0.6), (PGQUEUER, 1), (PROCRASTINATE, 5)]
    ]
