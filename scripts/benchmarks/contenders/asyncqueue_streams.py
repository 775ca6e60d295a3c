"""asyncqueue's streams. A producer's one step names the routine, which reports its figures."""

import asyncio
import random
import statistics
import sys
import time

import psutil

from asyncqueue import App, Stream
from scripts.benchmarks.contenders.probe import GAP, ORDERS, main, report

TOKEN = "sixteen letters."

app = App(ORDERS.url)
tokens = Stream[str]("tokens")
times = Stream[float]("times")


@app.task(name="note_start")
async def note_start(due: float) -> float:
    return time.monotonic() - due


@app.task(name="tick")
async def tick(count: int) -> None:
    async for _ in _trickle(count):
        await times.write(time.monotonic())


@app.task(name="pour")
async def pour(count: int) -> float:
    """Items a second, until the last is stored. A reader may connect after the first."""
    await tokens.write(TOKEN)
    await asyncio.sleep(0.2)
    began = time.monotonic()
    for _ in range(count):
        await tokens.write(TOKEN)
    await tokens.flush()
    return count / (time.monotonic() - began)


@app.task(name="pour_for_ever")
async def pour_for_ever(count: int) -> list[int]:
    """The worker's memory after each tenth of the items."""
    recent, memory = Stream[str]("recent", keep_last=1000), []
    for _ in range(10):
        for _ in range(count // 10):
            await recent.write(TOKEN)
        await recent.flush()
        memory.append(psutil.Process().memory_info().rss)
    return memory


async def _trickle(count):
    gaps = random.Random(0)
    for _ in range(count):
        await asyncio.sleep(GAP * gaps.uniform(0.5, 1.5))
        yield


async def lags(count):
    await (await note_start.enqueue(0)).result()  # the worker is up
    jobs = [await note_start.enqueue(time.monotonic()) async for _ in _trickle(count)]
    wake = statistics.median([await job.result() for job in jobs])
    job = await tick.enqueue(count)
    lag = statistics.median([time.monotonic() - event.value async for event in times.read(job)])
    return {"wake": wake * 1000, "lag": lag * 1000}


async def rates(count):
    job = await pour.enqueue(count)
    rate = await job.result()
    if (stored := sum([1 async for _ in tokens.read(job)])) != count + 1:
        raise RuntimeError(f"{count + 1:,} items were written, and {stored:,} read")
    await job.delete()
    job = await pour.enqueue(count)
    stalled = tokens.read(job)
    await anext(stalled)
    figures = {"rate": rate, "stalled": await job.result()}
    await stalled.aclose()
    await job.delete()
    return figures


async def idle(count):
    async def follow(job):
        await anext(tokens.read(job))

    def connections():
        return len(psutil.Process().net_connections())

    jobs = await app.enqueue_many(pour.options(delay=3600).call(0) for _ in range(count))
    readers = [asyncio.create_task(follow(job)) for job in jobs]
    await asyncio.sleep(2)
    began, used = time.monotonic(), time.process_time()
    await asyncio.sleep(ORDERS.watch)
    share = (time.process_time() - used) / (time.monotonic() - began)
    if any(reader.done() for reader in readers):
        raise RuntimeError("a reader has stopped")
    figures = {"cpu": 100 * share, "connections": connections()}
    for reader in readers:
        reader.cancel()
    await asyncio.wait(readers)
    return figures


async def memory(count):
    job = await pour_for_ever.enqueue(count)
    first, *_, last = await job.result()
    return {"early": first / 2**20, "late": last / 2**20, "job": job.id}


async def producer():
    [(routine, count)] = ORDERS.steps
    routines = {each.__name__: each for each in (lags, rates, idle, memory)}
    async with app:
        report(**await routines[routine](count))


if __name__ == "__main__":
    command = [sys.executable, "-m", "asyncqueue", "worker", f"{__spec__.name}:app"]
    main(producer, [*command, *ORDERS.flags])
