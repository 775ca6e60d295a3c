"""A handler's arguments and result are seen through every way of enqueueing."""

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


@app.batch(size=8)
async def embed(texts: list[str]) -> list[float]:
    return [0.0 for _ in texts]


@app.batch(size=8)
def parse(texts: list[str]) -> list[int | Exception]:
    return [0 for _ in texts]


@app.batch(size=8)
async def index(texts: list[str]) -> None: ...


async def batches() -> None:
    assert_type(await embed.enqueue("one"), Job[float])
    assert_type(await parse.enqueue("one"), Job[int])
    assert_type(await index.enqueue("one"), Job[None])
    await embed.enqueue(["one"])  # type: ignore[arg-type]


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
