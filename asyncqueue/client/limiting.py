"""One event loop's waiters and holders of one limiter, and their exchanges with the store."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass

from asyncqueue.client.client import Client
from asyncqueue.errors import StoreUnavailable
from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.contract.registers import Register, RegisterWrite, register_topic
from asyncqueue.values import meta
from asyncqueue.values.limits import Limit
from asyncqueue.values.shares import PLACE_TIME, Shares, Turn, take_turn

_RELEASE_PATIENCE = 1.0
"""Seconds for which leaving a block waits to see its share returned."""
_LINGER = 2.0
"""Seconds for which an unused party keeps its subscription."""
_SPARE_TIME = 60_000
"""A register outlasts its use by this much, which covers any delay of the write itself."""


@dataclass(frozen=True, slots=True)
class LimiterKey:
    name: str
    group: str
    limit: Limit
    lease: int


@dataclass(slots=True, eq=False)
class _Waiter:
    cost: int
    granted: asyncio.Future[None]
    patient: bool
    """If not, it gets one try."""


class Party:
    """Whatever its callers do during one round trip shares the next."""

    def __init__(self, client: Client, key: LimiterKey) -> None:
        self._client = client
        self._key = key
        self._id = meta.new_id()
        self._waiters: deque[_Waiter] = deque()
        self._holding = 0
        self._releases: list[asyncio.Future[None]] = []
        self._listed = False
        """The register may have an entry of ours."""
        self._wake = asyncio.Event()
        self._session = client.session()
        self._task = asyncio.Task(self._run(), name="asyncqueue-limiter", context=Context())

    @classmethod
    def of(cls, client: Client, key: LimiterKey) -> Party:
        parts = client.session().parts
        if key not in parts:
            parts[key] = cls(client, key)
        party = parts[key]
        assert isinstance(party, Party)
        return party

    @property
    def waiting(self) -> int:
        return sum(not each.granted.done() for each in list(self._waiters))

    async def enter(self, cost: int, timeout: float | None) -> bool:
        """Wait for a share. False if the time ran out."""
        waiter = _Waiter(cost, asyncio.get_running_loop().create_future(), timeout != 0)
        self._waiters.append(waiter)
        self._wake.set()
        backend = self._client.backend
        stop = backend.call_later(timeout, waiter.granted.cancel) if timeout else lambda: None
        try:
            async with self._session:
                await asyncio.wait([waiter.granted])
        except asyncio.CancelledError:
            granted = waiter.granted
            if not granted.cancel() and not granted.cancelled() and not granted.exception():
                self._holding -= 1
            raise
        finally:
            stop()
            if waiter.granted.cancelled() or asyncio.current_task().cancelling():  # type: ignore[union-attr]
                self._wake.set()
        if waiter.granted.cancelled():
            return False
        waiter.granted.result()
        return True

    async def leave(self) -> None:
        self._holding -= 1
        if self._key.limit.concurrency and not self._task.done():
            returned = asyncio.get_running_loop().create_future()
            self._releases.append(returned)
            self._wake.set()
            await asyncio.wait([returned], timeout=_RELEASE_PATIENCE)

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        unsubscribe = self._session.store.listen(register_topic(self._key.name), self._hear)
        try:
            while self._in_use or await self._sleep(_LINGER, None):
                self._wake.clear()
                wait = await self._try_turn() if self._in_use else None
                if self._in_use:
                    renewal = PLACE_TIME if self._waiters else self._key.lease
                    await self._sleep(min(renewal, self._key.lease) / 3000, wait)
        finally:
            unsubscribe()
            del self._session.parts[self._key]
            self._refuse(StoreUnavailable("the connection to the store was closed"))

    @property
    def _in_use(self) -> bool:
        return bool(self._waiters or self._releases or self._listed)

    def _hear(self, signal: Notification, groups: Sequence[str]) -> None:
        if self._waiters and (not groups or self._key.group in groups):
            self._wake.set()

    async def _sleep(self, seconds: float, store_seconds: float | None) -> bool:
        """Until woken or until either time has passed; returns whether there is anything to do."""
        backend = self._client.backend
        stop = None if store_seconds is None else backend.call_later(store_seconds, self._wake.set)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._wake.wait()
        finally:
            if stop:
                stop()
        return self._in_use or self._wake.is_set()

    async def _try_turn(self) -> float | None:
        """Returns the seconds until a waiter might be served."""
        releases, self._releases = self._releases, []
        try:
            return await self._take_turn()
        except Exception as error:
            self._refuse(error)
            # What the register still has of ours lapses by itself.
            self._listed = bool(self._holding and self._key.limit.concurrency)
            return None
        finally:
            for returned in releases:
                returned.set_result(None)

    async def _take_turn(self) -> float | None:
        key = self._key
        register, closed_until = await self._read()
        while True:
            self._waiters = deque(each for each in self._waiters if not each.granted.done())
            waiters = list(self._waiters)
            shares = Shares.load(register.data, register.written_at, register.now)
            before = self._standing(shares)
            turn = take_turn(
                shares,
                key.limit,
                self._id,
                [each.cost for each in waiters],
                holding=self._holding,
                lease=key.lease,
                now=register.now,
                closed_until=closed_until,
            )
            after, now = self._standing(shares), register.now
            if not turn.served and before.same_as(after, key.lease):
                break
            self._listed = True
            others_wait = any(place.party != self._id for place in shares.line)
            signal = others_wait and before.makes_way_for_others(after, turn)
            register, stored = await store_shares(self._client, register, shares, key.limit, signal)
            if stored:
                break
        self._listed = bool(after.holding or after.waiters)
        self._answer(waiters, turn)
        return (
            None if turn.look_at is None else max(0, turn.look_at - max(now, register.now)) / 1000
        )

    async def _read(self) -> tuple[Register, int]:
        """Our register, and the end of any hold on all groups."""
        key = self._key
        if not key.group or not self._waiters:
            return await read_register(self._client, key.name, key.group), 0
        register, whole = await asyncio.gather(
            read_register(self._client, key.name, key.group),
            read_register(self._client, key.name, ""),
        )
        return register, Shares.load(whole.data, whole.written_at, whole.now).held_until

    def _standing(self, shares: Shares) -> _Standing:
        holding = shares.holders.get(self._id)
        for index, place in enumerate(shares.line):
            if place.party == self._id:
                waiters, position, place_until = place.waiters, index, place.until
                break
        else:
            waiters = position = place_until = 0
        count, until = (holding.count, holding.until) if holding else (0, 0)
        return _Standing(count, until, waiters, position, place_until)

    def _answer(self, waiters: list[_Waiter], turn: Turn) -> None:
        for waiter in waiters[: turn.served]:
            if waiter.granted.done():  # it gave up during the round trip, so its slot goes back
                self._wake.set()
            else:
                self._holding += 1
                waiter.granted.set_result(None)
        for waiter in waiters[turn.served :]:
            if not waiter.patient:
                waiter.granted.cancel()
        self._waiters = deque(each for each in self._waiters if not each.granted.done())

    def _refuse(self, error: Exception) -> None:
        while self._waiters:
            if not (granted := self._waiters.popleft().granted).done():
                granted.set_exception(error)


@dataclass(frozen=True, slots=True)
class _Standing:
    """What a register says of one party."""

    holding: int
    holding_until: int
    waiters: int
    position: int
    place_until: int

    def same_as(self, new: _Standing, lease: int) -> bool:
        """Whether writing would only renew entries that were renewed a moment ago."""
        return (
            (self.holding, self.waiters, self.position) == (new.holding, new.waiters, new.position)
            and new.holding_until - self.holding_until < lease / 4
            and new.place_until - self.place_until < PLACE_TIME / 4
        )

    def makes_way_for_others(self, new: _Standing, turn: Turn) -> bool:
        returned = new.holding < self.holding + turn.served and new.holding_until + self.holding > 0
        gave_up = new.waiters < self.waiters - turn.served
        moved_back = self.waiters > 0 and turn.served >= self.waiters
        return returned or gave_up or moved_back


async def read_register(client: Client, name: str, group: str) -> Register:
    return await client.ask(lambda store: store.swap(name, group, None))


async def store_shares(
    client: Client, register: Register, shares: Shares, limit: Limit, signal: bool
) -> tuple[Register, bool]:
    """Write, unless someone has since `register` was read. Returns it anew, and whether we did.

    If the reply is lost and another write follows ours, this answers False. The cost is then spent
    twice, which errs on the safe side.
    """
    keep = shares.needed_until(limit, register.now) - register.now + _SPARE_TIME
    write = RegisterWrite(register.revision, meta.new_id(), shares.dump(), keep, signal)
    latest = await client.ask(lambda store: store.swap(register.name, register.group, write))
    return latest, latest.revision == write.revision
