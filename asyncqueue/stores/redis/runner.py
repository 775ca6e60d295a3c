"""Runs scripts and plain commands on the server that holds their keys."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from redis.exceptions import NoScriptError

from asyncqueue.errors import StoreUnavailable
from asyncqueue.stores.contract.store import StoreOptions
from asyncqueue.stores.redis import keys, scripts
from asyncqueue.stores.redis.connection.endpoint import Endpoint
from asyncqueue.stores.redis.connection.pipeline import Argument, Command, Pipeline
from asyncqueue.stores.redis.connection.router import Purpose, Router
from asyncqueue.stores.redis.scripts import Build

_REPLICA_WAIT = 1000


class Runner:
    """Where a method takes a queue, None stands for the keys that belong to no queue."""

    def __init__(self, endpoint: Endpoint, options: StoreOptions) -> None:
        self.router = Router(endpoint)
        self.description = endpoint.description
        self.prefix = options.prefix
        self.replicas = options.replicas

    def stem(self, queue: str | None) -> bytes:
        return keys.store_stem(self.prefix) if queue is None else keys.stem(self.prefix, queue)

    async def command(self, name: str, queue: str | None, key: str, *arguments: Argument) -> Any:
        stem = self.stem(queue)
        return await self.router.call(stem, (name, keys.key(self.prefix, stem, key), *arguments))

    async def script(
        self,
        verb: str,
        queue: str | None,
        arguments: Sequence[Argument] = (),
        *,
        build: Build | None = None,
        purpose: Purpose = "main",
    ) -> Any:
        stem = self.stem(queue)
        command = (*_invocation(verb, build, self.prefix, stem), *arguments)

        async def talk(pipeline: Pipeline) -> Any:
            try:
                reply = await pipeline.call(command)
            except NoScriptError:
                source = scripts.script(verb, build).source
                reply = await pipeline.call(("EVAL", source, *command[2:]))
            if purpose == "replicated":
                await self._await_replicas(pipeline)
            return reply

        return await self.router.use(stem, purpose, talk)

    async def read_all(
        self, verb: str, queue: str, options: Command, ids: Sequence[Argument]
    ) -> list[Any]:
        """Run a script that answers for only the first ids if its reply grows large, until it has
        answered for all."""
        found: list[Any] = []
        while len(found) < len(ids):
            found += await self.script(verb, queue, (*options, *ids[len(found) :]))
        return found

    async def _await_replicas(self, pipeline: Pipeline) -> None:
        copies = await pipeline.call(("WAIT", self.replicas, _REPLICA_WAIT))
        if copies < self.replicas:
            raise StoreUnavailable(
                f"{copies} of the {self.replicas} replicas asked for confirmed the job at "
                f"{self.description}; the primary has it, and it may still run"
            )


@lru_cache(maxsize=8192)
def _invocation(verb: str, build: Build | None, prefix: str, stem: bytes) -> Command:
    """The command that runs a script, up to its arguments."""
    built = scripts.script(verb, build)
    names = (keys.key(prefix, stem, name) for name in built.keys)
    return (b"EVALSHA", built.sha, len(built.keys), *names)
