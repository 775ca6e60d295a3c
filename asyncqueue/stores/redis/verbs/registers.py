"""Registers. Those of one name live where a queue called `register_topic(name)` would."""

from __future__ import annotations

from asyncqueue.stores.contract.registers import Register, RegisterWrite, register_topic
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.redis import decoding
from asyncqueue.stores.redis.connection.pipeline import Command
from asyncqueue.stores.redis.verbs.base import Verbs


class RegisterVerbs(Verbs):
    async def swap(self, name: str, group: str, write: RegisterWrite | None) -> Register:
        topic = register_topic(name)
        arguments: Command = (group,)
        if write:
            await self._runner.check_rights(topic)
            await self._catalog.list_register(name)
            channel = self._runner.stem(topic) + b"changed" if write.signal else b""
            arguments += (write.expect, write.revision, write.data, write.keep, channel)
        now, value = await self._runner.script("store/swap", topic, arguments)
        return decoding.register(name, group, now, value)

    async def registers(self) -> list[Register]:
        found: list[Register] = []
        for name in await self._catalog.names("register_names"):
            if len(found) == BATCH:
                break
            now, groups, values = await self._runner.script(
                "store/registers", register_topic(name), (BATCH - len(found),)
            )
            found += (
                decoding.register(name, group.decode(), now, value)
                for group, value in zip(groups, values, strict=True)
            )
        return found
