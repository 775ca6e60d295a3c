"""The Redis store: the verbs of every subject, and those about the store as a whole."""

from __future__ import annotations

from asyncqueue.stores.contract.records import StoreFormat
from asyncqueue.stores.contract.store import FORMAT
from asyncqueue.stores.redis.connection import doctor
from asyncqueue.stores.redis.verbs.jobs import JobVerbs
from asyncqueue.stores.redis.verbs.journals import JournalVerbs
from asyncqueue.stores.redis.verbs.queues import QueueVerbs
from asyncqueue.stores.redis.verbs.reading import ReadingVerbs
from asyncqueue.stores.redis.verbs.registers import RegisterVerbs
from asyncqueue.stores.redis.verbs.work import WorkVerbs
from asyncqueue.values.model import Finding


class RedisStore(JobVerbs, WorkVerbs, ReadingVerbs, QueueVerbs, JournalVerbs, RegisterVerbs):
    async def queues(self) -> list[str]:
        return await self._catalog.names("queues")

    async def remove(self, queue: str) -> bool:
        return await self._catalog.remove(queue)

    async def format(self) -> StoreFormat:
        return await self._catalog.format()

    async def migrate(self, *, finish: bool = False) -> int:
        await self._catalog.migrate(finish=finish)
        return FORMAT

    async def diagnose(self) -> list[Finding]:
        stem = self._runner.stem("default")
        return await doctor.examine(lambda command: self._runner.router.call(stem, command), stem)

    async def close(self) -> None:
        await self._runner.router.close()
