"""One attempt's access to its job's journal."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import TypeVar

from asyncqueue.client.journals import PAST_THE_END, Journals
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.history import Event, History
from asyncqueue.durable.runtime.errors import LockLost
from asyncqueue.durable.runtime.host import Host
from asyncqueue.errors import StoreFull, StoreUnavailable
from asyncqueue.stores.contract.journal import Append, Entry, JournalRead
from asyncqueue.values import meta
from asyncqueue.values.backoff import backoff

T = TypeVar("T")


async def persist(request: Callable[[], Awaitable[T]]) -> T:
    """Wait out an absent or full store. Its error must never reach the workflow's own `except`."""
    pauses = backoff()
    while True:
        try:
            return await request()
        except (StoreUnavailable, StoreFull):
            await asyncio.sleep(next(pauses))


class Journal:
    """`history` is ahead of the store by the events that have been added but not yet flushed."""

    def __init__(self, host: Host) -> None:
        job = host.claimed
        self.host = host
        self.session = host.app.client.session()
        self.store = self.session.store
        self.run_id = messages.run_id(host.queue, job.id, meta.load(job.meta), job.enqueued_at)
        self.history = History()
        self.unwritten: list[Append] = []
        self._journals = Journals.of(self.session)
        self._virtual = host.app.workflows.virtual_time
        self._set_clock(host.now)

    def now(self) -> int:
        """An estimate of the store's time, which is never ahead of it."""
        return self._now + (0 if self._virtual else int((monotonic() - self._read_at) * 1000))

    async def exact_time(self) -> int:
        now, _ = await self.count([])
        return now

    async def load(self) -> None:
        _, [entries, requests] = await self.read([messages.HISTORY, messages.REQUESTS])
        self.history = History.of(entries)
        for event in self.history.requested(requests):
            self.add(event)

    def add(self, event: Event, result: bytes = b"") -> None:
        host, data = self.host, messages.pack(event, result)
        # The id lets the store know a repeat of this very write, and no other attempt's.
        id = f"{host.token} {self.history.length}"
        self.unwritten.append(Append(host.claimed.id, messages.HISTORY, id, data, host.token))
        self.history.apply(event, result, self.now(), len(data))

    async def flush(self) -> None:
        appends = self.unwritten.copy()
        await self._send(appends)
        del self.unwritten[: len(appends)]

    async def write(self, topic: str, entries: Sequence[tuple[str, bytes]]) -> None:
        """Append (id, data) to another topic than the history. Raises `LockLost`."""
        job, token = self.host.claimed.id, self.host.token
        await self._send([Append(job, topic, id, data, token) for id, data in entries])

    async def read(
        self, topics: Sequence[str], start: int = 0, stop: int = PAST_THE_END
    ) -> tuple[int, list[list[Entry]]]:
        queue, job = self.host.queue, self.host.claimed.id
        now, entries = await persist(
            lambda: self._journals.entries(queue, job, topics, start, stop)
        )
        self._set_clock(now)
        return now, entries

    async def count(self, topics: Sequence[str]) -> tuple[int, dict[str, int]]:
        """The store's time, and how many entries each topic has."""
        job = self.host.claimed.id
        reads = [JournalRead(job, topic, PAST_THE_END) for topic in topics or [messages.REQUESTS]]
        now, pages = await persist(lambda: self._journals.read(self.host.queue, reads))
        self._set_clock(now)
        return now, {read.topic: page.total for read, page in zip(reads, pages, strict=True)}

    async def _send(self, appends: Sequence[Append]) -> None:
        answers = await persist(lambda: self._journals.append(self.host.queue, appends))
        if "unlocked" in answers or "missing" in answers:
            raise LockLost

    def _set_clock(self, now: int) -> None:
        self._now, self._read_at = now, monotonic()
