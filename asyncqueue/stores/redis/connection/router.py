"""Sends each command to the server that holds its key, on the connection for its kind of work."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from asyncqueue.errors import AsyncQueueError, ConfigurationError, StoreUnavailable
from asyncqueue.stores.redis import keys
from asyncqueue.stores.redis.connection.endpoint import Address, Endpoint, show
from asyncqueue.stores.redis.connection.errors import is_demoted, translate
from asyncqueue.stores.redis.connection.pipeline import Command, Pipeline
from asyncqueue.stores.redis.connection.subscriber import Subscriber
from asyncqueue.stores.redis.connection.topology import topology_of

T = TypeVar("T")

Purpose = Literal["main", "locks", "replicated"]
"""Locks never wait behind a large payload, and nothing waits behind a WAIT."""

_REDIRECTS = 3
_ASIDE_TIME = 1.0


class Router:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._topology = topology_of(endpoint, self._drop_all)
        self._pipelines: dict[tuple[Address, Purpose], Pipeline] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._discovery: asyncio.Task[None] | None = None
        self._closed = False
        self._listening_at: Address | None = None
        # Classic pub/sub reaches every node of a cluster, so one subscriber serves all queues.
        self.subscriber = Subscriber(
            self._dial_subscriber, endpoint.timeout, self._subscriber_cut_off
        )

    async def call(self, key: bytes, command: Command) -> Any:
        return await self.call_slot(keys.slot(key), command)

    async def call_slot(self, slot: int, command: Command) -> Any:
        return await self.use(slot, "main", lambda pipeline: pipeline.call(command))

    def other_servers(self, slot: int) -> list[int]:
        """A slot of each known server but the one that holds this slot."""
        known = self._topology.known
        return [each for each in self._topology.slots() if known(each) != known(slot)]

    async def attempt(self, request: Callable[[], Awaitable[T]]) -> T | None:
        """Make a request that must not hold up a cluster's other nodes. None if it failed."""
        if self._endpoint.mode != "cluster":
            return await request()
        try:
            async with asyncio.timeout(_ASIDE_TIME):
                return await request()
        except (StoreUnavailable, TimeoutError):
            return None

    async def use(
        self, slot: int, purpose: Purpose, talk: Callable[[Pipeline], Awaitable[Any]]
    ) -> Any:
        """Run `talk` on the right connection. Whatever goes wrong is one of our own errors."""
        for _ in range(_REDIRECTS):
            address = self._topology.known(slot) or await self._locate(slot)
            pipeline = self._pipelines.get((address, purpose))
            if pipeline is None or pipeline.error is not None:
                pipeline = self._open(address, purpose)
            try:
                return await talk(pipeline)
            except exceptions.MovedError as moved:
                if not self._topology.redirect(slot, (moved.host or address[0], moved.port)):
                    raise ConfigurationError(
                        f"Redis at {show(address)} is part of a cluster; use redis+cluster://"
                    ) from None
            except AsyncQueueError:
                raise
            except Exception as error:
                self._react(error, address, pipeline)
                raise translate(error, address, self._endpoint) from None
        raise StoreUnavailable("the Redis Cluster's nodes disagree about who holds this queue")

    async def close(self) -> None:
        self._closed = True
        self._drop_all()
        if self._discovery is not None:
            self._discovery.cancel()
        await asyncio.gather(
            self.subscriber.close(), self._topology.close(), *self._tasks, return_exceptions=True
        )

    def _open(self, address: Address, purpose: Purpose) -> Pipeline:
        self._check_open()
        pipeline = Pipeline(self._connection(address), self._endpoint.timeout)
        self._pipelines[address, purpose] = pipeline
        self._track(pipeline.task)
        return pipeline

    def _connection(self, address: Address) -> AbstractConnection:
        try:
            return self._endpoint.dialer.connection(address)
        except (exceptions.RedisError, TypeError) as error:
            raise ConfigurationError(f"cannot use the Redis settings: {error}") from None

    async def _locate(self, slot: int) -> Address:
        for _ in range(_REDIRECTS):  # a sentinel's news may unsettle an answer as it arrives
            self._check_open()
            if self._discovery is None or self._discovery.done():
                self._discovery = self._track(asyncio.create_task(self._topology.discover()))
            discovery = self._discovery
            await asyncio.wait([discovery])
            if not discovery.cancelled():
                discovery.result()
            if address := self._topology.known(slot):
                return address
        raise StoreUnavailable(f"no server of {self._endpoint.description} holds this queue now")

    def _react(self, error: Exception, address: Address, pipeline: Pipeline) -> None:
        if is_demoted(error) or (
            isinstance(error, exceptions.TimeoutError) and pipeline in self._pipelines.values()
        ):
            self._drop(address)
        elif pipeline.error is not None or isinstance(error, exceptions.ClusterDownError):
            self._topology.doubt(address)

    def _drop(self, address: Address) -> None:
        """Reopen every connection to a server: each stale one would cost a timeout of its own."""
        self._topology.doubt(address)
        for key in [key for key in self._pipelines if key[0] == address]:
            self._pipelines.pop(key).break_off(
                exceptions.ConnectionError("the connection went stale")
            )
        if address == self._listening_at:
            self.subscriber.reconnect()

    def _drop_all(self) -> None:
        while self._pipelines:
            self._pipelines.popitem()[1].break_off(
                exceptions.ConnectionError("connection replaced")
            )
        self.subscriber.reconnect()

    async def _dial_subscriber(self) -> AbstractConnection:
        # Any node of a cluster will do, and the last one may be why there is a next.
        slots = random.sample(range(keys.SLOTS), 32)
        known = (self._topology.known(slot) for slot in slots)
        other = next((node for node in known if node not in (None, self._listening_at)), None)
        self._listening_at = other or self._topology.known(slots[0]) or await self._locate(slots[0])
        return self._connection(self._listening_at)

    def _subscriber_cut_off(self) -> None:
        if self._listening_at is not None:
            self._drop(self._listening_at)

    def _check_open(self) -> None:
        if self._closed:
            raise StoreUnavailable("the connection to Redis was closed")

    def _track(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._untrack)
        return task

    def _untrack(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # those who waited for it have heard
