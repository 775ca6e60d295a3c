"""What one event loop shares: a store, its batches, and the subscriptions that watch jobs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from asyncqueue.client.batching import Batcher
from asyncqueue.client.watchers import Watchers
from asyncqueue.stores.contract.records import Added, NewJob, StoredJob
from asyncqueue.stores.contract.store import Store

# A caller holds a whole batch of bodies at once, and their size isn't known beforehand. This guess
# keeps a batch to 64.
_BODY_SIZE = 64 << 10


@dataclass(frozen=True, slots=True)
class Read:
    """One way to read a job; see `Store.find`."""

    bodies: bool = False
    results: bool = False
    watch: bool = False


class Part(Protocol):
    async def close(self) -> None: ...


class Session:
    """It closes when its loop shuts down, or once the last holder has left and nobody uses it."""

    def __init__(self, store: Store, forget: Callable[[], object]) -> None:
        self.store = store
        self.adds: Batcher[NewJob, Added] = Batcher(store.add, lambda job: len(job.payload))
        self.watchers = Watchers(store)
        self.parts: dict[object, Part] = {}
        """What other modules keep for each session, under keys of their own. It closes them."""
        self._reads: dict[Read, Batcher[str, StoredJob | None]] = {}
        self._forget = forget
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

    async def read(self, queue: str, job: str, how: Read) -> StoredJob | None:
        """Concurrent reads share a round trip."""
        if how not in self._reads:
            find = partial(self.store.find, bodies=how.bodies, results=how.results, watch=how.watch)
            self._reads[how] = Batcher(find, lambda _: _BODY_SIZE * how.bodies)
        return await self._reads[how].submit(queue, job)

    async def _live(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            self._forget()
            # In a cancelled anyio scope every await fails, and nothing would close the store later.
            await asyncio.shield(self._close())

    async def _close(self) -> None:
        self.watchers.close()
        parts: list[Part] = [*self.parts.values(), self.adds, *self._reads.values()]
        for part in parts:
            await part.close()
        await self.store.close()
