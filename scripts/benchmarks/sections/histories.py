"""Large workflows, and many that wait: what each child, step and waiting workflow costs."""

import time

import psutil

from scripts.benchmarks import driving
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.sections.workflows import OURS, first_report
from tests.support import RedisServer

SIZES = {"fan_out": ("children", 10_000, 100_000), "long_history": ("steps", 1000, 10_000)}
WAITING = 100_000
FEW_WAITING, MANY_WAITING = "1,000 waiting", "100,000 waiting"
_IDLE_TIME = 6
_MB = 2**20


def measure(run):
    if run.enter([OURS]):
        for measurement in (_growth, _waiting):  # these take too long to repeat
            with run.attempt(OURS.title):
                measurement(run)


def _growth(run):
    for work, (unit, *sizes) in SIZES.items():
        for size in sizes:
            count = run.scaled(size)
            with RedisServer(slowlog_log_slower_than=1000, slowlog_max_len=100_000) as redis:
                report = first_report(OURS, redis.url, work=work, count=count, warm_up=20)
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


def _rows(work):
    unit, *sizes = SIZES[work]
    return [f"{size:,} {unit}" for size in sizes]


def tables(run):
    growth = {
        "seconds": "Seconds",
        "time_each": "Microseconds each",
        "memory_each": "Worker's peak, bytes each",
        "longest": "Longest script, ms",
    }
    waiting = {"kept": "Worker's growth, MB", "cpu": "Idle CPU, %", "scripts": "Idle scripts/s"}
    return [
        grid(run, growth, [*_rows("fan_out"), *_rows("long_history")], "One workflow, on Redis"),
        grid(run, waiting, [FEW_WAITING, MANY_WAITING]),
    ]


def targets(run):
    found = []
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
