"""A claim beside 100,000 blocked jobs."""

import asyncio

from asyncqueue.values.limits import Limit, Limits
from scripts.benchmarks.report import Target, grid
from scripts.benchmarks.verbs import QUEUE, cost, hand_on
from tests.support import RedisServer

NONE, BLOCKED = "No blocked jobs", "100,000 blocked jobs in 10,000 groups"


def measure(run):
    with run.attempt(BLOCKED), RedisServer() as clear, RedisServer() as crowded:
        run.note_server("Redis", clear.info("server")["redis_version"])
        asyncio.run(_blocked(run, clear, crowded))


async def _blocked(run, clear, crowded):
    groups, claims = run.scaled(10_000), run.scaled(500)
    async with hand_on(clear.url) as none, hand_on(crowded.url) as many:
        for hand in (none, many):
            await hand.store.set_limits(QUEUE, "declared", Limits(group_limit=Limit(concurrency=1)))
        # One job of each group runs, and holds back the other ten.
        await many.add(11 * groups, lambda n: f"blocked-{n % groups}")
        for done in range(0, groups, 100):
            await many.exchange(min(100, groups - done))
        # Each group is set aside once, a batch at a time, by the claim that finds it at its limit.
        while await many.exchange_finds_more():
            pass
        await many.expect(active=groups, waiting=10 * groups)

        for _ in range(run.rounds):
            for row, redis, hand in [(NONE, clear, none), (BLOCKED, crowded, many)]:
                await hand.add(claims, lambda n: f"free-{n}")
                microseconds, locks = await cost(redis, (hand.exchange(1) for _ in range(claims)))
                run.record(row, claim=microseconds)
                for held in locks:
                    await hand.exchange(0, held)


def tables(run):
    return [grid(run, {"claim": "Redis µs/claim"}, [NONE, BLOCKED])]


def targets(run):
    blocked = run.ratio(BLOCKED, "claim", NONE)
    return [Target("Claim beside blocked jobs / with none", blocked, "at most", 2)]
