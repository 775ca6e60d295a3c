"""Each task's attempts and run time by the minute: counted in memory, and stored now and then."""

from __future__ import annotations

from collections.abc import Container, Iterable
from contextlib import suppress

from asyncqueue.client.batching import batches
from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.records import TaskStats
from asyncqueue.stores.contract.store import Store
from asyncqueue.worker.attempt import LockedJob

FLUSH_PERIOD = 10.0


class StatsBuffer:
    """One queue's counts since the last flush."""

    def __init__(self, store: Store, queue: str) -> None:
        self._store = store
        self._queue = queue
        self._counts: dict[tuple[str, int], TaskStats] = {}

    def count(self, settled: Iterable[LockedJob], rejected: Container[str], now: int) -> None:
        """Count the outcomes that the store accepted, as the queue's own stats do."""
        minute, stats = now // 60_000, None
        for job in settled:
            outcome, task = job.outcome, job.task
            # Anyone can enqueue under any name, so only the app's own tasks get stats.
            if outcome is None or task is None or outcome.id in rejected:
                continue
            if outcome.verdict == "cancel" or (outcome.refund and outcome.verdict != "fail"):
                continue
            if stats is None or stats.task != task.name:
                key = task.name, minute
                stats = self._counts.get(key) or self._counts.setdefault(key, TaskStats(*key))
            if outcome.verdict == "complete":
                stats.completed += 1
            elif outcome.verdict == "fail":
                stats.failed += 1
            else:
                stats.retried += 1
            stats.ran += (ran := int((job.took or 0) * 1e6))
            if ran > stats.longest:
                stats.longest = ran

    async def flush(self) -> None:
        """Counts that can't be stored are dropped, because sending them again might double them."""
        if not self._counts:
            return
        counts, self._counts = self._counts, {}
        with suppress(StoreError):
            for batch in batches(counts.values(), lambda _: 0):
                await self._store.add_task_stats(self._queue, batch)
