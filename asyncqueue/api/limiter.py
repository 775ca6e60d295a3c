"""A limit that any code shares by name, across tasks, queues and processes."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any

from asyncqueue.api.context import CURRENT, DEFAULT_MAX_STALL
from asyncqueue.api.recording import recorded
from asyncqueue.client import Client, blocking
from asyncqueue.client.limiting import LimiterClient, LimiterKey, change_shares
from asyncqueue.durable.control.current import DURABLE, Release, refuse_in_workflow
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
        key, seconds = self._check(cost, group, timeout)
        if workflow := DURABLE.get():

            async def take(patience: float | None, paid: bool) -> Release:
                return await self._take(key, 0 if paid else cost, patience)

            async with workflow.limited(f"{self.name} {key.group}".rstrip(), seconds, take):
                yield
            return
        release = await self._take(key, cost, seconds)
        try:
            yield
        finally:
            await release()

    @contextmanager
    def acquire_sync(
        self, *, cost: int = 1, group: str | None = None, timeout: Duration | None = None
    ) -> Iterator[None]:
        """`acquire`, for synchronous code in any thread."""
        refuse_in_workflow("acquire_sync()", "use `async with limiter.acquire()`")
        key, seconds = self._check(cost, group, timeout)
        release = blocking.run(self._take(key, cost, seconds))
        try:
            yield
        finally:
            blocking.run(release())

    @recorded
    async def hold(self, duration: Duration, *, group: str | None = None) -> None:
        """Let nobody acquire for this long, in one group or in all. A hold is never shortened."""
        span = checks.millis(checks.seconds("a hold's duration", duration))

        def close(shares: Shares, now: int) -> bool:
            shares.held_until = max(shares.held_until, now + span)
            return True

        await change_shares(self._client, self._key_of(group), close)

    def hold_sync(self, duration: Duration, *, group: str | None = None) -> None:
        """`hold`, for synchronous code in any thread."""
        refuse_in_workflow("hold_sync()", "use `await limiter.hold()`")
        blocking.run(self.hold(duration, group=group))

    def _key_of(self, group: str | None) -> LimiterKey:
        if group is None:
            return self._key
        return replace(self._key, group=checks.name("a group's name", group))

    def _check(
        self, cost: int, group: str | None, timeout: Duration | None
    ) -> tuple[LimiterKey, float | None]:
        checks.integer("cost", cost, 0)
        seconds = checks.optional_seconds("timeout", timeout)
        if self.limit.rate and cost > window_of(self.limit)[0]:
            raise ConfigurationError(
                f"a cost of {cost:,} is over the whole rate of limiter {self.name!r}, "
                f"{self.limit.rate}, so it would wait for ever; split the work, or raise the rate"
            )
        return self._key_of(group), seconds

    async def _take(
        self, key: LimiterKey, cost: int, timeout: float | None
    ) -> Callable[[], Coroutine[Any, Any, None]]:
        """Wait for a place, and return the function that gives it back."""
        local, job = LimiterClient.of(self._client, key), CURRENT.get(None)
        if not await local.enter(cost, timeout, job.max_stall if job else DEFAULT_MAX_STALL):
            raise TimeoutError(f"limiter {self.name!r} had no room within {timeout:g} s")
        return _Place(local, job.cleanups if job else {}).release


class _Place:
    """Returns a place once: when its holder leaves, or when the worker gives up on the holder."""

    def __init__(self, local: LimiterClient, cleanups: dict[object, Callable[[], None]]) -> None:
        self._local = local
        self._cleanups = cleanups
        cleanups[self] = self._take_away

    async def release(self) -> None:
        if self._give_back():
            await self._local.returned()

    def _take_away(self) -> None:
        with suppress(RuntimeError):  # its loop has closed
            self._local.loop.call_soon_threadsafe(self._give_back)

    def _give_back(self) -> bool:
        if is_held := self._cleanups.pop(self, None) is not None:
            self._local.leave()
        return is_held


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
