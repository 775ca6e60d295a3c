"""A limit that any code shares by name, across tasks, queues and processes."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from asyncqueue.client import Client, blocking
from asyncqueue.client.limiting import LimiterKey, Party, read_register, store_shares
from asyncqueue.durable.control import current as durable
from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.values.limits import Limit, window_of
from asyncqueue.values.model import LimiterInfo
from asyncqueue.values.shares import Shares

_SHORTEST_LEASE = 0.1


class Limiter:
    """Get one from `app.limiter(name, limit)`."""

    def __init__(self, client: Client, name: str, limit: Limit, lease: Duration) -> None:
        self.name = checks.name("a limiter's name", name)
        if not isinstance(limit, Limit) or limit == Limit():
            raise ConfigurationError(
                f"limiter {name!r} needs a Limit with a rate or a concurrency, such as "
                f"Limit(rate='100/s'), got {checks.brief(limit)}"
            )
        if (seconds := checks.seconds("lease", lease)) < _SHORTEST_LEASE:
            raise ConfigurationError(f"lease must be at least {_SHORTEST_LEASE} seconds")
        self.limit = limit
        self._client = client
        self._key = LimiterKey(self.name, "", limit, checks.millis(seconds))

    def __repr__(self) -> str:
        return f"<Limiter {self.name!r}>"

    @asynccontextmanager
    async def acquire(
        self, *, cost: int = 1, group: str | None = None, timeout: Duration | None = None
    ) -> AsyncIterator[None]:
        """Wait, in turn, for `cost` of the rate and for a place under the concurrency.

        Each `group` has the limit to itself. Raises `TimeoutError`; a timeout of 0 tries once.
        """
        with durable.busy():
            party = await self._enter(cost, group, timeout)
        try:
            yield
        finally:
            with durable.busy():
                await party.leave()

    @contextmanager
    def acquire_sync(
        self, *, cost: int = 1, group: str | None = None, timeout: Duration | None = None
    ) -> Iterator[None]:
        """`acquire`, for synchronous code in any thread."""
        party = blocking.run(self._enter(cost, group, timeout))
        try:
            yield
        finally:
            blocking.run(party.leave())

    async def hold(self, duration: Duration, *, group: str | None = None) -> None:
        """Let nobody acquire for this long, in one group or in all. A hold is never shortened."""
        span = checks.millis(checks.seconds("a hold's duration", duration))
        register = await read_register(self._client, self.name, self._key_of(group).group)
        until, stored = register.now + span, False
        while not stored:
            shares = Shares.load(register.data, register.written_at, register.now)
            shares.held_until = max(shares.held_until, until)
            register, stored = await store_shares(self._client, register, shares, self.limit, False)

    def hold_sync(self, duration: Duration, *, group: str | None = None) -> None:
        """`hold`, for synchronous code in any thread."""
        blocking.run(self.hold(duration, group=group))

    def _key_of(self, group: str | None) -> LimiterKey:
        if group is None:
            return self._key
        return replace(self._key, group=checks.name("a group's name", group))

    async def _enter(self, cost: int, group: str | None, timeout: Duration | None) -> Party:
        checks.integer("cost", cost, 0)
        seconds = checks.optional_seconds("timeout", timeout)
        if self.limit.rate and cost > window_of(self.limit)[0]:
            raise ConfigurationError(
                f"a cost of {cost:,} is over the whole rate of limiter {self.name!r}, "
                f"{self.limit.rate}, so it would wait for ever; split the work, or raise the rate"
            )
        party = Party.of(self._client, self._key_of(group))
        if not await party.enter(cost, seconds):
            raise TimeoutError(f"limiter {self.name!r} had no room within {seconds:g} s")
        return party


async def describe_limiters(client: Client) -> list[LimiterInfo]:
    found = []
    for register in await client.ask(lambda store: store.registers()):
        shares = Shares.load(register.data, register.written_at, register.now)
        held = shares.held_until > register.now
        found.append(
            LimiterInfo(
                name=register.name,
                group=register.group or None,
                holders=sum(each.count for each in shares.holders.values()),
                waiters=sum(place.waiters for place in shares.line),
                held_until=checks.to_datetime(shares.held_until) if held else None,
            )
        )
    return sorted(found, key=lambda each: (each.name, each.group or ""))
