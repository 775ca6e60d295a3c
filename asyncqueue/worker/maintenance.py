"""A queue's housekeeping. Every worker does it, when a claim says that there is some."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from asyncqueue.api.app import state_of
from asyncqueue.api.queue import Queue
from asyncqueue.client.presence import WorkerMetadata
from asyncqueue.errors import StoreError
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import ExchangeResult, Presence
from asyncqueue.worker.context import WorkerContext
from asyncqueue.worker.cron import CronScheduler
from asyncqueue.worker.workflows import deliver_outbox

_PRESENCE_TTL = 15_000
_RETRY_PAUSE = 1.0


class BackgroundTask:
    """Work that runs in a fiber of its own whenever asked, until it succeeds."""

    def __init__(self, name: str, work: Callable[[], Awaitable[object]], done: Callable[[], None]):
        self._name = name
        self._work = work
        self._done = done
        self._asked = asyncio.Event()
        self._working = False

    @property
    def busy(self) -> bool:
        return self._working or self._asked.is_set()

    def ask(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        failing = False
        while True:
            await self._asked.wait()
            self._asked.clear()
            self._working = True
            try:
                await self._work()
                failing = False
            except StoreError as error:
                if not failing:
                    log.warning(f"cannot {self._name} for now", error=str(error))
                failing = True
                await asyncio.sleep(_RETRY_PAUSE)
                self.ask()
            self._working = False
            self._done()


class Maintenance:
    def __init__(self, context: WorkerContext, queue: str, look: Callable[[], None]) -> None:
        self._context = context
        self._queue = queue
        self._look = look
        self._limits = state_of(context.app).limits.get(queue)
        self._scheduler = CronScheduler(context, queue)
        self._peers = 0
        self._ticking = BackgroundTask(
            "fire schedules", self._tick, context.allocator.allocate_soon
        )
        self._pruning = BackgroundTask(
            "prune", Queue(context.client, queue).prune, context.allocator.allocate_soon
        )
        self._reviewing = BackgroundTask(
            "review limits", self._declare_limits, context.allocator.allocate_soon
        )
        self._stale_limits = False
        self._delivering = BackgroundTask(
            "deliver the outbox",
            partial(deliver_outbox, context, queue),
            context.allocator.allocate_soon,
        )
        self.background_tasks = (self._ticking, self._pruning, self._reviewing, self._delivering)
        mine = {"limited": self._limits is not None, "crons": self._scheduler.digest}
        metadata = context.metadata.model_copy(update=mine)
        self.presence = Presence(metadata.model_dump_json().encode(), _PRESENCE_TTL)

    @property
    def busy(self) -> bool:
        return any(background.busy for background in self.background_tasks)

    async def join(self, claim: ExchangeResult) -> None:
        """The store didn't know this worker: it is new, was cut off, or the store lost its data."""
        await self._declare_limits()
        self._scheduler.joined(claim)
        self._ticking.ask()

    def notice(self, claim: ExchangeResult) -> None:
        if claim.schedules_due:
            self._ticking.ask()
        if claim.outbox:
            self._delivering.ask()
        if claim.prunable:
            self._pruning.ask()
        if claim.peers:
            if claim.peers < self._peers:  # what a departed worker's code declared may be stale
                self._scheduler.peer_left()
                self._ticking.ask()
                if self._stale_limits or self._limits is not None:
                    self._reviewing.ask()
            self._peers = claim.peers

    async def _tick(self) -> None:
        await self._scheduler.run()
        self._look()  # to learn when the next tick is, whoever won this one

    async def _declare_limits(self) -> None:
        """Write this code's limits. Code without any clears them once no live worker has some."""
        store = self._context.store
        state = await store.inspect(self._queue)
        self._stale_limits = state.declared != self._limits
        theirs = self._limits is None and any(
            WorkerMetadata.of(peer).limited for peer in state.workers
        )
        if self._stale_limits and not theirs:
            await store.set_limits(self._queue, "declared", self._limits)
            self._stale_limits = False
