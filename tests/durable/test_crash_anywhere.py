"""Random workflows, whose worker dies after each write in turn, against a model of their result.

The store is the real one in memory. A worker that has died has no more effect on it.
"""

import asyncio
import inspect
import itertools
import random
from collections import Counter

import pytest

from asyncqueue import App, JobFailed, Retry, StoreError, Worker, current_job
from asyncqueue.api.app import state_of
from asyncqueue.stores.contract.records import ExchangeResult
from asyncqueue.testing.clock import VirtualBackend
from asyncqueue.workflows import Signal, StepFailed, gather, sleep, step

SEEDS = [1, 4]
LEAVES = [
    "step",
    "step",
    "ticket",
    "flaky",
    "fail",
    "sleep",
    "signal",
    "timeout",
    "child",
    "gather",
]
WRITES = {"append", "add", "add_callbacks", "acknowledge", "change", "exchange"}
HOUR = 3_600_000


def program(rng, numbers, depth):
    """A tree of [kind, number, branches]."""
    if depth == 0 or (depth < 3 and rng.random() < 0.45):
        return [rng.choice(LEAVES), next(numbers), []]
    kind = rng.choice(["sequence", "sequence", "concurrent", "concurrent", "group", "workflow"])
    return [kind, next(numbers), [program(rng, numbers, depth - 1) for _ in range(2)]]


def model(node):
    kind, number, branches = node
    if branches:
        return [model(branch) for branch in branches]
    return {
        "fail": "StepFailed",
        "timeout": "TimeoutError",
        "sleep": None,
        "gather": [number, "JobFailed", number + 1],
    }.get(kind, number)


class Mortal:
    """Passes verbs on to a store, until its backend's worker has died."""

    def __init__(self, store, backend):
        self._store, self._backend = store, backend

    def __getattr__(self, name):
        verb, backend = getattr(self._store, name), self._backend
        if name == "close" or not inspect.iscoroutinefunction(verb):
            return verb

        async def call(*args, **kwargs):
            async with backend.one_at_a_time:
                if backend.dead and name == "exchange":
                    return ExchangeResult(backend.now)
                if backend.dead:
                    raise StoreError("dead")
                answer = await verb(*args, **kwargs)
                if name in WRITES and (name != "exchange" or args[1].outcomes):
                    backend.writes_left -= 1
                    backend.dead = backend.writes_left == 0
                return answer

        return call


class MortalBackend(VirtualBackend):
    dead, writes_left = False, -1

    def open(self):
        self.one_at_a_time = asyncio.Lock()
        return Mortal(super().open(), self)


class Trial:
    def __init__(self):
        self.app = app = App("memory://")
        self.tickets, self.ran = itertools.count(), []
        trial = self

        @step(name="work", retry=Retry(attempts=3, jitter=False))
        async def work(kind: str, number: int) -> int:
            trial.ran.append((current_job().id, f'{{"kind":"{kind}","number":{number}}}'))
            for _ in range(trial.rng.randrange(30)):  # the timing differs from run to run
                await asyncio.sleep(0)
            if kind == "fail" or (kind == "flaky" and current_job().attempt == 1):
                raise ValueError
            return number

        @step(name="ticket")
        async def ticket() -> int:
            return next(trial.tickets)

        @step(name="witness")
        async def witness(seen: list[int]) -> None:
            """Diverges unless every replay has seen the same things in the same order."""

        @app.task(name="child", queue="children", keep=0, retry=Retry(on=()))
        async def child(number: int) -> int:
            assert number >= 0
            return number

        async def evaluate(node, seen):
            try:
                return await perform(*node, seen)
            except (StepFailed, TimeoutError) as error:
                return type(error).__name__
            finally:
                seen.append(node[1])

        async def perform(kind, number, branches, seen):
            match kind:
                case "sequence":
                    return [await evaluate(branch, seen) for branch in branches]
                case "concurrent":
                    return await asyncio.gather(*(evaluate(branch, seen) for branch in branches))
                case "group":
                    async with asyncio.TaskGroup() as group:
                        tasks = [group.create_task(evaluate(each, seen)) for each in branches]
                    return [task.result() for task in tasks]
                case "workflow":
                    return await (await flow.enqueue(["sequence", number, branches])).result()
                case "ticket":
                    await witness([number, await ticket()])
                    return number
                case "sleep":
                    return await sleep(number + 1)
                case "signal":
                    signal = Signal[int](f"signal-{number}")
                    await signal.send(flow.job(current_job().id), number)
                    return await signal.wait()
                case "timeout":
                    return await Signal[int]("never").wait(timeout=5)
                case "child":
                    return await (await child.enqueue(number)).result()
                case "gather":
                    calls = map(child.call, [number, -1, number + 1])
                    results = await gather(calls, limit=number % 3 or None, return_exceptions=True)
                    return ["JobFailed" if isinstance(r, JobFailed) else r for r in results]
            return await work(kind, number)

        @app.workflow(name="flow")
        async def flow(node: list) -> list:
            seen = []
            result = await evaluate(node, seen)
            await witness(seen)
            await sleep(1, name="last")
            return result

        self.flow = flow

    async def run(self, tree, writes):
        """Kill the first worker to make the given write. False if there are fewer than that."""
        client, self.rng = state_of(self.app).client, random.Random(writes)
        backend = MortalBackend(client.options, 0)
        client.retarget(backend)
        state_of(self.app).workflows.clock = backend
        self.ran.clear()
        async with self.app:
            job = await self.flow.enqueue(tree)
            recorded, left = None, writes
            for _ in range(60):
                backend.writes_left = left
                await self._work(backend)
                left, backend.writes_left = backend.writes_left, -1
                if backend.dead:
                    backend.dead, left = False, -1
                    recorded = await self._recorded(backend)
                    self.ran.clear()
                await self.app.queue("children").prune()
                if (await job.info()).finished:
                    break
                backend.advance(HOUR // 100)
            assert await job.result(0) == model(tree)
        assert not set(self.ran) & (recorded or set()), "a recorded step ran again"
        added = Counter(each.id for each in backend.log)
        assert max(added.values()) == 1, "a child was enqueued twice"
        return recorded is not None

    async def _work(self, backend):
        worker = Worker(self.app, grace=0, log_jobs=False)
        running = asyncio.create_task(worker.run(burst=True))
        while not running.done() and not backend.dead:
            await asyncio.wait([running], timeout=0.002)
        worker.request_stop()
        await running

    async def _recorded(self, backend):
        return {
            (job.id, each.arguments)
            for job in backend.log
            if job.task == "flow"
            for each in await self.flow.job(job.id).steps()
            if each.state in ("completed", "failed")
        }


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
async def test_a_crash_at_any_point_changes_nothing(seed):
    tree, trial = program(random.Random(seed), itertools.count(), 3), Trial()
    writes = 1
    while await trial.run(tree, writes):
        writes += 1
    assert writes > 5
