"""Reading and writing jobs' journals, in round trips that concurrent callers share."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from functools import partial
from itertools import chain, islice
from typing import cast

from asyncqueue.client.batching import Batcher, batches
from asyncqueue.client.session import Session
from asyncqueue.stores.contract.journal import (
    Append,
    Appended,
    Entry,
    JournalPage,
    JournalRead,
    JournalWrite,
)
from asyncqueue.stores.contract.store import Store

PAST_THE_END = 2**31 - 1
"""A read that starts here only counts a topic's entries."""

Pages = tuple[int, list[JournalPage]]
"""A time on the store's clock that is not later than the reads, and a page for each."""


class Journals:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._appends = Batcher(self._append, lambda writes: sum(map(_size, writes)))
        self._reads = Batcher(partial(self._read, watch=False), lambda reads: 0)
        self._watches = Batcher(partial(self._read, watch=True), lambda reads: 0)

    @classmethod
    def of(cls, session: Session) -> Journals:
        if cls not in session.parts:
            session.parts[cls] = cls(session.store)
        return cast(Journals, session.parts[cls])

    def append(self, queue: str, appends: Sequence[JournalWrite]) -> Awaitable[list[Appended]]:
        """Any number of writes, in order."""
        return self._appends.submit(queue, appends)

    async def read(self, queue: str, reads: Sequence[JournalRead], *, watch: bool = False) -> Pages:
        return await (self._watches if watch else self._reads).submit(queue, reads)

    async def entries(
        self, queue: str, job: str, topics: Sequence[str], start: int = 0, stop: int = PAST_THE_END
    ) -> tuple[int, list[list[Entry]]]:
        """The store's time, and each topic's entries from `start` to `stop`, over many pages."""
        found: dict[str, list[Entry]] = {topic: [] for topic in topics}
        now, unread = 0, list(found)
        while unread:
            reads = [JournalRead(job, topic, start + len(found[topic])) for topic in unread]
            now, pages = await self.read(queue, reads)
            unread = []
            for read, page in zip(reads, pages, strict=True):
                found[read.topic] += page.entries[: stop - read.start]
                if read.start + len(page.entries) < min(page.total, stop):
                    unread.append(read.topic)
        return now, [found[topic] for topic in topics]

    async def close(self) -> None:
        await self._appends.close()
        await self._reads.close()
        await self._watches.close()

    async def _append(
        self, queue: str, requests: Sequence[Sequence[JournalWrite]]
    ) -> list[list[Appended]]:
        answers: list[Appended] = []
        for batch in batches(chain.from_iterable(requests), _size):
            answers += await self._store.append(queue, batch)
        remaining = iter(answers)
        return [list(islice(remaining, len(request))) for request in requests]

    async def _read(
        self, queue: str, requests: Sequence[Sequence[JournalRead]], *, watch: bool
    ) -> list[Pages]:
        times: list[int] = []
        pages: list[JournalPage] = []
        for batch in batches(chain.from_iterable(requests), lambda read: 0):
            now, found = await self._store.read_journal(queue, batch, watch=watch)
            times.append(now)
            pages += found
        remaining = iter(pages)
        return [(times[0], list(islice(remaining, len(request)))) for request in requests]


def _size(write: JournalWrite) -> int:
    return len(write.data) if isinstance(write, Append) else 0
