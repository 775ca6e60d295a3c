"""asyncqueue's workflows. One process enqueues the `work` that its orders name, and runs it."""

import asyncio
import gc
import statistics
import time
from collections import deque

import psutil
import uvloop

from asyncqueue import App, Worker, workflows
from asyncqueue.api.app import state_of
from asyncqueue.workflows import Signal, gather, sleep, step
from scripts.benchmarks.contenders.probe import BATCH, ORDERS, peak_memory, report

app = App(ORDERS.url)
never, question = Signal[None]("never"), Signal[int]("question")
answers = asyncio.Queue()
TURNS_TO_RESTART, TURNS_TIMED = 500, 100


@step(name="noop")
async def noop(number: int) -> int:
    return number


@app.task(name="child")
async def child(number: int) -> int:
    return number


@app.workflow(name="sequence")
async def sequence(steps: int, replay: bool = False) -> int:
    total = sum([await noop(number) for number in range(steps)])
    if replay:
        await sleep(3600)
    return total


@app.workflow(name="parent")
async def parent(children: int) -> int:
    return len(await gather(map(child.call, range(children))))


@app.workflow(name="waiter")
async def waiter() -> None:
    await never.wait()


@step(name="answer")
async def answer(turn: int) -> None:
    answers.put_nowait(turn)


@app.workflow(name="entity")
async def entity() -> None:
    for _ in range(TURNS_TO_RESTART):
        await answer(await question.wait())
    await workflows.restart()  # by this name, since the last release also runs this file


async def until(condition):
    while not condition(await app.queue().info()):
        await asyncio.sleep(0.02)


async def many_workflows(size):
    stored = asyncio.Queue()  # an observer hears of an outcome once the store has it
    state_of(app).observers[:] = [lambda job, outcome, *times: stored.put_nowait(outcome)]
    await app.enqueue_many(sequence.call(ORDERS.length) for _ in range(size))
    assert {await stored.get() for _ in range(size)} == {"completed"}


async def fan_out(size):
    job = await parent.enqueue(size)
    assert await job.result() == size
    return job


async def long_history(size):
    """Record every step, and then replay them all."""
    others = (await app.queue().info()).suspended
    job = await sequence.enqueue(size - 1, replay=True)  # the sleep is an entry too
    await until(lambda queue: queue.suspended > others)
    await job.retry()
    await until(lambda queue: queue.suspended > others)
    assert len(await job.steps()) == size
    return job


async def waiting(size):
    for done in range(0, size, BATCH):
        wanted = (await app.queue().info()).suspended + min(BATCH, size - done)
        await app.enqueue_many(waiter.call() for _ in range(min(BATCH, size - done)))
        await until(lambda queue, wanted=wanted: queue.suspended == wanted)


async def conversation(size):
    """Report the median time of the turns before the first restart, and before the last."""
    job, times = await entity.enqueue(), deque(maxlen=TURNS_TIMED)
    for turn in range(1, size + 1):
        began = time.monotonic()
        await question.send(job, turn)
        assert await answers.get() == turn
        times.append(time.monotonic() - began)
        if size > ORDERS.warm_up and turn in (TURNS_TO_RESTART, size):
            gc.collect()
            report(turn=statistics.median(times), resident=psutil.Process().memory_info().rss)
    return job


async def main():
    kinds = many_workflows, fan_out, long_history, waiting, conversation
    work = {each.__name__: each for each in kinds}
    async with Worker(app, concurrency=ORDERS.concurrency, log_jobs=False):
        await work[ORDERS.work](ORDERS.warm_up)
        gc.collect()
        resident, peak, began = psutil.Process().memory_info().rss, peak_memory(), time.monotonic()
        job = await work[ORDERS.work](ORDERS.count)
        seconds = time.monotonic() - began
        gc.collect()
        kept = psutil.Process().memory_info().rss - resident
        peak = peak_memory() - peak
        if job:  # the scripts that remove a large journal must be short too
            await job.delete()
            await app.prune()
        report(seconds=seconds, peak=peak, kept=kept)
        await asyncio.Event().wait()


if __name__ == "__main__":
    gc.freeze()  # as `asyncqueue worker` does
    uvloop.run(main())
