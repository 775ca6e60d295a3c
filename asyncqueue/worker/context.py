"""What the parts of a running worker share."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from asyncqueue.api.app import App
from asyncqueue.client import Client
from asyncqueue.client.presence import WorkerMetadata
from asyncqueue.errors import StoreError
from asyncqueue.logs import log
from asyncqueue.stores.contract.store import Store
from asyncqueue.worker.executors import Executors
from asyncqueue.worker.leases import Leases
from asyncqueue.worker.loans import Loans
from asyncqueue.worker.polling import PollPolicy
from asyncqueue.worker.settings import Settings
from asyncqueue.worker.slots import SlotAllocator
from asyncqueue.worker.suspects import Suspects

_REMINDER = 30.0


class Outage:
    """Tells of an absent store once, not once for each queue and try."""

    def __init__(self) -> None:
        self._queues: set[str] = set()
        self._told_at = 0.0

    def began(self, queue: str, error: StoreError) -> None:
        if not self._queues or monotonic() - self._told_at > _REMINDER:
            self._told_at = monotonic()
            log.warning("store unavailable", error=str(error), action="waiting for it")
        self._queues.add(queue)

    def ended(self, queue: str) -> None:
        self._queues.discard(queue)
        if not self._queues:
            log.info("store available")


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkerContext:
    worker: str
    app: App
    client: Client
    store: Store
    settings: Settings
    metadata: WorkerMetadata
    burst: bool
    state: Any
    supervisor: asyncio.Task[Any]
    allocator: SlotAllocator
    leases: Leases
    executors: Executors
    loans: Loans
    suspects: Suspects
    polling: PollPolicy
    batch_queues: frozenset[str]
    """The queues that the app's batch tasks name."""
    outage: Outage
    look_everywhere: Callable[[], None]
