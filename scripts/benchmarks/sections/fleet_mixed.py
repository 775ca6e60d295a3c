"""A fleet on PostgreSQL whose jobs fail, wait or use features, beside Graphile Worker."""

from scripts.benchmarks import latency
from scripts.benchmarks.environments import GRAPHILE
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.sections import fleet
from scripts.benchmarks.sections.fleet import OURS
from tests.support import Postgres

# With fewer jobs, the backlog would be gone before the delayed ones fell due.
LARGE = fleet.LARGE._replace(jobs=20_000)
PLAIN, FAILING = "Plain jobs", "5% fail once"
PEER_FAILING = f"{GRAPHILE.title}, {FAILING}"
# Each row's variant, and the share of the plain rate that it should reach.
FEATURES = {
    FAILING: ("failing", 0.8),
    "10% are delayed": ("delayed", 0.8),
    "Every job has a key": ("keys", 0.7),
    "1,000 sequences": ("sequences", 0.7),
    "A rate limit that isn't reached": ("rate", 0.7),
    "Steps, in workflows of three": ("workflows", 0.6),
}


def measure(run):
    contenders = run.enter([OURS, GRAPHILE])
    with Postgres(fsync="on") as server, latency.delayed(server, fleet.ROUND_TRIP) as address:
        fleet.note_postgres(run, server)
        for _ in range(run.rounds):
            if OURS in contenders:
                fleet.drain(run, PLAIN, OURS, server, address, LARGE)
                for row, (variant, _) in FEATURES.items():
                    fleet.drain(run, row, OURS, server, address, LARGE, variant=variant)
            if GRAPHILE in contenders:
                fleet.drain(run, PEER_FAILING, GRAPHILE, server, address, LARGE, variant="failing")


def tables(run):
    return [grid(run, {LARGE.metric: "8 x 50 slots, a second"}, corner=fleet.SETTING)]


def targets(run):
    return [
        *(
            Target(f"{row} / plain", run.ratio(row, LARGE.metric, PLAIN), "at least", share)
            for row, (_, share) in FEATURES.items()
        ),
        Target(
            f"{FAILING} / {GRAPHILE.title}'s",
            run.ratio(FAILING, LARGE.metric, PEER_FAILING),
            "at least",
            1,
        ),
    ]
