"""Isolated tasks. A child process imports this module to find them."""

import asyncio
import ctypes
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager
from contextvars import ContextVar
from datetime import date
from pathlib import Path

import structlog
from pydantic import BaseModel

from asyncqueue import Depends, Fail, Limit, Retry, Snooze, current_job
from asyncqueue.api.context import running_job
from tests.support import Ledger, app_from_env

ONCE = Retry(attempts=1)
ledger = Ledger()


@asynccontextmanager
async def lifespan():
    ledger.append("entered")
    yield {"pid": os.getpid()}
    ledger.append("left")


app = app_from_env(lifespan=lifespan)


class Page(BaseModel):
    number: int
    day: date


class ApiError(Exception):
    """It can't be pickled: its arguments differ from those it passes on, and it holds a lock."""

    def __init__(self, status, *, body):
        super().__init__(f"status {status}")
        self.status, self.lock = status, threading.Lock()


def hold_the_gil():
    ctypes.PyDLL(None).sleep(3600)


def start_descendants():
    """A child in our process group, and a daemon that has left both the group and the tree."""
    near = subprocess.Popen(["sleep", "600"])
    script = "sleep 600 >/dev/null 2>&1 & echo $!"
    far = subprocess.check_output(["sh", "-c", script], start_new_session=True)
    ledger.append("family", pids=[os.getppid(), os.getpid(), near.pid, int(far)])


@app.task(name="pid", isolate=True)
def pid(seconds: float = 0) -> int:
    time.sleep(seconds)
    return os.getpid()


@app.task(name="turn", isolate=True)
async def turn(page: Page) -> tuple[Page, dict[str, str | int | bool]]:
    job = current_job()
    facts = {"id": job.id, "last": job.last_attempt, "state": job.state["pid"], **job.headers}
    return Page(number=page.number + 1, day=page.day), {**facts, "pid": os.getpid()}


@app.task(name="die", isolate=True, retry=ONCE)
def die(how: str) -> None:
    start_descendants()
    match how:
        case "segfault":
            ctypes.string_at(0)
        case "exit":
            os._exit(3)
        case "sys.exit":
            sys.exit(4)
        case _:
            os.kill(os.getpid(), int(how))
            time.sleep(60)


@app.task(name="hang", isolate=True, retry=ONCE)
def hang() -> None:
    start_descendants()
    hold_the_gil()


@app.task(name="gated", isolate=True, retry=ONCE)
def gated(gate: str) -> int:
    ledger.append("start")
    while not Path(gate).exists():
        time.sleep(0.01)
    return os.getpid()


_leaked = []


@app.task(name="allocate", isolate=True, max_memory="300MB", retry=ONCE)
def allocate(megabytes: int, seconds: float = 0, elsewhere: bool = False) -> int:
    if elsewhere:
        program = f"import time; data = b'x' * {megabytes} * 2**20; time.sleep({seconds})"
        subprocess.run([sys.executable, "-c", program], check=True)
    else:
        _leaked.append(b"x" * megabytes * 2**20)
        time.sleep(seconds)
    return os.getpid()


@app.task(name="raises", isolate=True, retry=Retry(attempts=2, base=0.01, on=ApiError))
def raises(what: str) -> int:
    class Local(LookupError):
        pass

    match what:
        case "api":
            try:
                raise KeyError("the cause")
            except KeyError as error:
                raise ApiError(503, body="busy") from error
        case "local":
            raise Local("from a local class")
        case "fail":
            raise Fail("no use")
        case "group":
            raise ExceptionGroup("tasks", [Fail("no use")])
        case "snooze" if not ledger.count("snoozed"):
            ledger.append("snoozed")
            raise Snooze(0.01)
        case "bad result":
            return "seven"
    return 7


@app.task(name="chatty", isolate=True)
async def chatty(gate: str) -> None:
    logging.getLogger("shop").warning("from %s", "logging", extra={"lock": threading.Lock()})
    structlog.get_logger().info("from structlog", order=7)
    job = current_job()
    assert await job.progress(0.25)
    assert await asyncio.to_thread(job.progress_sync, 0.5, "half")
    while not Path(gate).exists():
        await asyncio.sleep(0.01)


@app.task(name="parent", isolate=True)
async def parent() -> list[int]:
    return [os.getpid(), await (await pid.enqueue()).result()]


@app.task(name="go_between")
async def go_between() -> int:
    return await (await pid.enqueue()).result()


@app.task(name="grandparent", isolate=True)
def grandparent() -> list[int]:
    return [os.getpid(), go_between.enqueue_sync().result_sync()]


async def get_session():
    yield "real"
    ledger.append("closed")


def get_fake_session():
    return "fake"


@app.task(name="depends", isolate=True)
def depends(session: str = Depends(get_session)) -> str:
    return session


@app.batch(name="halve", size=3, wait=60, isolate=True, retry=ONCE)
def halve(numbers: list[int]) -> list[int | Exception]:
    return [ValueError("odd") if number % 2 else number // 2 for number in numbers]


@app.task(name="light", queue="other")
async def light() -> int:
    return os.getpid()


@app.task(name="freeze", retry=ONCE, timeout=1)
def freeze() -> None:
    ledger.append("start")
    hold_the_gil()


provider = app.limiter("provider", Limit(concurrency=1), lease=3600)


@app.task(name="hog", isolate=True, retry=Retry(attempts=2, base=0))
def hog(how: str) -> None:
    with provider.acquire_sync():
        if current_job().attempt == 1:
            ledger.append("holding")
            os._exit(1) if how == "exit" else hold_the_gil()


@app.task(name="tree", isolate=True)
def tree(child_id: str | None, gate: str) -> None:
    if child_id is not None:
        ledger.append("start")
        while not Path(gate).exists():
            time.sleep(0.01)
        tree.job(child_id).result_sync()


language = ContextVar("language", default="none")


@app.task(name="swap_language", isolate=True)
def swap_language() -> str:
    seen = language.get()
    language.set("fr")
    return seen


class LedgerWriter:
    async def flush(self):
        ledger.append("flushed")


@app.task(name="write", isolate=True)
def write() -> None:
    running_job(current_job()).writers["ledger"] = LedgerWriter()


@app.task(name="post", isolate=True, retry=Retry(base=0))
def post(url: str) -> str:
    from sqlalchemy import NullPool, create_engine  # only here, since it slows a child's start

    with create_engine(url, poolclass=NullPool).begin() as tx:
        current_job().complete_sync("committed", tx=tx)
    ledger.append("posted")
    os._exit(1)


@app.batch(name="post_all", size=2, isolate=True, retry=Retry(base=0))
async def post_all(urls: list[str]) -> list[str]:
    from sqlalchemy import NullPool
    from sqlalchemy.ext.asyncio import create_async_engine

    async with create_async_engine(urls[0], poolclass=NullPool).begin() as tx:
        await current_job().complete(["committed"] * len(urls), tx=tx)
    ledger.append("posted")
    raise OSError
