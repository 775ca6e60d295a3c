"""A queue's housekeeping. Every worker does it, when a claim says that there is some."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from asyncqueue.api.queue import Queue
from asyncqueue.client.presence import Badge
from asyncqueue.errors import StoreError
from asyncqueue.logs import log
from asyncqueue.stores.contract.records import Claim, Presence
from asyncqueue.worker.context import Crew
from asyncqueue.worker.cron import Ticker

_PRESENCE_TTL = 15_000
_RETRY_PAUSE = 1.0


class Chore:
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


class Upkeep:
    def __init__(self, crew: Crew, queue: str, look: Callable[[], None]) -> None:
        self._crew = crew
        self._queue = queue
        self._look = look
        self._limits = crew.app._limits.get(queue)
        self._ticker = Ticker(crew, queue)
        self._peers = 0
        self._ticking = Chore("fire schedules", self._tick, crew.dealer.stir)
        self._pruning = Chore("prune", Queue(crew.client, queue).prune, crew.dealer.stir)
        self._reviewing = Chore("review limits", self._declare_limits, crew.dealer.stir)
        self._stale_limits = False
        self.chores = (self._ticking, self._pruning, self._reviewing)
        mine = {"limited": self._limits is not None, "crons": self._ticker.digest}
        badge = crew.badge.model_copy(update=mine)
        self.presence = Presence(badge.model_dump_json().encode(), _PRESENCE_TTL)

    @property
    def busy(self) -> bool:
        return any(chore.busy for chore in self.chores)

    async def join(self, claim: Claim) -> None:
        """The store didn't know this worker: it is new, was cut off, or the store lost its data."""
        await self._declare_limits()
        self._ticker.joined(claim)
        self._ticking.ask()

    def notice(self, claim: Claim) -> None:
        if claim.schedules_due:
            self._ticking.ask()
        if claim.prunable:
            self._pruning.ask()
        if claim.peers:
            if claim.peers < self._peers:  # what a departed worker's code declared may be stale
                self._ticker.peer_left()
                self._ticking.ask()
                if self._stale_limits or self._limits is not None:
                    self._reviewing.ask()
            self._peers = claim.peers

    async def _tick(self) -> None:
        await self._ticker.run()
        self._look()  # to learn when the next tick is, whoever won this one

    async def _declare_limits(self) -> None:
        """Write this code's limits. Code without any clears them once no live worker has some."""
        store = self._crew.store
        state = await store.inspect(self._queue)
        self._stale_limits = state.declared != self._limits
        theirs = self._limits is None and any(Badge.of(peer).limited for peer in state.workers)
        if self._stale_limits and not theirs:
            await store.set_limits(self._queue, "declared", self._limits)
            self._stale_limits = False
