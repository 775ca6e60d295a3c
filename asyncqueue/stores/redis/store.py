"""The Redis store: the verbs of every subject, and those about the store as a whole."""

from __future__ import annotations

import asyncio

from asyncqueue.stores.redis import keys, migrations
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

    async def migrate(self) -> int:
        await migrations.migrate(self._runner)
        return keys.FORMAT

    async def diagnose(self) -> list[Finding]:
        router, stem = self._runner.router, self._runner.stem("default")
        findings = await doctor.examine(lambda command: router.call(stem, command), stem)
        return findings + await self._damaged_moves()

    async def close(self) -> None:
        await self._runner.router.close()

    async def _damaged_moves(self) -> list[Finding]:
        """It migrates nothing, and passes over a Cluster's nodes that are down."""
        runner, router = self._runner, self._runner.router
        registry = runner.stem(None) + b"queues"
        names = await router.attempt(router.call(registry, ("SMEMBERS", registry))) or ()
        places = {name: runner.stem(name) + b"damaged" for name in sorted(map(bytes.decode, names))}
        found = await asyncio.gather(
            *(router.attempt(router.call(key, ("EXISTS", key))) for key in places.values())
        )
        return [
            doctor.damaged_moves(queue, key.decode())
            for (queue, key), exists in zip(places.items(), found, strict=True)
            if exists
        ]
