"""A queue's housekeeping. Every worker does it, when an exchange says that there is some."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf
from time import monotonic

from asyncqueue.api.app import state_of
from asyncqueue.api.queue import Queue
from asyncqueue.client.presence import WorkerMetadata
from asyncqueue.errors import StoreError
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import ExchangeResult, Presence
from asyncqueue.values import checks
from asyncqueue.values.backoff import backoff
from asyncqueue.worker.context import WorkerContext
from asyncqueue.worker.cron import CronScheduler
from asyncqueue.worker.workflows import deliver_outbox


class BackgroundTask:
    """Work that runs in a task of its own whenever asked, until it succeeds."""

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
        pauses = None
        while True:
            await self._asked.wait()
            self._asked.clear()
            self._working = True
            try:
                await self._work()
                pauses = None
            except StoreError as error:
                if pauses is None:
                    log.warning(f"cannot {self._name} for now", error=str(error))
                    pauses = backoff()
                await asyncio.sleep(next(pauses))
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
            "prune", Queue(state_of(context.app), queue).prune, context.allocator.allocate_soon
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
        self._metadata = context.metadata.for_queue(queue).model_copy(update=mine)
        self._presence = self._describe()
        self._next_beat = -inf

    @property
    def busy(self) -> bool:
        return any(background.busy for background in self.background_tasks)

    def heartbeat(self) -> Presence | None:
        """The presence for the next exchange to carry, if one is due."""
        if (now := monotonic()) < self._next_beat:
            return None
        self._next_beat = now + self._context.polling.heartbeat
        if (stuck := self._context.loans.stuck_waits(self._queue)) != self._metadata.stuck_waits:
            self._metadata = self._metadata.model_copy(update={"stuck_waits": stuck})
            self._presence = self._describe()
        return self._presence

    def beat_soon(self) -> None:
        self._next_beat = -inf

    def _describe(self) -> Presence:
        ttl = checks.millis(self._context.polling.presence_ttl)
        return Presence(self._metadata.model_dump_json().encode(), ttl)

    async def join(self, result: ExchangeResult) -> None:
        """The store didn't know this worker: it is new, was cut off, or the store lost its data."""
        await self._declare_limits()
        self._scheduler.joined(result)
        self._ticking.ask()

    def notice(self, result: ExchangeResult) -> None:
        if result.schedules_due:
            self._ticking.ask()
        if result.outbox:
            self._delivering.ask()
        if result.prunable:
            self._pruning.ask()
        if result.peers:
            if result.peers < self._peers:  # what a departed worker's code declared may be stale
                self._scheduler.peer_left()
                self._ticking.ask()
                if self._stale_limits or self._limits is not None:
                    self._reviewing.ask()
            self._peers = result.peers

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
