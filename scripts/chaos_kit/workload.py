"""The app that the workers run. Its handlers write down what they do."""

import asyncio
import ctypes
import json
import os
import resource
import time
from pathlib import Path

from asyncqueue import App, Fail, Limit, Retry, current_job
from asyncqueue.api.app import state_of
from asyncqueue.api.context import running_job
from scripts.chaos_kit import records
from scripts.chaos_kit.records import write
from scripts.chaos_kit.stores import DETOURS

QUEUES = ["a", "b", "limited", "ledger"]
QUEUE_CONCURRENCY, GROUP_CONCURRENCY, QUEUE_RATE = 4, 2, 40
LIMITER_CONCURRENCY, LIMITER_RATE = 3, 20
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


def token():
    return running_job(current_job()).token


def claimed_at():
    return running_job(current_job()).jobs[0].claimed_at / 1000


def note_start(*, retries=False):
    job = current_job().id
    write(records.Started(job, token(), os.getpid(), claimed_at(), retries, time.time()))
    return token()


async def _occupy(scopes, seconds):
    lock, began = note_start(), time.time()
    await asyncio.sleep(seconds)
    ended = time.time()
    for scope in scopes:
        write(records.Occupied(scope, current_job().id, lock, began, ended))
    return lock


@app.task(name="work", queue="a", keep=KEEP)
async def work(seconds: float = 0, fails: int = 0, doomed: bool = False) -> str:
    retries = current_job().attempt <= fails
    lock = note_start(retries=retries)
    if seconds:
        await asyncio.sleep(seconds)
    if retries:
        raise ConnectionError("a planned failure")
    if doomed:
        raise Fail("a planned dead letter")
    return lock


@app.task(name="limited", queue="limited", keep=KEEP)
async def limited(seconds: float) -> str:
    return await _occupy(["queue", f"group {current_job().group}"], seconds)


@app.task(name="keyed", queue="b", keep=KEEP)
async def keyed(key: str, seconds: float) -> str:
    return await _occupy([f"key {key}"], seconds)


@app.task(name="metered", queue="a", keep=KEEP)
async def metered(seconds: float) -> str:
    lock, asked = note_start(), time.time()
    async with provider.acquire():
        got = time.time()
        await asyncio.sleep(seconds)
        write(records.Acquired(os.getpid(), asked, got, time.time()))
    return lock


def _harm(how):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if how == "crash":
        ctypes.string_at(0)
    while True:
        ctypes.PyDLL(None).sleep(3600)  # which holds the GIL


@app.task(name="poison", queue="a", retry=_TWICE)
async def poison(how: str) -> None:
    note_start()
    write(records.Poisoned(current_job().id, os.getpid(), time.time()))
    Path(f"{os.getpid()}.{how}").touch()
    _harm(how)


# No worker serves this queue, so a worker starts a child only when such a job reaches it.
@app.task(name="contained", queue="isolated", retry=_TWICE, isolate=True, timeout=1)
def contained(how: str) -> None:
    _harm(how)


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
