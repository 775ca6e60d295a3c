"""The locks that a worker holds, from each claim until its outcome has landed."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic

from asyncqueue.client.batching import batches
from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.store import Store
from asyncqueue.values import checks
from asyncqueue.values.backoff import backoff
from asyncqueue.worker.attempt import Attempt


class Leases:
    def __init__(self, store: Store, queues: Iterable[str], lease: float) -> None:
        self.held: dict[str, dict[Attempt, None]] = {queue: {} for queue in queues}
        """Each queue's attempts, in the order of their claims."""
        self.lease = lease
        self.lease_ms = checks.millis(lease)
        self.refreshed_at = monotonic()
        self._store = store
        self._suspect = asyncio.Event()

    def __bool__(self) -> bool:
        return any(self.held.values())

    def attempts(self) -> list[Attempt]:
        """A snapshot that any thread may take."""
        return [attempt for held in self.held.values() for attempt in held.copy()]

    def check_soon(self) -> None:
        """A lock may have been revoked."""
        self._suspect.set()

    async def run(self) -> None:
        """Refresh every third of the lease, and sooner after a failure."""
        pause, retries = self.lease / 3, backoff()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._suspect.wait()
            self._suspect.clear()
            began = monotonic()
            busy = [queue for queue, held in self.held.items() if held]
            if all(await asyncio.gather(*map(self.refresh, busy))):
                self.refreshed_at = began
                pause, retries = self.lease / 3, backoff()
            else:
                pause = min(next(retries), self.lease / 3)

    async def refresh(self, queue: str) -> bool:
        """Refresh one queue's locks, and cancel the handlers of lost ones. False if it failed."""
        try:
            lost = await self.extend(self._store, queue)
        except StoreError:
            return False
        for attempt in lost:
            attempt.lose_lock()
        return True

    async def extend(self, store: Store, queue: str) -> list[Attempt]:
        """Extend a queue's locks through any store, and return the attempts that lost theirs."""
        locks = {
            (attempt.claimed.id, attempt.token): attempt for attempt in self.held[queue].copy()
        }
        return [
            locks[lock]
            for batch in batches(locks, lambda _: 0)
            for lock in await store.extend(queue, batch, self.lease_ms)
        ]
