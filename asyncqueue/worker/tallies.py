"""Each task's attempts and run time by the minute: counted in memory, and stored now and then."""

from __future__ import annotations

from collections.abc import Container, Iterable
from contextlib import suppress

from asyncqueue.client.batching import batches
from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.records import TaskStats
from asyncqueue.stores.contract.store import Store
from asyncqueue.worker.attempt import Attempt

FLUSH_PERIOD = 10.0


class Tallies:
    """One queue's counts since the last flush."""

    def __init__(self, store: Store, queue: str) -> None:
        self._store = store
        self._queue = queue
        self._counts: dict[tuple[str, int], TaskStats] = {}

    def count(self, settled: Iterable[Attempt], rejected: Container[str], now: int) -> None:
        """Count the outcomes that the store accepted, as the queue's own history does."""
        minute, tally = now // 60_000, None
        for attempt in settled:
            outcome, task = attempt.outcome, attempt.task
            # Anyone can enqueue under any name, so only the app's own tasks get a history.
            if outcome is None or task is None or outcome.id in rejected:
                continue
            if outcome.refund and outcome.verdict != "fail":
                continue
            if tally is None or tally.task != task.name:
                key = task.name, minute
                tally = self._counts.get(key) or self._counts.setdefault(key, TaskStats(*key))
            if outcome.verdict == "complete":
                tally.completed += 1
            elif outcome.verdict == "fail":
                tally.failed += 1
            else:
                tally.retried += 1
            tally.ran += (ran := int(attempt.took * 1e6))
            if ran > tally.longest:
                tally.longest = ran

    async def flush(self) -> None:
        """Counts that can't be stored are dropped, because sending them again might double them."""
        if not self._counts:
            return
        counts, self._counts = self._counts, {}
        with suppress(StoreError):
            for batch in batches(counts.values(), lambda _: 0):
                await self._store.add_task_stats(self._queue, batch)
