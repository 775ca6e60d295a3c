"""What one event loop shares: a store, its batches, and the subscriptions that watch jobs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from asyncqueue.client.batching import Batcher
from asyncqueue.stores.contract.records import NewJob, Signal, StoredJob
from asyncqueue.stores.contract.store import Store

# A read's size isn't known beforehand; this guess keeps batches of bodies to 64.
_BODY_SIZE = 64 << 10


class Session:
    """It closes when its loop shuts down, or once the last holder has left and nobody uses it."""

    def __init__(self, store: Store, forget: Callable[[], object]) -> None:
        self.store = store
        self.adds: Batcher[NewJob, bool] = Batcher(store.add, lambda job: len(job.payload))
        self.reads: Batcher[str, StoredJob | None] = Batcher(
            lambda queue, ids: store.find(queue, ids, bodies=False), lambda _: 0
        )
        self.full_reads: Batcher[str, StoredJob | None] = Batcher(
            lambda queue, ids: store.find(queue, ids, bodies=True), lambda _: _BODY_SIZE
        )
        self._forget = forget
        self._watches: dict[str, _Watch] = {}
        self._users = 0
        self._held = False
        # A loop finalises its asynchronous generators after its tasks have ended, which is the
        # only shutdown hook that asyncio offers. Starting this one registers it.
        self._life = self._live()
        with suppress(StopIteration):
            self._life.asend(None).send(None)

    async def __aenter__(self) -> Session:
        self._users += 1
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._users -= 1
        if self._held and not self._users:
            await self._life.aclose()

    async def hold(self) -> Session:
        """Enter as an owner, such as a worker or `async with app`, whose leaving closes it."""
        self._held = True
        return await self.__aenter__()

    async def release(self) -> None:
        await self.__aexit__()

    @contextmanager
    def watch(self, queue: str, job: str) -> Iterator[asyncio.Event]:
        """An event that is set whenever the job may have changed."""
        watch = self._watches.get(queue)
        if watch is None:
            watch = self._watches[queue] = _Watch(self.store, queue)
        changed = asyncio.Event()
        events = watch.events.setdefault(job, set())
        events.add(changed)
        try:
            yield changed
        finally:
            events.remove(changed)
            if not events:
                del watch.events[job]
            if not watch.events:
                self._watches.pop(queue).stop()

    async def _live(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            self._forget()
            # In a cancelled anyio scope every await fails, and nothing would close the store later.
            await asyncio.shield(self._close())

    async def _close(self) -> None:
        for batcher in (self.adds, self.reads, self.full_reads):
            await batcher.close()
        await self.store.close()


class _Watch:
    def __init__(self, store: Store, queue: str) -> None:
        self.events: dict[str, set[asyncio.Event]] = {}
        self.stop = store.listen(queue, self._hear)

    def _hear(self, signal: Signal, jobs: Sequence[str]) -> None:
        for job in jobs or self.events:
            for event in self.events.get(job, ()):
                event.set()
