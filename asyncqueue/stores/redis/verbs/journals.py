"""Journals, callbacks and the outbox."""

from __future__ import annotations

from collections.abc import Sequence

from asyncqueue.stores.contract.journal import (
    Append,
    Appended,
    Ending,
    JournalPage,
    JournalRead,
    JournalWrite,
)
from asyncqueue.stores.redis import decoding, encoding
from asyncqueue.stores.redis.catalog import ANY_JOB, features_of
from asyncqueue.stores.redis.connection.pipeline import Argument
from asyncqueue.stores.redis.verbs.base import Verbs

_WITH_START = ANY_JOB | {"start"}


class JournalVerbs(Verbs):
    async def append(self, queue: str, appends: Sequence[JournalWrite]) -> list[Appended]:
        writes = list(map(encoding.pack_journal_write, appends))
        starts = [each.start if isinstance(each, Append) else None for each in appends]
        # What an attempt writes is made again if it is lost. What others send is not.
        purpose = self._runner.durable if any(not each.token for each in appends) else "main"
        if any(starts):
            jobs = (encoding.frame(*encoding.pack_jobs([job] if job else [])) for job in starts)
            arguments = [part for pair in zip(writes, jobs, strict=True) for part in pair]
            needs = features_of(filter(None, starts))
            answers = await self._catalog.write(
                "append", queue, arguments, needs=needs, parts=_WITH_START, purpose=purpose
            )
        else:
            await self._runner.check_rights(queue)
            answers = await self._runner.script("append", queue, writes, purpose=purpose)
        return [answer.decode() for answer in answers]

    async def read_journal(
        self, queue: str, reads: Sequence[JournalRead], *, watch: bool = False
    ) -> tuple[int, list[JournalPage]]:
        arguments: list[Argument] = []
        for read in reads:
            arguments += (read.job, read.topic, read.start)
        verb = "watch_journal" if watch else "read_journal"
        now, pages = await self._runner.script(verb, queue, arguments)
        return now, [decoding.page(*each) for each in pages]

    async def add_callbacks(self, queue: str, follows: Sequence[tuple[str, bytes]]) -> None:
        arguments = [part for pair in follows for part in pair]
        await self._catalog.write("add_callbacks", queue, arguments, needs=["callbacks"])

    async def endings(self, queue: str) -> list[Ending]:
        found = decoding.pairs(await self._runner.script("endings", queue))
        return [decoding.ending(id, value) for id, value in found]

    async def acknowledge(self, queue: str, receipts: Sequence[str]) -> None:
        await self._runner.script("acknowledge", queue, receipts)

    async def queues_with_callbacks(self) -> list[str]:
        return await self._catalog.names("queues_with_callbacks")
