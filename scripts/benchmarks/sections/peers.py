"""Drain, enqueue, wake-up and cost to Redis, beside other job queues."""

from contextlib import ExitStack
from itertools import product
from statistics import median

from scripts.benchmarks import driving
from scripts.benchmarks.environments import NODE, ON_REDIS, OURS, TASKIQ
from scripts.benchmarks.report import Target, grid, ratio, table
from tests.support import RedisServer

WORKING = {
    "drain100": "Drain at 100, jobs/s",
    "drain10": "Drain at 10, jobs/s",
    "wake": "Wake-up, ms",
    "cpu": "Redis µs/job",
    "jobs": "Jobs drained",
}
ENQUEUEING = {
    "one": "Enqueue one at a time, jobs/s",
    "together": "100 at once, jobs/s",
    "bulk": "In bulk, jobs/s",
    "bytes": "Bytes/waiting job",
}


def measure(run):
    """A shared machine's speed drifts by the second, so like steps run back to back."""
    contenders = run.enter(ON_REDIS)
    steps = [_enqueue, _drain_at_100, _drain_at_10]
    for _ in range(run.rounds):
        for step, contender in [*product(steps, contenders), (_unbatched, OURS)]:
            if contender in contenders:
                with run.attempt(contender.title), RedisServer() as redis:
                    run.note_server("Redis", redis.info("server")["redis_version"])
                    step(run, contender, redis)
        _wake(run, contenders)


def _enqueue(run, contender, redis):
    # Only ours is held to a target for concurrent calls; several peers' pools refuse that many.
    together = [("together", run.scaled(50_000, 100))] * (contender is OURS)
    steps = [("one", run.scaled(200)), ("one", run.scaled(min(contender.jobs, 10_000))), *together]
    _warming, one, *rest = driving.produce(contender, redis.url, *steps)
    run.record(contender.title, one=one, **({"together": rest[0]} if rest else {}))

    # Sized after other work, because Redis allocates statistics for a command on its first use.
    jobs = run.scaled(min(contender.jobs, 30_000), 200)
    driving.fill(contender, redis.url, 200)
    redis.command("FLUSHALL", "SYNC")
    empty = driving.memory_used(redis)
    driving.fill(contender, redis.url, jobs)
    run.record(contender.title, bytes=(driving.memory_used(redis) - empty) / jobs)


def _drain_at_100(run, contender, redis):
    jobs = run.scaled(contender.jobs, 200)
    _warming, bulk = driving.produce(contender, redis.url, ("one", 1), ("bulk", jobs - 1))
    before = driving.cpu_used(redis)
    rate = driving.drain(contender, redis.url, jobs, concurrency=100)
    cpu = (driving.cpu_used(redis) - before) / jobs
    run.record(contender.title, jobs=jobs, bulk=bulk, drain100=rate, cpu=cpu)


def _drain_at_10(run, contender, redis):
    jobs = run.scaled(contender.jobs / 2, 200)
    driving.fill(contender, redis.url, jobs)
    run.record(contender.title, drain10=driving.drain(contender, redis.url, jobs, concurrency=10))


def _wake(run, contenders):
    """Each contender has a Redis and an idle worker throughout, and they take short turns."""
    with ExitStack() as stack:
        sides = {}
        for contender in contenders:
            with run.attempt(contender.title):
                url = stack.enter_context(RedisServer()).url
                # This job's start shows that the worker is up.
                driving.produce(contender, url, ("one", 1))
                workers = stack.enter_context(driving.Workers(contender, url, concurrency=10))
                workers.wait_for(1)
                sides[contender] = url, workers, []
        for _, (contender, (url, workers, lags)) in product(range(3), sides.items()):
            with run.attempt(contender.title):
                lags += driving.lags(contender, url, workers, run.scaled(40, 5))
        for contender, (_, _, lags) in sides.items():
            if lags:
                run.record(contender.title, wake=median(lags))


def _unbatched(run, contender, redis):
    """What a job costs Redis when it shares no round trip, for the estimate."""
    jobs, before = run.scaled(2_000, 200), driving.cpu_used(redis)
    driving.produce(contender, redis.url, ("one", jobs))
    driving.drain(contender, redis.url, jobs, concurrency=1)
    run.record(contender.title, lone_cpu=(driving.cpu_used(redis) - before) / jobs)


def tables(run):
    return [grid(run, WORKING), grid(run, ENQUEUEING)]


def targets(run):
    def against(peer, metric, theirs=None):
        return run.ratio(OURS.title, metric, peer.title, theirs)

    timed = [peer for peer in ON_REDIS if peer is not OURS and run.value(peer.title, "wake")]
    best = min(timed, key=lambda peer: run.value(peer.title, "wake"), default=TASKIQ)
    return [
        Target("Drain at 100 / taskiq's", against(TASKIQ, "drain100"), "at least", 8),
        Target("Drain at 100 / BullMQ's on Node", against(NODE, "drain100"), "at least", 2),
        Target("Drain at 10 / taskiq's", against(TASKIQ, "drain10"), "at least", 5),
        Target("Drain at 10 / BullMQ's on Node", against(NODE, "drain10"), "at least", 1.7),
        Target("Enqueue one at a time / taskiq's", against(TASKIQ, "one"), "at least", 1),
        Target("`enqueue_many` / one at a time", against(OURS, "bulk", "one"), "at least", 8),
        Target("100 at once / one at a time", against(OURS, "together", "one"), "at least", 4),
        Target(f"Wake-up / the best peer's ({best.title})", against(best, "wake"), "at most", 1.1),
        Target("Redis CPU per job / BullMQ's on Node", against(NODE, "cpu"), "at most", 0.5),
        Target("Bytes per waiting job / BullMQ's on Node", against(NODE, "bytes"), "at most", 1.25),
    ]


def estimate(run):
    """How many workers would use up one Redis core."""
    rows = []
    for case, metric, rate in [
        ("No-op jobs from a backlog, in full batches", "cpu", run.value(OURS.title, "drain100")),
        ("1 s jobs in 50 slots, enqueued and claimed one by one", "lone_cpu", 50),
    ]:
        capacity = ratio(1e6, run.value(OURS.title, metric))
        workers = ratio(capacity, rate)
        rows.append([case, capacity, workers and round(workers)])
    return table(["Workload", "Jobs/s per node, estimated", "Workers, estimated"], rows)
