"""Which server holds a slot just now: the only one, Sentinel's choice, or a cluster's node."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from redis.asyncio.connection import AbstractConnection

from asyncqueue.errors import StoreUnavailable
from asyncqueue.stores.redis import keys
from asyncqueue.stores.redis.connection.endpoint import Address, Dialer, Endpoint, show
from asyncqueue.stores.redis.connection.errors import translate
from asyncqueue.stores.redis.connection.pipeline import Command, Pipeline
from asyncqueue.stores.redis.connection.subscriber import Subscriber

_STRAGGLER_TIME = 0.5
_FAILOVER_HOLD = 5.0
_PROMOTING = (b"select_slave", b"send_slaveof_noone", b"wait_promotion")


class Topology:
    """A single server. `on_move` hears that connections may now lead to the wrong one."""

    def __init__(self, endpoint: Endpoint, on_move: Callable[[], None]) -> None:
        self._endpoint = endpoint
        self._on_move = on_move

    def known(self, slot: int) -> Address | None:
        return self._endpoint.addresses[0]

    async def discover(self) -> None:
        """Find out what `known` should answer."""

    def slots(self) -> list[int]:
        """A slot for each server that is known to hold any."""
        return [0]

    def doubt(self, address: Address) -> None:
        """This server failed, or said that it isn't the one."""

    def redirect(self, slot: int, address: Address) -> bool:
        """Follow a MOVED reply, if that makes sense here."""
        return False

    async def close(self) -> None:
        pass

    async def _ask(
        self, dialer: Dialer, addresses: Iterable[Address], *commands: Command
    ) -> list[tuple[Address, list[Any]]]:
        """Ask several servers at once. After the first answer, the others get a moment only."""

        async def ask(address: Address) -> tuple[Address, list[Any]]:
            pipeline = Pipeline(dialer.connection(address), self._endpoint.timeout)
            try:
                return address, [await pipeline.call(command) for command in commands]
            except Exception as error:
                raise translate(error, address, self._endpoint) from None
            finally:
                await pipeline.close()

        asks = [asyncio.create_task(ask(address)) for address in addresses]
        try:
            pending = set(asks)
            while pending and not any(a.done() and not a.exception() for a in asks):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if pending:
                await asyncio.wait(pending, timeout=_STRAGGLER_TIME)
            answers = [a.result() for a in asks if a.done() and not a.exception()]
            return answers or [asks[0].result()]
        finally:
            for each in asks:
                each.cancel()
            await asyncio.gather(*asks, return_exceptions=True)


class SentinelTopology(Topology):
    """Listens to every sentinel, because an old primary goes on taking writes, which are then
    lost, for seconds after a manual failover."""

    def __init__(self, endpoint: Endpoint, on_move: Callable[[], None]) -> None:
        super().__init__(endpoint, on_move)
        self._dialer = endpoint.sentinel_dialer or endpoint.dialer
        self._primary: Address | None = None
        self._trusted = False
        self._switches = 0
        self._hold_until = 0.0
        self._subscribers: list[Subscriber] = []

    def known(self, slot: int) -> Address | None:
        return self._primary if self._trusted else None

    async def discover(self) -> None:
        if not self._subscribers:
            self._subscribers = [self._listen(address) for address in self._endpoint.addresses]
        self._check_hold()
        service, switches = self._endpoint.service, self._switches
        answers = await self._ask(
            self._dialer,
            self._endpoint.addresses,
            ("SENTINEL", "MASTER", service),
            ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service),
        )
        self._check_hold()
        if switches != self._switches:
            return
        # Sentinels learn of a failover one by one, and the highest epoch knows best.
        views = [
            (dict(zip(facts[::2], facts[1::2], strict=True)), address)
            for _, (facts, address) in answers
        ]
        if any(facts.get(b"failover-state") in _PROMOTING for facts, _ in views):
            raise self._failing_over()
        _, (host, port) = max(views, key=lambda view: int(view[0][b"config-epoch"]))
        self._adopt((host.decode(), int(port)))

    def doubt(self, address: Address) -> None:
        if address == self._primary:
            self._trusted = False

    async def close(self) -> None:
        await asyncio.gather(*(subscriber.close() for subscriber in self._subscribers))

    def _listen(self, address: Address) -> Subscriber:
        async def dial() -> AbstractConnection:
            return self._dialer.connection(address)

        subscriber = Subscriber(dial, self._endpoint.timeout, lambda: None)
        for channel in (b"+try-failover", b"+switch-master"):
            subscriber.listen(channel, partial(self._hear, channel))
        return subscriber

    def _hear(self, channel: bytes, message: bytes | None) -> None:
        words, service = (message or b"").decode().split(), self._endpoint.service
        if message is None:  # a switch may have been missed
            self._trusted = False
        elif channel == b"+switch-master" and words[0] == service:
            self._switches += 1
            self._hold_until = 0
            self._adopt((words[3], int(words[4])))
        elif channel == b"+try-failover" and words[1] == service:
            # The replica is promoted well before the switch is announced: stop writing now.
            self._trusted = False
            self._hold_until = asyncio.get_running_loop().time() + _FAILOVER_HOLD

    def _adopt(self, primary: Address) -> None:
        moved = self._primary not in (None, primary)
        self._primary, self._trusted = primary, True
        if moved:
            self._on_move()

    def _check_hold(self) -> None:
        if asyncio.get_running_loop().time() < self._hold_until:
            raise self._failing_over()

    def _failing_over(self) -> StoreUnavailable:
        return StoreUnavailable(f"Sentinel is failing {self._endpoint.service!r} over")


class ClusterTopology(Topology):
    def __init__(self, endpoint: Endpoint, on_move: Callable[[], None]) -> None:
        super().__init__(endpoint, on_move)
        self._owners: list[Address | None] = [None] * keys.SLOTS
        self._nodes = set(endpoint.addresses)

    def known(self, slot: int) -> Address | None:
        return self._owners[slot]

    async def discover(self) -> None:
        nodes = random.sample(sorted(self._nodes), min(len(self._nodes), 5))
        answers = await self._ask(self._endpoint.dialer, nodes, ("CLUSTER", "SLOTS"))
        # A stale answer is put right by MOVED, or by asking another node next time.
        asked, (ranges,) = random.choice(answers)
        self._nodes = set(self._endpoint.addresses)
        for first, last, *servers in ranges:
            addresses = [
                self._remap(host.decode() if host else asked[0], port) for host, port, *_ in servers
            ]
            self._owners[first : last + 1] = [addresses[0]] * (last + 1 - first)
            self._nodes.update(addresses)
        if not ranges:
            raise StoreUnavailable(f"the Redis Cluster at {show(asked)} has no slots assigned")

    def slots(self) -> list[int]:
        return list({owner: slot for slot, owner in enumerate(self._owners) if owner}.values())

    def doubt(self, address: Address) -> None:
        self._owners = [None if owner == address else owner for owner in self._owners]

    def redirect(self, slot: int, address: Address) -> bool:
        self._owners[slot] = self._remap(*address)
        return True

    def _remap(self, host: str, port: int) -> Address:
        return self._endpoint.remap((host, port)) if self._endpoint.remap else (host, port)


def topology_of(endpoint: Endpoint, on_move: Callable[[], None]) -> Topology:
    kind = {"single": Topology, "sentinel": SentinelTopology, "cluster": ClusterTopology}
    return kind[endpoint.mode](endpoint, on_move)
