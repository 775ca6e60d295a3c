"""Random workflow programs, as trees, and the code that interprets them."""

import asyncio
import functools
import itertools
import random

from asyncqueue import App, JobCancelled, JobFailed
from asyncqueue.workflows import Signal, StepFailed, gather, now, patched, sleep, step

LEAVES = ["step", "step", "same", "flaky", "fail", "sleep", "timer", "signal", "signal", "child"]
LEAVES += ["timed signal", "children", "patch"]
NESTS = ["sequence", "gather", "group", "race", "as_completed", "timeout", "wait_for"]
NESTS += ["semaphore", "finally", "cancel"]
SIGNALS = [Signal[int]("a"), Signal[int]("b")]
CAUGHT = (StepFailed, JobFailed, JobCancelled, TimeoutError)


def generate(rng, depth=3, numbers=None):
    """A tree of [kind, number, seconds, branches]."""
    numbers = numbers or itertools.count()
    seconds = rng.choice([5, rng.randrange(1, 20_000) / 1000])  # some waits end together
    if depth == 0 or (depth < 3 and rng.random() < 0.45):
        return [rng.choice(LEAVES), next(numbers), seconds, []]
    branches = [generate(rng, depth - 1, numbers) for _ in range(rng.choice([2, 2, 3]))]
    return [rng.choice(NESTS), next(numbers), seconds, branches]


@functools.lru_cache(maxsize=1)
def tree_of(seed):
    return generate(random.Random(seed))


app = App("memory://")


@step(name="effect")
async def effect(kind: str, number: int, seen: list[str]) -> int:
    """The simulation stands in for its code. `seen` makes any other past a divergence."""
    raise NotImplementedError


@app.task(name="child", queue="children")
async def child(number: int) -> int:
    raise NotImplementedError


@app.workflow(name="program")
async def program(seed: int) -> list[str]:
    run = Interpreter()
    try:
        await run.evaluate(tree_of(seed))
    finally:
        await effect("end", 0, run.seen)
    return run.seen


class Interpreter:
    def __init__(self):
        self.seen = []
        self.semaphore = asyncio.Semaphore(2)

    def __repr__(self):
        return "<Interpreter>"

    async def evaluate(self, node, catch=True):
        kind, number, seconds, branches = node
        outcome = "cancelled"
        try:
            outcome = await (self.nest if branches else self.leaf)(kind, number, seconds, branches)
        except* CAUGHT as group:
            outcome = type(group.exceptions[0]).__name__
            if not catch:
                raise
        finally:
            self.seen.append(f"{number} {outcome} at {now().timestamp()}")
        return number

    async def leaf(self, kind, number, seconds, _):
        signal = SIGNALS[number % 2]
        match kind:
            case "same":  # calls that only their occurrence tells apart
                return await effect(kind, 0, [])
            case "patch":
                return patched(str(number))
            case "sleep":
                return await sleep(seconds)
            case "timer":
                return await asyncio.sleep(seconds)
            case "signal":
                return await signal.wait()
            case "timed signal":
                return await signal.wait(timeout=seconds)
            case "child":
                await self.alone(number)
                job = await child.options(delay=seconds + 0.007).enqueue(number)
                return await job.result(timeout=10.0005 if number % 2 else None)
            case "children":
                await self.alone(number)
                calls = [child.options(delay=seconds + n / 97).call(number + n) for n in (1, 2, 3)]
                return await gather(calls, limit=number % 3 or None)
        return await effect(kind, number, self.seen[-3:])

    async def alone(self, number):
        """Whether an enqueue or a step ends first is up to the machine, so they never overlap."""
        await asyncio.sleep(0.131 * (number + 1))

    async def nest(self, kind, number, seconds, branches):
        first, *rest = branches
        match kind:
            case "gather":
                return await asyncio.gather(*map(self.evaluate, branches))
            case "group":
                async with asyncio.TaskGroup() as group:
                    for branch in branches:
                        group.create_task(self.evaluate(branch, catch=False))
                return None
            case "race":
                tasks = [asyncio.create_task(self.evaluate(branch)) for branch in branches]
                done, losers = await asyncio.wait(
                    tasks, timeout=seconds * 3, return_when=asyncio.FIRST_COMPLETED
                )
                for task in losers:
                    task.cancel()
                return [task.result() for task in done]
            case "as_completed":
                return [
                    await each for each in asyncio.as_completed([*map(self.evaluate, branches)])
                ]
            case "timeout":
                async with asyncio.timeout(seconds):
                    return [await self.evaluate(branch) for branch in branches]
            case "wait_for":
                return [await asyncio.wait_for(self.evaluate(each), seconds) for each in branches]
            case "semaphore":
                return await asyncio.gather(*map(self.limited, branches))
            case "finally":
                try:
                    return await self.evaluate(first, catch=False)
                finally:
                    for branch in rest:
                        await self.evaluate(branch)
            case "cancel":
                task = asyncio.create_task(self.evaluate(first))
                for branch in rest:
                    await self.evaluate(branch)
                task.cancel()
                await asyncio.wait([task])
                return task.cancelled()
        return [await self.evaluate(branch) for branch in branches]

    async def limited(self, node):
        if node[3]:  # nested holders would wait for each other
            return await self.evaluate(node)
        async with self.semaphore:
            return await self.evaluate(node)
