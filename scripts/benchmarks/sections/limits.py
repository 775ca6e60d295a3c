"""A claim beside 100,000 blocked jobs, and what limits cost a queue that has none."""

import asyncio
from statistics import median

from asyncqueue.values.limits import Limit, Limits
from scripts.benchmarks.report import Target, grid, ratio
from scripts.benchmarks.unlimited import exchange_script
from scripts.benchmarks.verbs import QUEUE, cost, hand_on
from tests.support import RedisServer

NONE, BLOCKED = "No blocked jobs", "100,000 blocked jobs in 10,000 groups"
WHOLE, CUT = "The script as shipped", "With the code for limits cut out"
BATCHES = (1, 50)
CALLS = 10


def measure(run):
    with run.attempt(BLOCKED), RedisServer() as clear, RedisServer() as crowded:
        run.note_server("Redis", clear.info("server")["redis_version"])
        asyncio.run(_blocked(run, clear, crowded))
    with run.attempt(CUT), RedisServer() as redis:
        asyncio.run(_feature(run, redis))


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


async def _feature(run, redis):
    """The difference is small, so the two scripts take many short turns on the same queue."""
    turns = run.scaled(200, 4)
    sides = [WHOLE, CUT]
    async with hand_on(redis.url) as hand:
        held = []

        async def step(batch):
            held[:] = await hand.exchange(batch, held)

        for batch in BATCHES * run.rounds:
            await hand.add(turns * 2 * (CALLS + 1) * batch)
            costs = {WHOLE: [], CUT: []}
            for _ in range(turns):
                sides.reverse()
                for row in sides:
                    with exchange_script(limits=row == WHOLE):
                        await step(batch)  # loads the script
                        microseconds, _ = await cost(redis, (step(batch) for _ in range(CALLS)))
                    costs[row].append(microseconds)
            for row, values in costs.items():
                run.record(row, **{f"batch {batch}": median(values)})
            extra = median(map(ratio, costs[WHOLE], costs[CUT])) - 1
            run.record(WHOLE, **{f"extra {batch}": extra * 100})


def tables(run):
    batches = {f"batch {batch}": f"Redis µs to settle and claim {batch}" for batch in BATCHES}
    return [
        grid(run, {"claim": "Redis µs/claim"}, [NONE, BLOCKED]),
        grid(run, batches, [WHOLE, CUT]),
    ]


def targets(run):
    blocked = run.ratio(BLOCKED, "claim", NONE, "claim")
    return [
        Target("Claim beside blocked jobs / with none", blocked, "at most", 2),
        *(
            Target(f"Unused limits, batch of {n}, %", run.value(WHOLE, f"extra {n}"), "under", 5)
            for n in BATCHES
        ),
    ]
