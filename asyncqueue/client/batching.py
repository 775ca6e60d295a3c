"""Batches that form by themselves: whatever arrives during one round trip shares the next."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextvars import Context
from typing import Generic, TypeVar

from asyncqueue.errors import PayloadTooLarge, StoreUnavailable
from asyncqueue.stores.contract.store import BATCH, BATCH_BYTES

T = TypeVar("T")
R = TypeVar("R")


def batches(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Split items into batches that a store accepts."""
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += size(item)
        if len(batch) == BATCH or total >= BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


class Batcher(Generic[T, R]):
    """Keeps one request in flight for each queue. There is no timer, so nobody waits in vain."""

    def __init__(
        self, send: Callable[[str, Sequence[T]], Awaitable[Sequence[R]]], size: Callable[[T], int]
    ) -> None:
        self._send = send
        self._size = size
        self._lines: dict[str, deque[tuple[T, asyncio.Future[R]]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def submit(self, queue: str, item: T) -> R:
        line = self._lines.get(queue)
        if line is not None:
            answer: asyncio.Future[R] = asyncio.get_running_loop().create_future()
            line.append((item, answer))
            return await answer
        line = self._lines[queue] = deque()
        try:
            return (await self._send(queue, (item,)))[0]
        finally:
            if line:
                task = asyncio.create_task(self._drain(queue), context=Context())
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            else:
                del self._lines[queue]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _drain(self, queue: str) -> None:
        line = self._lines[queue]
        batch: list[tuple[T, asyncio.Future[R]]] = []
        try:
            while batch := next(batches(_take(line), lambda entry: self._size(entry[0])), []):
                await self._answer(queue, batch)
        finally:
            del self._lines[queue]
            _refuse([*batch, *line], StoreUnavailable("the connection to the store was closed"))

    async def _answer(self, queue: str, batch: list[tuple[T, asyncio.Future[R]]]) -> None:
        try:
            results = await self._send(queue, [item for item, _ in batch])
        except Exception as error:
            if isinstance(error, PayloadTooLarge) and len(batch) > 1:  # one caller's, not all's
                for entry in batch:
                    await self._answer(queue, [entry])
            else:
                _refuse(batch, error)
        else:
            for (_, answer), result in zip(batch, results, strict=True):
                if not answer.done():
                    answer.set_result(result)


def _take(line: deque[tuple[T, asyncio.Future[R]]]) -> Iterator[tuple[T, asyncio.Future[R]]]:
    while line:
        entry = line.popleft()
        if not entry[1].done():  # its caller may have given up
            yield entry


def _refuse(entries: Iterable[tuple[T, asyncio.Future[R]]], error: Exception) -> None:
    for _, answer in entries:
        if not answer.done():
            answer.set_exception(error)
