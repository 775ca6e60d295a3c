"""Each task's attempts and run time by the minute: counted in memory, and stored now and then."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import groupby
from operator import attrgetter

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
        if rejected:
            settled = [job for job in settled if job.claimed.id not in rejected]
        for task, jobs in groupby(settled, attrgetter("task")):
            if task is not None:  # anyone can enqueue under any name
                key = task.name, now // 60_000
                _add(self._counts.setdefault(key, TaskStats(*key)), jobs)

    async def flush(self) -> None:
        """Counts that can't be stored are dropped, because sending them again might double them."""
        if not self._counts:
            return
        counts, self._counts = self._counts, {}
        with suppress(StoreError):
            for batch in batches(filter(_has_attempts, counts.values()), lambda _: 0):
                await self._store.add_task_stats(self._queue, batch)


def _add(stats: TaskStats, jobs: Iterable[LockedJob]) -> None:
    seconds = []
    for job in jobs:
        outcome = job.outcome
        assert outcome is not None
        if outcome.verdict == "complete":
            stats.completed += 1
        elif outcome.verdict == "fail":
            stats.failed += 1
        elif outcome.refund or outcome.verdict == "cancel":
            continue
        else:
            stats.retried += 1
        seconds.append(job.took or 0)
    stats.ran += int(sum(seconds) * 1e6)
    stats.longest = max(stats.longest, int(max(seconds, default=0) * 1e6))


def _has_attempts(stats: TaskStats) -> bool:
    return bool(stats.completed or stats.failed or stats.retried)
