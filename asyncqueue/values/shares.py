"""A named limiter's state, and the rules by which processes take their shares of it.

Each event loop that uses a limiter is one of its clients. The state lists no single waiter or
holder, only each client's totals, so it stays small however many there are.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field

from asyncqueue.values.limits import Limit, window_of

PLACE_TIME = 3_000
"""How long a place in line outlasts its client's last write, and so a dead client holds it up."""


@dataclass(slots=True)
class Place:
    """The waiters that a client had when it joined the line, less those served since."""

    client: str
    waiters: int
    cost: int
    until: int


@dataclass(slots=True)
class Holding:
    count: int
    until: int


@dataclass(slots=True)
class Shares:
    """Times are milliseconds on the store's clock."""

    starts: list[tuple[int, int]] = field(default_factory=list)
    """The rate's window: times, each with the cost that was granted then."""
    granted: int = 0
    """The cost that this write grants. Only its next reader knows when the store took it."""
    holders: dict[str, Holding] = field(default_factory=dict)
    line: list[Place] = field(default_factory=list)
    held_until: int = 0

    @classmethod
    def load(cls, data: bytes, written_at: int, now: int) -> Shares:
        """The state as of `now`, without the holders and places that have lapsed."""
        if not data:
            return cls()
        starts, granted, holders, line, held_until = json.loads(data)[:5]
        return cls(
            [*map(tuple, starts), *([(written_at, granted)] if granted else [])],
            0,
            {
                client: Holding(count, until)
                for client, (count, until) in holders.items()
                if until > now
            },
            [place for place in (Place(*each) for each in line) if place.until > now],
            held_until,
        )

    def dump(self) -> bytes:
        return json.dumps(astuple(self), separators=(",", ":")).encode()

    def needed_until(self, limit: Limit, now: int) -> int:
        """When none of this matters any more."""
        ends = [each.until for each in self.holders.values()] + [each.until for each in self.line]
        return max(self.held_until, now + _span(limit), *ends)


@dataclass(slots=True)
class Demand:
    """A number of waiters, and the sum of their costs."""

    waiters: int = 0
    cost: int = 0


@dataclass(frozen=True, slots=True)
class Turn:
    served: int
    """How many of the client's first waiters may go ahead, once the new state is stored."""
    look_at: int | None
    """When the next of them might, if time alone can bring that about."""
    places_all: bool
    """The client's place in line now stands for all the rest of its waiters."""


def take_turn(
    shares: Shares,
    limit: Limit,
    client: str,
    costs: Iterable[int],
    *,
    everyone: Demand,
    placed: Demand,
    holding: int,
    lease: int,
    now: int,
    closed_until: int = 0,
) -> Turn:
    """Serve the client's waiters, and bring its entries up to date.

    `costs` are those of `everyone`, in order; only as many are read as are served, and one more.
    `placed` are the first of the waiters, for whom the client took its place in line. Room is set
    aside for those ahead in line, so no stream of small costs can starve a large one.
    """
    _slide(shares, limit, now)
    index = next((n for n, place in enumerate(shares.line) if place.client == client), None)
    ahead = shares.line[:index]
    behind = [] if index is None else shares.line[index + 1 :]
    entitled = everyone if index is None else placed

    rate = window_of(limit)[0]
    spent = sum(cost for _, cost in shares.starts)
    tokens = rate - spent - sum(place.cost for place in ahead)
    others = sum(each.count for name, each in shares.holders.items() if name != client)
    slots = (limit.concurrency or 0) - others - holding - sum(place.waiters for place in ahead)
    closed_until = max(closed_until, shares.held_until)

    served = granted = lacking = 0
    for cost in costs if closed_until <= now else ():
        if served == entitled.waiters:  # those who came later go behind the rest of the line
            tokens -= sum(place.cost for place in behind)
            slots -= sum(place.waiters for place in behind)
            ahead, behind, entitled = ahead + behind, [], everyone
        lacking = cost - tokens if rate else 0
        if lacking > 0 or (limit.concurrency and slots < 1):
            break
        tokens, slots, served, granted = tokens - cost, slots - 1, served + 1, granted + cost

    shares.granted = granted if rate else 0
    shares.holders.pop(client, None)
    if limit.concurrency and holding + served:
        shares.holders[client] = Holding(holding + served, now + lease)
    if served >= entitled.waiters:
        ahead, behind, entitled = ahead + behind, [], everyone
    left = entitled.waiters - served
    mine = [Place(client, left, entitled.cost - granted, now + PLACE_TIME)] if left else []
    shares.line = [*ahead, *mine, *behind]

    look_at = None
    if left and closed_until > now:
        look_at = closed_until
    elif lacking > 0:
        look_at = _freed_at(shares, limit, lacking, now)
    return Turn(served, look_at, entitled is everyone)


def _span(limit: Limit) -> int:
    """A start counts for its period and a margin, as it does against a queue's rate."""
    period = window_of(limit)[1]
    return period + min(50, -(-period // 50))


def _slide(shares: Shares, limit: Limit, now: int) -> None:
    """Forget old starts, and date those within a hundredth of a period at the last of them."""
    span, grain = _span(limit), max(1, window_of(limit)[1] // 100)
    merged: dict[int, tuple[int, int]] = {}
    for at, cost in shares.starts:
        if at + span > now:
            latest, earlier = merged.get(at // grain, (at, 0))
            merged[at // grain] = max(at, latest), earlier + cost
    shares.starts = list(merged.values())


def _freed_at(shares: Shares, limit: Limit, cost: int, now: int) -> int | None:
    """When this much more of the rate is free; None if those ahead must be served first."""
    for at, spent in [*shares.starts, (now, shares.granted)]:
        if (cost := cost - spent) <= 0:
            return at + _span(limit)
    return None
