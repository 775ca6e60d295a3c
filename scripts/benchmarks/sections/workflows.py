"""Workflows: steps beside DBOS, a fan-out beside BullMQ and Celery, growth, and waiting."""

import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import psutil

from scripts.benchmarks import driving, environments
from scripts.benchmarks.environments import Contender
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.sections import handlers, plain
from tests.support import Postgres, RedisServer, releases

OURS = replace(environments.OURS, module="asyncqueue_workflows")
DBOS = Contender("dbos", "DBOS", "dbos", ("dbos",), 300)
NODE = replace(environments.NODE, module="bullmq_flows.cjs")
CELERY = replace(handlers.CELERY, module="celery_chord")

WORKFLOWS, LENGTH, CHILDREN, WAITING = 1000, 10, 2000, 100_000
SIZES = {"fan_out": ("children", 10_000, 100_000), "long_history": ("steps", 1000, 10_000)}
FEW_WAITING, MANY_WAITING = "1,000 waiting", "100,000 waiting"
RELEASED = f"{OURS.title}, {plain.RELEASED}"
TURNS, TURNS_TO_RESTART = 50_000, 500
EARLY_TURN, LATE_TURN = "Turn 500", "Turn 50,000"
_IDLE_TIME = 6
_MB = 2**20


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
    if OURS in contenders:  # these take too long to repeat
        for measurement in (_growth, _waiting, _conversation):
            with run.attempt(OURS.title):
                measurement(run)


def _report(contender, url, **orders):
    with driving.Workers(contender, url, **orders) as workers:
        return workers.wait_for(1)[0]


def _steps(run, contender, store, url):
    count = run.scaled(contender.jobs if contender is DBOS else WORKFLOWS)
    orders = {"work": "many_workflows", "length": LENGTH, "count": count, "warm_up": 20}
    seconds = _report(contender, url, threads=True, pool=20, **orders)["seconds"]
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
            report = _report(contender, redis.url, steps=["produce"], **orders)
    run.record(contender.title, fan_out=report["seconds"])


def _growth(run):
    for work, (unit, *sizes) in SIZES.items():
        for size in sizes:
            count = run.scaled(size)
            with RedisServer(slowlog_log_slower_than=1000, slowlog_max_len=100_000) as redis:
                report = _report(OURS, redis.url, work=work, count=count, warm_up=20)
                with redis.client() as client:
                    slow = [entry["duration"] for entry in client.slowlog_get(100_000)]
            run.record(
                f"{size:,} {unit}",
                seconds=report["seconds"],
                time_each=report["seconds"] / count * 1e6,
                memory_each=report["peak"] / count,
                longest=max(slow, default=1000) / 1000,
            )


def _waiting(run):
    for row, size in [(FEW_WAITING, 1000), (MANY_WAITING, WAITING)]:
        orders = {"work": "waiting", "count": run.scaled(size), "warm_up": run.scaled(1000)}
        with RedisServer() as redis, driving.Workers(OURS, redis.url, **orders) as workers:
            [report] = workers.wait_for(1)
            process = psutil.Process(workers.processes[0].pid)
            process.cpu_percent()
            before, _ = driving.command_stats(redis, "evalsha", "eval")
            time.sleep(idle := max(0.5, _IDLE_TIME * min(1, run.scale)))
            after, _ = driving.command_stats(redis, "evalsha", "eval")
            run.record(
                row,
                kept=report["kept"] / _MB,
                cpu=process.cpu_percent(),
                scripts=(after - before) / idle,
            )


def _conversation(run):
    count = max(2, run.scaled(TURNS) // TURNS_TO_RESTART) * TURNS_TO_RESTART
    orders = {"work": "conversation", "count": count, "warm_up": TURNS_TO_RESTART}
    with RedisServer() as redis, driving.Workers(OURS, redis.url, **orders) as workers:
        for number, row in enumerate([EARLY_TURN, LATE_TURN], 1):
            report = workers.wait_for(number)[-1]
            run.record(row, turn=report["turn"] * 1000, resident=report["resident"] / _MB)


def _rows(work):
    unit, *sizes = SIZES[work]
    return [f"{size:,} {unit}" for size in sizes]


def tables(run):
    steps = {"postgres": "PostgreSQL", "redis": "Redis", "sqlite": "SQLite"}
    growth = {
        "seconds": "Seconds",
        "time_each": "Microseconds each",
        "memory_each": "Worker's peak, bytes each",
        "longest": "Longest script, ms",
    }
    waiting = {"kept": "Worker's growth, MB", "cpu": "Idle CPU, %", "scripts": "Idle scripts/s"}
    turns = {"turn": "Signal to step, ms", "resident": "Worker's memory, MB"}
    return [
        grid(
            run,
            steps,
            [OURS.title, RELEASED, DBOS.title],
            "Steps/s, in workflows of 10, 100 at once",
        ),
        grid(run, {"fan_out": "Seconds"}, [OURS.title, NODE.title, CELERY.title], "2,000 children"),
        grid(run, growth, [*_rows("fan_out"), *_rows("long_history")], "One workflow, on Redis"),
        grid(run, waiting, [FEW_WAITING, MANY_WAITING]),
        grid(run, turns, [EARLY_TURN, LATE_TURN], "A workflow that restarts every 500 turns"),
    ]


def targets(run):
    found = [
        Target("Steps / DBOS's", run.ratio(OURS.title, "postgres", DBOS.title), "at least", 10),
        Target(
            "BullMQ's fan-out / ours", run.ratio(NODE.title, "fan_out", OURS.title), "at least", 2
        ),
        Target(
            "Steps on Redis, over the last release",
            run.ratio(OURS.title, "redis", RELEASED),
            "at least",
            1,
        ),
        Target("Turn 50,000 / turn 500", run.ratio(LATE_TURN, "turn", EARLY_TURN), "at most", 1.5),
        Target(
            "Memory at turn 50,000 / at 500",
            run.ratio(LATE_TURN, "resident", EARLY_TURN),
            "at most",
            1.1,
        ),
    ]
    for few, many in map(_rows, SIZES):
        found += [
            Target(f"Time each, {many} / {few}", run.ratio(many, "time_each", few), "at most", 1.3),
            Target(
                f"Memory each, {many} / {few}", run.ratio(many, "memory_each", few), "at most", 1.3
            ),
            Target(f"Longest script with {many}, ms", run.value(many, "longest"), "under", 50),
        ]
    return [
        *found,
        Target(f"Worker's growth, {MANY_WAITING}, MB", run.value(MANY_WAITING, "kept"), "under", 5),
        Target(f"Idle scripts/s, {MANY_WAITING}", run.value(MANY_WAITING, "scripts"), "under", 1),
    ]
