"""Workflows: steps beside DBOS and the last release, and a fan-out beside BullMQ and Celery."""

import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from scripts.benchmarks import driving, environments
from scripts.benchmarks.environments import Contender
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.sections import handlers, plain
from tests.support import Postgres, RedisServer, releases

OURS = replace(environments.OURS, module="asyncqueue_workflows")
DBOS = Contender("dbos", "DBOS", "dbos", ("dbos",), 300)
NODE = replace(environments.NODE, module="bullmq_flows.cjs")
CELERY = replace(handlers.CELERY, module="celery_chord")

WORKFLOWS, LENGTH, CHILDREN = 1000, 10, 2000
RELEASED = f"{OURS.title}, {plain.RELEASED}"


def measure(run):
    contenders = run.enter([OURS, DBOS, NODE, CELERY])
    with Postgres(fsync="on") as postgres:
        run.note_server("PostgreSQL", postgres.sql("SHOW server_version")[0][0].split()[0])
        for round in range(run.rounds):
            for contender in contenders:
                with run.attempt(contender.title):
                    if contender in (OURS, DBOS):
                        _steps(run, contender, "postgres", postgres.create_database())
                    if contender is not DBOS:
                        _fan_out(run, contender)
            if OURS in contenders:
                with run.attempt(OURS.title):
                    _steps_elsewhere(run, round)


def first_report(contender, url, **orders):
    with driving.Workers(contender, url, **orders) as workers:
        return workers.wait_for(1)[0]


def _steps(run, contender, store, url):
    count = run.scaled(contender.jobs if contender is DBOS else WORKFLOWS)
    orders = {"work": "many_workflows", "length": LENGTH, "count": count, "warm_up": 20}
    seconds = first_report(contender, url, threads=True, pool=20, **orders)["seconds"]
    run.record(contender.title, **{store: count * LENGTH / seconds})


def _steps_elsewhere(run, round):
    with tempfile.TemporaryDirectory() as folder:
        environment = releases.unpack(releases.RELEASES[-1], Path(folder))
        released = plain._Code(OURS.name, RELEASED, OURS.module, (), 0, environment)
        for contender in (OURS, released) if round % 2 else (released, OURS):
            with RedisServer() as redis:
                _steps(run, contender, "redis", redis.url)
        _steps(run, OURS, "sqlite", f"sqlite:///{folder}/jobs.db")


def _fan_out(run, contender):
    count = run.scaled(CHILDREN)
    orders = {"work": "fan_out", "count": count, "warm_up": count // 4}
    with RedisServer() as redis:
        run.note_server("Redis", redis.info("server")["redis_version"])
        # Celery's worker can't share a process with the client that waits for it.
        apart = contender is CELERY
        with driving.Workers(contender, redis.url) if apart else nullcontext():
            report = first_report(contender, redis.url, steps=["produce"], **orders)
    run.record(contender.title, fan_out=report["seconds"])


def tables(run):
    stores = {"postgres": "PostgreSQL", "redis": "Redis", "sqlite": "SQLite"}
    steps = "Steps/s, in workflows of 10, 100 at once"
    return [
        grid(run, stores, [OURS.title, RELEASED, DBOS.title], steps),
        grid(run, {"fan_out": "Seconds"}, [OURS.title, NODE.title, CELERY.title], "2,000 children"),
    ]


def targets(run):
    over_released = run.ratio(OURS.title, "redis", RELEASED)
    return [
        Target("Steps / DBOS's", run.ratio(OURS.title, "postgres", DBOS.title), "at least", 10),
        Target("Steps on Redis, over the last release", over_released, "at least", 1),
        Target(
            "BullMQ's fan-out / ours", run.ratio(NODE.title, "fan_out", OURS.title), "at least", 2
        ),
    ]
