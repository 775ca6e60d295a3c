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
from asyncqueue.worker.attempt import LockedJob


class Leases:
    def __init__(self, store: Store, queues: Iterable[str], lease: float) -> None:
        self.locked: dict[str, dict[LockedJob, None]] = {queue: {} for queue in queues}
        """Each queue's jobs, in the order of their claims, with those whose locks are revoked."""
        self.lease = lease
        self.lease_ms = checks.millis(lease)
        self.refreshed_at = monotonic()
        self._store = store
        self._check_now = asyncio.Event()

    def __bool__(self) -> bool:
        return any(self.locked.values())

    def jobs(self) -> list[LockedJob]:
        """A snapshot that any thread may take."""
        return [job for jobs in self.locked.values() for job in jobs.copy()]

    def check_soon(self) -> None:
        """A lock may have been revoked."""
        self._check_now.set()

    async def run(self) -> None:
        """Refresh every third of the lease, and sooner after a failure."""
        pause, retries = self.lease / 3, backoff()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._check_now.wait()
            self._check_now.clear()
            began = monotonic()
            busy = [queue for queue, jobs in self.locked.items() if jobs]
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
        for job in lost:
            job.lose_lock()
        return True

    async def extend(self, store: Store, queue: str) -> list[LockedJob]:
        """Extend a queue's locks through any store, and return the jobs that lost theirs."""
        locks = {(job.claimed.id, job.token): job for job in self.locked[queue].copy()}
        return [
            locks[lock]
            for batch in batches(locks, lambda _: 0)
            for lock in await store.extend(queue, batch, self.lease_ms)
        ]
