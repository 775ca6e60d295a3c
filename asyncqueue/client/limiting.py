"""One event loop's waiters and holders of one limiter, and their exchanges with the store."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from contextvars import Context
from dataclasses import dataclass
from itertools import chain, count, islice
from time import monotonic
from weakref import WeakKeyDictionary

from asyncqueue.client import blocking
from asyncqueue.client.client import Client
from asyncqueue.client.session import Session
from asyncqueue.errors import StoreError, StoreUnavailable
from asyncqueue.stores.contract.records import Notification
from asyncqueue.stores.contract.registers import Register, RegisterWrite, register_topic
from asyncqueue.values import meta
from asyncqueue.values.limits import Limit
from asyncqueue.values.shares import PLACE_TIME, Demand, Shares, Turn, take_turn

_RELEASE_PATIENCE = 1.0
"""Seconds for which leaving a block waits to see its share returned."""
_LINGER = 2.0
"""Seconds for which an unused `LimiterClient` keeps its subscription."""
_SPARE_TIME = 60_000
"""A register outlasts its use by this much, which covers any delay of the write itself."""


@dataclass(frozen=True, slots=True)
class LimiterKey:
    name: str
    group: str
    limit: Limit
    lease: int


_reporters: WeakKeyDictionary[Client, Callable[[str, LimiterKey | None], None]] = (
    WeakKeyDictionary()
)


@dataclass(slots=True, eq=False)
class _Waiter:
    number: int
    cost: int
    granted: asyncio.Future[bool]


class _Waiters:
    """Waiters in order, with their totals. No operation takes longer when there are more."""

    def __init__(self) -> None:
        self.everyone = Demand()
        self.placed = Demand()
        """The first ones, for whom the register has a place in line."""
        self._placed: OrderedDict[_Waiter, None] = OrderedDict()
        self._later: OrderedDict[_Waiter, None] = OrderedDict()

    def __len__(self) -> int:
        return self.everyone.waiters

    def __iter__(self) -> Iterator[_Waiter]:
        return chain(self._placed, self._later)

    def add(self, waiter: _Waiter) -> None:
        self._later[waiter] = None
        _count(self.everyone, waiter, 1)

    def discard(self, waiter: _Waiter) -> None:
        if waiter in self._placed:
            del self._placed[waiter]
            _count(self.placed, waiter, -1)
        elif waiter in self._later:
            del self._later[waiter]
        else:
            return
        _count(self.everyone, waiter, -1)

    def place(self, before: int) -> None:
        """The place in line now stands for every waiter with a lower number."""
        while self._later and (waiter := next(iter(self._later))).number < before:
            self._placed[waiter] = self._later.pop(waiter)
            _count(self.placed, waiter, 1)


def _count(demand: Demand, waiter: _Waiter, sign: int) -> None:
    demand.waiters += sign
    demand.cost += sign * waiter.cost


class LimiterClient:
    """Takes turns at the register for all the callers on one event loop. Whatever they do during
    one round trip shares the next."""

    def __init__(self, client: Client, key: LimiterKey) -> None:
        self.loop = asyncio.get_running_loop()
        self._client = client
        self._key = key
        self._id = meta.new_id()
        self._numbers = count()
        self._waiters = _Waiters()
        self._impatient: list[_Waiter] = []
        """Waiters that get only the next turn."""
        self._holding = 0
        self._releases: list[asyncio.Future[None]] = []
        self._listed = False
        """The register may have an entry of ours."""
        self._written_at = monotonic()
        self._max_stall = 0.0
        self._wake = asyncio.Event()
        self._session = client.session()
        self._task = asyncio.Task(self._run(), name="asyncqueue-limiter", context=Context())

    @classmethod
    def of(cls, client: Client, key: LimiterKey) -> LimiterClient:
        parts = client.session().parts
        if key not in parts:
            parts[key] = cls(client, key)
        local = parts[key]
        assert isinstance(local, LimiterClient)
        return local

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def enter(self, cost: int, timeout: float | None, max_stall: float) -> bool:
        """Wait for a place. False if the time ran out.

        The place is kept for up to `max_stall` seconds while the event loop is blocked.
        """
        granted: asyncio.Future[bool] = self.loop.create_future()
        self._waiters.add(waiter := _Waiter(next(self._numbers), cost, granted))
        self._max_stall = max(self._max_stall, max_stall)
        self._wake.set()
        stop = None
        if timeout == 0:
            self._impatient.append(waiter)
        elif timeout is not None:
            stop = self._client.backend.call_later(timeout, lambda: self._turn_away(waiter))
        try:
            async with self._session:
                return await granted
        except asyncio.CancelledError:
            if not granted.cancelled() and not granted.exception() and granted.result():
                self.leave()
            self._turn_away(waiter)
            raise
        finally:
            if stop:
                stop()

    def leave(self) -> None:
        self._holding -= 1
        if self._key.limit.concurrency:
            self._wake.set()

    async def returned(self) -> None:
        """Wait, briefly, until the store knows of those who have left."""
        if self._key.limit.concurrency and not self._task.done():
            self._releases.append(returned := self.loop.create_future())
            await asyncio.wait([returned], timeout=_RELEASE_PATIENCE)

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        key = self._key
        with ExitStack() as stack:
            stack.callback(self._refuse, StoreUnavailable("the connection to the store was closed"))
            stack.callback(self._session.parts.pop, key)
            stack.callback(self._session.store.listen(register_topic(key.name), self._hear))
            if report := _reporters.get(self._client):
                report(self._id, key)
                stack.callback(report, self._id, None)
            if key.limit.concurrency and (other := blocking.background_loop()) is not self.loop:
                stack.callback(asyncio.run_coroutine_threadsafe(self._cover(), other).cancel)
            while self._in_use or await self._sleep(_LINGER, None):
                self._wake.clear()
                wait = await self._try_turn() if self._in_use else None
                if self._in_use:
                    renewal = PLACE_TIME if self._waiters else key.lease
                    await self._sleep(min(renewal, key.lease) / 3000, wait)

    async def _cover(self) -> None:
        """On another thread's loop, renew the holders' places while their own loop is blocked."""
        lease = self._key.lease

        def renew(shares: Shares, now: int) -> bool:
            if holding := shares.holders.get(self._id):
                holding.until = now + lease
            return holding is not None

        while not self.loop.is_closed():
            await asyncio.sleep(lease / 8000)
            overdue = monotonic() - self._written_at - lease / 2000
            if self._listed and 0 < overdue <= self._max_stall:
                with suppress(StoreError):
                    await change_shares(self._client, self._key, renew)

    @property
    def _in_use(self) -> bool:
        return bool(self._waiters or self._releases or self._listed)

    def _hear(self, notification: Notification, groups: Sequence[str]) -> None:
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
        key, waiters = self._key, self._waiters
        register, closed_until = await self._read()
        while True:
            shares = Shares.load(register.data, register.written_at, register.now)
            before, now, seen = self._standing(shares), register.now, next(self._numbers)
            turn = take_turn(
                shares,
                key.limit,
                self._id,
                (waiter.cost for waiter in waiters),
                everyone=waiters.everyone,
                placed=waiters.placed,
                holding=self._holding,
                lease=key.lease,
                now=now,
                closed_until=closed_until,
            )
            after, served = self._standing(shares), list(islice(waiters, turn.served))
            if not served and before.same_as(after, key.lease):
                break
            self._listed, self._written_at = True, monotonic()
            others_wait = any(place.client != self._id for place in shares.line)
            notify = others_wait and before.makes_way_for_others(after, turn)
            register, stored = await _store_shares(self._client, register, shares, key, notify)
            if stored:
                break
        self._listed = bool(after.holding or after.waiters)
        self._answer(served, seen)
        if turn.places_all:
            waiters.place(before=seen)
        if turn.look_at is None:
            return None
        return max(0, turn.look_at - max(now, register.now)) / 1000

    async def _read(self) -> tuple[Register, int]:
        """Our register, and the end of any hold on all groups."""
        key = self._key
        if not key.group or not self._waiters:
            return await _read_register(self._client, key.name, key.group), 0
        register, whole = await asyncio.gather(
            _read_register(self._client, key.name, key.group),
            _read_register(self._client, key.name, ""),
        )
        return register, Shares.load(whole.data, whole.written_at, whole.now).held_until

    def _standing(self, shares: Shares) -> _Standing:
        holding = shares.holders.get(self._id)
        for index, place in enumerate(shares.line):
            if place.client == self._id:
                waiters, position, place_until = place.waiters, index, place.until
                break
        else:
            waiters = position = place_until = 0
        count, until = (holding.count, holding.until) if holding else (0, 0)
        return _Standing(count, until, waiters, position, place_until)

    def _answer(self, served: list[_Waiter], seen: int) -> None:
        """`seen` is above the number of every waiter that the turn knew of."""
        for waiter in served:
            self._waiters.discard(waiter)
            if waiter.granted.done():  # it gave up during the round trip, so its place goes back
                self._wake.set()
            else:
                self._holding += 1
                waiter.granted.set_result(True)
        for waiter in self._impatient:
            if waiter.number < seen and not waiter.granted.done():
                self._turn_away(waiter)
        self._impatient = [waiter for waiter in self._impatient if not waiter.granted.done()]

    def _turn_away(self, waiter: _Waiter) -> None:
        self._waiters.discard(waiter)
        self._wake.set()
        if not waiter.granted.done():
            waiter.granted.set_result(False)

    def _refuse(self, error: Exception) -> None:
        for waiter in list(self._waiters):
            self._waiters.discard(waiter)
            if not waiter.granted.done():
                waiter.granted.set_exception(error)


@dataclass(frozen=True, slots=True)
class _Standing:
    """What a register says of one client."""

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


def count_waiters(session: Session) -> int:
    """How many callers on a session's event loop are waiting for a limiter."""
    parts = list(session.parts.values())
    return sum(part.waiting for part in parts if isinstance(part, LimiterClient))


def report_use(client: Client, report: Callable[[str, LimiterKey | None], None]) -> None:
    """Call `report` with the id and the key of each new `LimiterClient`, before it writes anything,
    and with its id and None once it has closed."""
    _reporters[client] = report


async def remove_client(client: Client, id: str, key: LimiterKey) -> None:
    """Return the places of a `LimiterClient` whose process has died."""

    def remove(shares: Shares, now: int) -> bool:
        shares.holders.pop(id, None)
        shares.line = [place for place in shares.line if place.client != id]
        return True  # in any case, so that a write which is still on its way is refused

    await change_shares(client, key, remove, notify=True)


async def change_shares(
    client: Client, key: LimiterKey, change: Callable[[Shares, int], bool], *, notify: bool = False
) -> None:
    """Apply `change`, which also gets the store's time, and says whether to write the result."""
    register, stored = await _read_register(client, key.name, key.group), False
    while not stored:
        shares = Shares.load(register.data, register.written_at, register.now)
        if not change(shares, register.now):
            return
        register, stored = await _store_shares(client, register, shares, key, notify)


async def _read_register(client: Client, name: str, group: str) -> Register:
    return await client.ask(lambda store: store.swap(name, group, None))


async def _store_shares(
    client: Client, register: Register, shares: Shares, key: LimiterKey, notify: bool
) -> tuple[Register, bool]:
    """Write, unless someone has since `register` was read. Returns it anew, and whether we did.

    If the reply is lost and another write follows ours, this answers False. The cost is then spent
    twice, which errs on the safe side.
    """
    keep = shares.needed_until(key.limit, register.now) - register.now + _SPARE_TIME
    write = RegisterWrite(register.revision, meta.new_id(), shares.dump(), keep, notify)
    latest = await client.ask(lambda store: store.swap(register.name, register.group, write))
    return latest, latest.revision == write.revision
