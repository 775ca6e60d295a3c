"""The requests to a store about one job's streams."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from asyncqueue.client import Client
from asyncqueue.client.journals import PAST_THE_END, Journals
from asyncqueue.errors import LockLost
from asyncqueue.stores.contract.journal import Append, JournalPage, JournalRead, JournalWrite, Trim
from asyncqueue.streams import chunks
from asyncqueue.streams.chunks import NAMES, Chunk, topic_of
from asyncqueue.values import meta


@dataclass(frozen=True, slots=True)
class StoredStreams:
    client: Client
    queue: str
    job: str
    token: str | None = None
    """The lock under which it writes. With None, the job may have finished."""

    async def page(self, topic: str, start: int, *, watch: bool = False) -> JournalPage:
        reads = [JournalRead(self.job, topic, start)]
        _, [page] = await self.client.with_retries(
            lambda session: Journals.of(session).read(self.queue, reads, watch=watch)
        )
        return page

    async def names(self) -> list[str]:
        _, [entries] = await self.client.with_retries(
            lambda session: Journals.of(session).entries(self.queue, self.job, [NAMES])
        )
        return [from_json(entry.data) for entry in entries]

    async def last_chunk(self, name: str) -> tuple[int, Chunk] | None:
        """With its position. None if the stream has never been written."""
        topic = topic_of(name)
        page = await self.page(topic, PAST_THE_END)
        while page.total > page.first:
            start = page.total - 1
            page = await self.page(topic, start)
            if page.entries:
                position = max(start, page.first) + len(page.entries) - 1
                return position, Chunk.load(page.entries[-1].data)
        return None

    async def last_chunks(self) -> dict[str, tuple[int, Chunk]]:
        names = await self.names()
        found = await asyncio.gather(*map(self.last_chunk, names)) if names else []
        return {name: last for name, last in zip(names, found, strict=True) if last}

    async def chunks(self, name: str, start: int, stop: int) -> list[tuple[int, Chunk]]:
        """Those that the store keeps between two positions, each with its own."""
        topic = topic_of(name)
        found: list[tuple[int, Chunk]] = []
        while start < stop:
            page = await self.page(topic, start)
            if page.first > start:
                found, start = [], page.first
            entries = page.entries[: max(0, stop - start)]
            found += enumerate((Chunk.load(entry.data) for entry in entries), start)
            start, stop = start + len(entries), min(stop, page.total)
        return found

    async def tail(self, name: str, count: int) -> tuple[list[bytes], int]:
        """The last `count` items that stand, and the index after them. It reads from the end."""
        while last := await self.last_chunk(name):
            position, head = last
            wanted, end, span = max(head.end - count, head.oldest), head.end, 1
            items: list[bytes] = []
            batch = [last]
            while batch:
                for _, chunk in reversed(batch):
                    items[:0] = chunk.items[
                        max(0, wanted - chunk.index) : max(0, end - chunk.index)
                    ]
                    end = min(end, chunk.index)
                if end <= wanted:
                    return items, head.end
                position, span = batch[0][0], span * 4
                batch = await self.chunks(name, max(0, position - span), position)
            if items or last == await self.last_chunk(name):  # or a writer has dropped them all
                return items, head.end
        return [], 0

    def declaration(self, name: str) -> Append:
        return Append(self.job, NAMES, topic_of(name), to_json(name), self.token)

    def entry(self, topic: str, chunk: Chunk) -> Append:
        finished_too = self.token is None
        return Append(self.job, topic, meta.new_id(), chunk.dump(), self.token, finished_too)

    def trim(self, topic: str, before: int) -> Trim:
        return Trim(self.job, topic, before, self.token)

    async def emptying(self) -> list[JournalWrite]:
        """The writes that withdraw all that the job has written."""
        writes: list[JournalWrite] = []
        for name, (position, last) in (await self.last_chunks()).items():
            if last.end:
                topic = topic_of(name)
                writes += [self.entry(topic, chunks.emptying(last)), self.trim(topic, position + 1)]
        return writes

    async def send(self, writes: Sequence[JournalWrite]) -> None:
        """Raises `LockLost`."""
        if not writes:
            return
        answers = await self.client.with_retries(
            lambda session: Journals.of(session).append(self.queue, writes)
        )
        if not {"added", "repeated"}.issuperset(answers):
            raise LockLost(
                f"this attempt can no longer write to the streams of job {self.job!r}, which was "
                "cancelled, deleted or taken over"
            )
