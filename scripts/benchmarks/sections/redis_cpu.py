"""What Redis spends on jobs that come one by one, at low concurrency, and requeued."""

import asyncio
from itertools import count, product

from asyncqueue.stores.contract.records import Exchange, Failure, Outcome
from scripts.benchmarks import driving
from scripts.benchmarks.environments import NODE, OURS
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.verbs import HOUR, QUEUE, hand_on
from tests.support import RedisServer

COLUMNS = {
    "enqueue": "Redis µs to enqueue a job singly",
    "claim": "To run it at concurrency 1",
    "lone": "Both",
    "drain10": "Drain at 10, jobs/s",
}
OFFSETS = {"Offset 0": 0, "Offset 42": 42}
SLOTS = 10
ERROR = Failure("Busy", "try another worker")


def measure(run):
    contenders = run.enter((OURS, NODE))
    for _ in range(run.rounds):
        for step, contender in product([_one_by_one, _drain_at_10], contenders):
            with run.attempt(contender.title), RedisServer() as redis:
                run.note_server("Redis", redis.info("server")["redis_version"])
                step(run, contender, redis)
        for row, offset in OFFSETS.items():
            with run.attempt(row), RedisServer() as redis:
                run.record(row, cpu=asyncio.run(_requeue_once(redis, run.scaled(10_000), offset)))


def _one_by_one(run, contender, redis):
    jobs, began = run.scaled(5_000, 200), driving.cpu_used(redis)
    driving.produce(contender, redis.url, ("one", jobs))
    enqueued = driving.cpu_used(redis)
    driving.drain(contender, redis.url, jobs, concurrency=1)
    enqueue, claim = (enqueued - began) / jobs, (driving.cpu_used(redis) - enqueued) / jobs
    run.record(contender.title, enqueue=enqueue, claim=claim, lone=enqueue + claim)


def _drain_at_10(run, contender, redis):
    jobs = run.scaled(20_000, 200)
    driving.fill(contender, redis.url, jobs)
    run.record(contender.title, drain10=driving.drain(contender, redis.url, jobs, concurrency=10))


async def _requeue_once(redis, jobs, offset):
    """Redis's microseconds for each job of a backlog in which every first attempt is requeued."""
    async with hand_on(redis.url) as hand:
        await hand.add(jobs)
        began, outcomes = driving.cpu_used(redis), []
        for sequence in count(1):
            request = Exchange("bench", sequence, outcomes, SLOTS, lease=HOUR)
            claimed = (await hand.store.exchange(QUEUE, request)).jobs
            if not claimed:
                break
            outcomes = [
                Outcome(job.id, request.token, "requeue", error=ERROR, offset=offset)
                if job.attempt == 1
                else Outcome(job.id, request.token, "complete", keep=HOUR)
                for job in claimed
            ]
        spent = driving.cpu_used(redis) - began
        await hand.expect(completed=jobs)
    return spent / jobs


def tables(run):
    return [
        grid(run, COLUMNS, [OURS.title, NODE.title]),
        grid(run, {"cpu": "Redis µs for a job that is requeued once"}, list(OFFSETS)),
    ]


def targets(run):
    lone, drain = (run.ratio(OURS.title, metric, NODE.title) for metric in ("lone", "drain10"))
    requeue = run.ratio("Offset 42", "cpu", "Offset 0")
    return [
        Target("Redis CPU for a lone job / BullMQ's on Node", lone, "at most", 0.8),
        Target("Drain at 10 / BullMQ's on Node", drain, "at least", 1.7),
        Target("Redis CPU at offset 42 / at offset 0", requeue, "at most", 1.25),
    ]
