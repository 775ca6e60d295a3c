"""A type checker sees a handler's arguments and result through every way of enqueueing."""

import subprocess
import sys
from pathlib import Path

import pytest

# With warn_unused_ignores, each `type: ignore` asserts that the mistake on its line is caught.
PROGRAM = """
from collections.abc import Awaitable, Callable
from typing import assert_type

from asyncqueue import App, Job, JobContext, Retry, TaskSet


async def middleware(job: JobContext, call_next: Callable[[], Awaitable[object]]) -> object:
    return await call_next()


app = App(middleware=[middleware])


@app.task
async def add(a: int, b: int = 0) -> int:
    return a + b


@TaskSet().task(queue="mail", retry=Retry(attempts=3))
def render(name: str) -> bytes:
    return name.encode()


@app.cron("0 9 * * *")
async def report() -> str:
    return ""


async def main() -> None:
    assert_type(await add(1, 2), int)
    assert_type(render("x"), bytes)
    assert_type(await add.enqueue(1, b=2), Job[int])
    assert_type(await (await add.options(delay=1).enqueue(1)).result(), int)
    assert_type(render.enqueue_sync("x").result_sync(), bytes)
    assert_type(await app.enqueue_many(add.call(n) for n in range(3)), list[Job[int]])
    assert_type(await report.job("id").result(), str)
    await add.enqueue("one")  # type: ignore[arg-type]
    await add.options(priority=1).enqueue()  # type: ignore[call-arg]
    render.enqueue_sync(name=1)  # type: ignore[arg-type]
    add.call(1, c=2)  # type: ignore[call-arg]
    add.options(dealy=1)  # type: ignore[call-arg]
"""


@pytest.mark.slow
def test_mypy_checks_arguments_and_results(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    root = Path(__file__).parents[2]
    check = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", program],
        cwd=root,
        capture_output=True,
        text=True,
    )
    assert check.returncode == 0, check.stdout
