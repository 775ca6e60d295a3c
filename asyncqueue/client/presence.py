"""What a worker tells the store about itself, on each queue that it serves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import methodcaller

from pydantic import BaseModel, ValidationError

from asyncqueue.client.client import Client
from asyncqueue.stores.contract.records import StoredWorker
from asyncqueue.values import checks
from asyncqueue.values.model import WorkerInfo

_NAMES_LISTED = 8


class WorkerMetadata(BaseModel, frozen=True, defer_build=True):
    host: str = "?"
    pid: int = 0
    queues: tuple[str, ...] = ()
    """All of them in the worker's first queue; elsewhere, perhaps only some. See `for_queue`."""
    queue_count: int = 0
    concurrency: int = 0
    started_at: int = 0
    limited: bool = False
    """Its code declares limits for this queue."""
    crons: str = ""
    """Digests, with spaces between: of all the schedules that its code declares for this queue,
    and of each one's id."""
    stuck_waits: tuple[str, ...] = ()

    @property
    def is_abridged(self) -> bool:
        return 0 < len(self.queues) < self.queue_count

    def for_queue(self, queue: str) -> WorkerMetadata:
        """What to send to one queue. Sending every name to every queue would be quadratic."""
        if queue == self.queues[0]:
            return self
        names = tuple(dict.fromkeys([*self.queues[:_NAMES_LISTED], queue]))
        return self.model_copy(update={"queues": names})

    @classmethod
    def of(cls, worker: StoredWorker) -> WorkerMetadata:
        try:
            return cls.model_validate_json(worker.info)
        except ValidationError:
            return cls()

    def describe(self, worker: StoredWorker) -> WorkerInfo:
        return WorkerInfo(
            id=worker.id,
            host=self.host,
            pid=self.pid,
            queues=self.queues,
            concurrency=self.concurrency,
            started_at=checks.to_datetime(self.started_at),
            seen_at=checks.to_datetime(worker.seen_at),
            stuck_waits=self.stuck_waits,
        )


async def describe_workers(
    client: Client, workers: Sequence[StoredWorker]
) -> tuple[WorkerInfo, ...]:
    """A queue's live workers, each with all the queues that it serves."""
    found = [WorkerMetadata.of(worker) for worker in workers]
    whole: dict[str, tuple[str, ...]] = {}
    for home in {metadata.queues[0] for metadata in found if metadata.is_abridged}:
        state = await client.ask(methodcaller("inspect", home))
        whole.update((worker.id, WorkerMetadata.of(worker).queues) for worker in state.workers)
    return tuple(
        replace(
            metadata.describe(worker),
            queues=max(whole.get(worker.id, ()), metadata.queues, key=len),
        )
        for worker, metadata in zip(workers, found, strict=True)
    )
