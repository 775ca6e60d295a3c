"""A workflow that restarts every 500 turns: the time of a turn, and memory, early and late."""

from scripts.benchmarks import driving
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.sections.workflows import OURS
from tests.support import RedisServer

TURNS, TURNS_TO_RESTART = 50_000, 500
EARLY_TURN, LATE_TURN = "Turn 500", "Turn 50,000"
_MB = 2**20


def measure(run):
    if not run.enter([OURS]):
        return
    count = max(2, run.scaled(TURNS) // TURNS_TO_RESTART) * TURNS_TO_RESTART
    orders = {"work": "conversation", "count": count, "warm_up": TURNS_TO_RESTART}
    with RedisServer() as redis, driving.Workers(OURS, redis.url, **orders) as workers:
        for number, row in enumerate([EARLY_TURN, LATE_TURN], 1):
            report = workers.wait_for(number)[-1]
            run.record(row, turn=report["turn"] * 1000, resident=report["resident"] / _MB)


def tables(run):
    columns = {"turn": "Signal to step, ms", "resident": "Worker's memory, MB"}
    return [grid(run, columns, [EARLY_TURN, LATE_TURN], "A workflow that restarts every 500 turns")]


def targets(run):
    memory = run.ratio(LATE_TURN, "resident", EARLY_TURN)
    return [
        Target("Turn 50,000 / turn 500", run.ratio(LATE_TURN, "turn", EARLY_TURN), "at most", 1.5),
        Target("Memory at turn 50,000 / at 500", memory, "at most", 1.1),
    ]
