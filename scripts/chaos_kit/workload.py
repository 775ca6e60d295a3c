"""The app that the workers run. Its handlers write down what they do."""

import asyncio
import ctypes
import json
import os
import resource
import time
import uuid
from pathlib import Path

from asyncqueue import App, Fail, Limit, Retry, current_job
from asyncqueue.api.app import state_of
from asyncqueue.api.context import running_job
from asyncqueue.workflows import Signal, gather, sleep, step
from scripts.chaos_kit import records
from scripts.chaos_kit.records import write
from scripts.chaos_kit.stores import DETOURS

QUEUES = ["a", "b", "limited"]
QUEUE_CONCURRENCY, GROUP_CONCURRENCY, QUEUE_RATE = 4, 2, 40
LIMITER_CONCURRENCY, LIMITER_RATE = 3, 20
PARTS = 3
KEEP = 86_400
_TWICE = Retry(attempts=2)

app = App()
app.queue(
    "limited",
    limit=Limit(concurrency=QUEUE_CONCURRENCY, rate=f"{QUEUE_RATE}/s"),
    group_limit=Limit(concurrency=GROUP_CONCURRENCY),
)
provider = app.limiter(
    "provider",
    Limit(concurrency=LIMITER_CONCURRENCY, rate=f"{LIMITER_RATE}/s"),
    lease=float(os.environ.get("ASYNCQUEUE_LEASE", 15)),
)
approved = Signal[int]("approved")


def _attempt():
    return running_job(current_job())


def _start(*, retries=False):
    attempt = _attempt()
    job, claimed = attempt.claimed.id, attempt.now / 1000
    write(records.Started(job, attempt.token, os.getpid(), claimed, retries))
    return attempt.token


async def _occupy(scopes, seconds):
    token, began = _start(), time.time()
    await asyncio.sleep(seconds)
    ended = time.time()
    for scope in scopes:
        write(records.Occupied(scope, current_job().id, token, began, ended))
    return token


@app.task(name="work", queue="a", keep=KEEP)
async def work(seconds: float = 0, fails: int = 0, doomed: bool = False) -> str:
    retries = current_job().attempt <= fails
    token = _start(retries=retries)
    if seconds:
        await asyncio.sleep(seconds)
    if retries:
        raise ConnectionError("a planned failure")
    if doomed:
        raise Fail("a planned dead letter")
    return token


@app.task(name="limited", queue="limited", keep=KEEP)
async def limited(seconds: float) -> str:
    return await _occupy(["queue", f"group {current_job().group}"], seconds)


@app.task(name="keyed", queue="b", keep=KEEP)
async def keyed(key: str, seconds: float) -> str:
    return await _occupy([f"key {key}"], seconds)


@app.task(name="metered", queue="a", keep=KEEP)
async def metered(seconds: float) -> str:
    token, asked = _start(), time.time()
    async with provider.acquire():
        got = time.time()
        await asyncio.sleep(seconds)
        write(records.Acquired(os.getpid(), asked, got, time.time()))
    return token


def _harm(how):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if how == "crash":
        ctypes.string_at(0)
    while True:
        ctypes.PyDLL(None).sleep(3600)  # which holds the GIL


@app.task(name="poison", queue="a", retry=_TWICE)
async def poison(how: str) -> None:
    _start()
    write(records.Poisoned(current_job().id, os.getpid(), time.time()))
    Path(f"{os.getpid()}.{how}").touch()
    _harm(how)


# No worker serves this queue, so a worker starts a child only when such a job reaches it.
@app.task(name="contained", queue="isolated", retry=_TWICE, isolate=True, timeout=1)
def contained(how: str) -> None:
    _harm(how)


@step
async def effect(name: str) -> str:
    write(records.StepRan(current_job().id, name, _attempt().now / 1000))
    await asyncio.sleep(0.02)
    return uuid.uuid4().hex


async def _durably(name):
    value = await effect(name)
    write(records.StepReturned(current_job().id, name, value, time.time()))


@app.task(name="part", queue="b", keep=KEEP)
async def part(workflow: str, number: int) -> int:
    _start()
    write(records.ChildRan(workflow, number, current_job().id))
    await asyncio.sleep(0.02)
    return int(workflow) * number


@app.workflow(name="flow", queue="a", keep=KEEP)
async def flow() -> list[int]:
    _start(retries=True)  # it suspends, and comes back
    await asyncio.gather(_durably("left"), _durably("right"))
    parts = await gather(part.call(current_job().id, number) for number in range(PARTS))
    await _durably("middle")
    await sleep(0.2)
    approval = await approved.wait()
    await _durably("last")
    return [*parts, approval]


def result_of_flow(number):
    return [*(number * index for index in range(PARTS)), -number]


def _note_outcome(job, outcome, waited, took):
    write(records.Settled(job.id, running_job(job).token, outcome))


state_of(app).observers.append(_note_outcome)


def take_detours():
    """Reach each of a cluster's nodes through this process's own proxy for it."""
    detours = dict(json.loads(os.environ.get(DETOURS, "[]")))
    connect = asyncio.open_connection

    def open_connection(host=None, port=None, **options):
        return connect(host, port and detours.get(int(port), port), **options)

    if detours:
        asyncio.open_connection = open_connection


def break_token_check():
    """Behave as if the store let anyone renew a lock and settle a job, to see the audit fail."""
    store = type(state_of(app).client.backend.open())
    exchange, extend = store.exchange, store.extend

    async def accept_all(self, *args):
        result = await exchange(self, *args)
        result.rejected = type(result.rejected)()
        return result

    async def lose_none(self, *args):
        return type(await extend(self, *args))()

    store.exchange, store.extend = accept_all, lose_none


def main():
    from asyncqueue.cli import main

    take_detours()
    if os.environ.get("ASYNCQUEUE_TEST_BREAK_TOKEN_CHECK"):

        async def lifespan():
            break_token_check()
            yield

        state_of(app).lifespan = lifespan
    main()
