"""A dependency's type is seen, and a caller leaves its parameter out."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import assert_type

import httpx

from asyncqueue import App, Depends, Job

app = App()


class Session: ...


def function() -> Session:
    return Session()


async def coroutine() -> Session:
    return Session()


def generator() -> Iterator[Session]:
    yield Session()


async def async_generator(inner: Session = Depends(generator)) -> AsyncIterator[Session]:
    yield inner


def shared_client() -> httpx.AsyncClient:
    return httpx.AsyncClient()


assert_type(Depends(function), Session)
assert_type(Depends(coroutine), Session)
assert_type(Depends(generator), Session)
assert_type(Depends(async_generator), Session)
assert_type(Depends(contextmanager(generator)), Session)
assert_type(Depends(asynccontextmanager(async_generator)), Session)
assert_type(Depends(Session), Session)
assert_type(Depends(httpx.AsyncClient), httpx.AsyncClient)
assert_type(Depends(shared_client), httpx.AsyncClient)


@app.task
async def archive(order: int, db: Session = Depends(async_generator)) -> int:
    return order


async def main() -> None:
    assert_type(await archive.enqueue(1), Job[int])
    await archive.enqueue()  # type: ignore[call-arg]
    wrong: int = Depends(generator)  # type: ignore[assignment]
    print(wrong)
