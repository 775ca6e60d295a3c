"""Journals, followers and the outbox."""

from __future__ import annotations

from collections.abc import Sequence

from asyncqueue.stores.contract.journal import Append, Appended, Ending, JournalPage, JournalRead
from asyncqueue.stores.redis import decoding, encoding
from asyncqueue.stores.redis.connection.pipeline import Argument
from asyncqueue.stores.redis.verbs.base import Verbs


class JournalVerbs(Verbs):
    async def append(self, queue: str, appends: Sequence[Append]) -> list[Appended]:
        await self._catalog.check_rights(queue)
        arguments = list(map(encoding.pack_append, appends))
        return [answer.decode() for answer in await self._runner.script("append", queue, arguments)]

    async def read_journal(
        self, queue: str, reads: Sequence[JournalRead]
    ) -> tuple[int, list[JournalPage]]:
        arguments: list[Argument] = []
        for read in reads:
            arguments += (read.job, read.topic, read.start)
        now, pages = await self._runner.script("read_journal", queue, arguments)
        return now, [JournalPage(list(map(decoding.entry, page)), total) for total, page in pages]

    async def add_callbacks(self, queue: str, follows: Sequence[tuple[str, bytes]]) -> None:
        arguments: list[Argument] = []
        for follow in follows:
            arguments += follow
        await self._catalog.write("follow", queue, arguments, needs=["followers"])

    async def endings(self, queue: str) -> list[Ending]:
        found = decoding.pairs(await self._runner.script("endings", queue))
        return [decoding.ending(receipt, value) for receipt, value in found]

    async def acknowledge(self, queue: str, receipts: Sequence[str]) -> None:
        await self._runner.script("acknowledge", queue, receipts)

    async def queues_with_callbacks(self) -> list[str]:
        return await self._catalog.names("followed")
