"""Runs scripts and plain commands on the server that holds their keys."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import Any

from redis.exceptions import NoScriptError

from asyncqueue.errors import StoreAccessDenied, StoreUnavailable
from asyncqueue.stores.contract.store import StoreOptions
from asyncqueue.stores.redis import keys, scripts
from asyncqueue.stores.redis.connection.endpoint import Endpoint
from asyncqueue.stores.redis.connection.errors import EarlierFormat
from asyncqueue.stores.redis.connection.pipeline import Argument, Command, Pipeline
from asyncqueue.stores.redis.connection.router import Purpose, Router
from asyncqueue.stores.redis.scripts import GENERAL, Build

_REPLICA_WAIT = 1000


class Runner:
    """Where a method takes a queue, None stands for the keys that belong to no queue.

    `migrate` is called when the store, or a queue, turns out to be in an earlier format.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        options: StoreOptions,
        migrate: Callable[[Runner, str | None], Awaitable[None]],
    ) -> None:
        self.router = Router(endpoint)
        self.description = endpoint.description
        self.prefix = options.prefix
        self.allows_eviction = endpoint.allows_eviction
        self.may_migrate = options.migrate
        self.durable: Purpose = "replicated" if options.replicas else "main"
        """The purpose of a write that its caller will take for stored."""
        self._replicas = options.replicas
        self._migrate = migrate
        self._format_lock = asyncio.Lock()
        self._has_checked_format = False
        self._has_rights = False

    def stem(self, queue: str | None) -> bytes:
        return keys.store_stem(self.prefix) if queue is None else keys.stem(self.prefix, queue)

    async def command(self, name: str, queue: str | None, key: str, *arguments: Argument) -> Any:
        if not self._has_checked_format:
            await self._check_format()
        stem = self.stem(queue)
        return await self.router.call(stem, (name, keys.key(self.prefix, stem, key), *arguments))

    async def script(
        self,
        verb: str,
        queue: str | None,
        arguments: Sequence[Argument] = (),
        *,
        build: Build = GENERAL,
        purpose: Purpose = "main",
        other_queue: str | None = None,
    ) -> Any:
        """Run a script, after any migration that it needs."""
        if not self._has_checked_format and purpose != "locks":
            await self._check_format()
        try:
            return await self.send(verb, queue, arguments, build, purpose, other_queue)
        except EarlierFormat:
            async with self._format_lock:
                await self._migrate(self, queue)
        return await self.send(verb, queue, arguments, build, purpose, other_queue)

    async def send(
        self,
        verb: str,
        queue: str | None,
        arguments: Sequence[Argument] = (),
        build: Build = GENERAL,
        purpose: Purpose = "main",
        other_queue: str | None = None,
    ) -> Any:
        """Run a script, and give it the keys of `other_queue` after those of `queue`."""
        stem = self.stem(queue)
        other_stem = None if other_queue is None else self.stem(other_queue)
        command = (*_invocation(verb, build, self.prefix, stem, other_stem), *arguments)

        async def talk(pipeline: Pipeline) -> Any:
            try:
                reply = await pipeline.call(command)
            except NoScriptError:
                source = scripts.script(verb, build).source
                reply = await pipeline.call(("EVAL", source, *command[2:]))
            if purpose == "replicated":
                await self._await_replicas(pipeline)
            return reply

        return await self.router.use(keys.slot(stem), purpose, talk)

    async def read_all(
        self, verb: str, queue: str, options: Command, ids: Sequence[Argument]
    ) -> list[Any]:
        """Run a script that answers for only the first ids if its reply grows large, until it has
        answered for all."""
        found: list[Any] = []
        while len(found) < len(ids):
            found += await self.script(verb, queue, (*options, *ids[len(found) :]))
        return found

    async def check_rights(self, queue: str | None = None) -> None:
        """Call before a write: a script that met a refusal halfway would keep its earlier ones."""
        if self._has_rights:
            return
        if refused := await self.send("store/rights", queue, scripts.key_commands()):
            raise StoreAccessDenied(
                f"the user of {self.description} may not run "
                f"{b', '.join(refused).decode()} on {self.prefix}:*, which asyncqueue needs"
            )
        self._has_rights = True

    async def _check_format(self) -> None:
        """If a Cluster's node with the store's format is down, each queue's own format must do."""
        async with self._format_lock:
            if not self._has_checked_format:
                try:
                    await self.router.attempt(lambda: self.send("store/format", None))
                except EarlierFormat:
                    await self._migrate(self, None)
                self._has_checked_format = True

    async def _await_replicas(self, pipeline: Pipeline) -> None:
        copies = await pipeline.call(("WAIT", self._replicas, _REPLICA_WAIT))
        if copies < self._replicas:
            raise StoreUnavailable(
                f"{copies} of the {self._replicas} replicas asked for confirmed the job at "
                f"{self.description}; the primary has it, and it may still run"
            )


@lru_cache(maxsize=8192)
def _invocation(
    verb: str, build: Build, prefix: str, stem: bytes, other_stem: bytes | None
) -> Command:
    """The command that runs a script, up to its arguments."""
    built = scripts.script(verb, build)
    stems = (stem, other_stem) if other_stem else (stem,)
    names = [keys.key(prefix, each, name) for each in stems for name in built.keys]
    return (b"EVALSHA", built.sha, len(names), *names)
