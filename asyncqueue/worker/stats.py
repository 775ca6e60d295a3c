"""Each task's attempts and run time by the minute: counted in memory, and stored now and then."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress

from asyncqueue.api.definition import TaskDefinition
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

    def count(self, settled: Iterable[LockedJob], rejected: Collection[str], now: int) -> None:
        """Count the outcomes that the store accepted, as the queue's own stats do."""
        minute, task, stats = now // 60_000, None, self._stats_of(None, 0)
        for job in settled:
            outcome = job.outcome
            if outcome is None or (rejected and outcome.id in rejected):
                continue
            if job.task is not task:
                task = job.task
                stats = self._stats_of(task, minute)
            if outcome.verdict == "complete":
                stats.completed += 1
            elif outcome.verdict == "fail":
                stats.failed += 1
            elif outcome.refund or outcome.verdict == "cancel":
                continue
            else:
                stats.retried += 1
            stats.ran += (ran := int((job.took or 0) * 1e6))
            if ran > stats.longest:
                stats.longest = ran

    def _stats_of(self, task: TaskDefinition | None, minute: int) -> TaskStats:
        if task is None:  # anyone can enqueue under any name, so these counts are thrown away
            return TaskStats("", minute)
        return self._counts.setdefault((task.name, minute), TaskStats(task.name, minute))

    async def flush(self) -> None:
        """Counts that can't be stored are dropped, because sending them again might double them."""
        if not self._counts:
            return
        counts, self._counts = self._counts, {}
        with suppress(StoreError):
            for batch in batches(filter(_has_attempts, counts.values()), lambda _: 0):
                await self._store.add_task_stats(self._queue, batch)


def _has_attempts(stats: TaskStats) -> bool:
    return bool(stats.completed or stats.failed or stats.retried)
