"""What a worker tells the store about itself, on each queue that it serves."""

from __future__ import annotations

from pydantic import BaseModel, ValidationError

from asyncqueue.stores.contract.records import StoredWorker
from asyncqueue.values import checks
from asyncqueue.values.model import WorkerInfo


class WorkerMetadata(BaseModel, frozen=True, defer_build=True):
    host: str = "?"
    pid: int = 0
    queues: tuple[str, ...] = ()
    concurrency: int = 0
    started_at: int = 0
    limited: bool = False
    """Its code declares limits for this queue."""
    crons: str = ""
    """Digests, with spaces between: of all the schedules that its code declares for this queue,
    and of each one's id."""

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
        )
