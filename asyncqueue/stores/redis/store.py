"""The Redis store: the verbs of every subject, and those about the store as a whole."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from asyncqueue.stores.contract.store import FORMAT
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
        return FORMAT

    async def diagnose(self) -> list[Finding]:
        router, stem = self._runner.router, self._runner.stem("default")
        first = keys.slot(stem)
        findings = await self._examine(first, stem)
        others = (partial(self._examine, slot, stem) for slot in router.other_servers(first))
        for more in await asyncio.gather(*map(router.attempt, others)):
            findings += [each for each in more or () if each not in findings and each.level != "ok"]
        return findings + await self._damaged_moves()

    async def close(self) -> None:
        await self._runner.router.close()

    async def _examine(self, slot: int, channel: bytes) -> list[Finding]:
        ask = partial(self._runner.router.call_slot, slot)
        waits = self._runner.durable == "replicated"
        return await doctor.examine(ask, channel, waits_for_replicas=waits)

    async def _damaged_moves(self) -> list[Finding]:
        """It migrates nothing, and passes over a Cluster's nodes that are down."""
        router, stem = self._runner.router, self._runner.stem

        async def ask(command: str, key: bytes) -> Any:
            return await router.attempt(lambda: router.call(key, (command, key)))

        queues = sorted(map(bytes.decode, await ask("SMEMBERS", stem(None) + b"queues") or ()))
        names = [stem(queue) + b"damaged" for queue in queues]
        found = await asyncio.gather(*(ask("EXISTS", name) for name in names))
        return [
            doctor.damaged_moves(queue, name.decode())
            for queue, name, exists in zip(queues, names, found, strict=True)
            if exists
        ]
