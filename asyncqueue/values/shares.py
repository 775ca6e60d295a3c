"""A named limiter's state, and the rules by which processes take their shares of it.

Each event loop that uses a limiter is a party. The state lists no single waiter or holder, only
each party's totals, so it stays small however many there are.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

from asyncqueue.values.limits import Limit, window_of

PLACE_TIME = 3_000
"""How long a place in line outlasts its party's last write, and so a dead party holds it up."""


@dataclass(slots=True)
class Place:
    """The waiters that a party had when it joined the line, less those served since."""

    party: str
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
                party: Holding(count, until)
                for party, (count, until) in holders.items()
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


@dataclass(frozen=True, slots=True)
class Turn:
    served: int
    """How many of the party's first waiters may go ahead, once the new state is stored."""
    look_at: int | None
    """When the next of them might, if time alone can bring that about."""


def take_turn(
    shares: Shares,
    limit: Limit,
    party: str,
    costs: Sequence[int],
    *,
    holding: int,
    lease: int,
    now: int,
    closed_until: int = 0,
) -> Turn:
    """Serve the party's waiters, whose `costs` are in order, and bring its entries up to date.

    Room is set aside for those ahead in line, so no stream of small costs can starve a large one.
    """
    _slide(shares, limit, now)
    index = next((n for n, place in enumerate(shares.line) if place.party == party), None)
    ahead = shares.line[:index]
    behind = [] if index is None else shares.line[index + 1 :]
    entitled = len(costs) if index is None else min(len(costs), shares.line[index].waiters)

    count = window_of(limit)[0]
    spent = sum(cost for _, cost in shares.starts)
    tokens = count - spent - sum(place.cost for place in ahead)
    others = sum(each.count for name, each in shares.holders.items() if name != party)
    slots = (limit.concurrency or 0) - others - holding - sum(place.waiters for place in ahead)
    closed_until = max(closed_until, shares.held_until)

    served = 0
    while closed_until <= now and served < len(costs):
        if served == entitled:  # those who came later go behind the rest of the line
            tokens -= sum(place.cost for place in behind)
            slots -= sum(place.waiters for place in behind)
            ahead, behind, entitled = ahead + behind, [], len(costs)
        if (count and costs[served] > tokens) or (limit.concurrency and slots < 1):
            break
        tokens, slots, served = tokens - costs[served], slots - 1, served + 1

    shares.granted = sum(costs[:served]) if count else 0
    shares.holders.pop(party, None)
    if limit.concurrency and holding + served:
        shares.holders[party] = Holding(holding + served, now + lease)
    if served >= entitled:
        ahead, behind, entitled = ahead + behind, [], len(costs)
    left = costs[served:entitled]
    mine = [Place(party, len(left), sum(left), now + PLACE_TIME)] if left else []
    shares.line = [*ahead, *mine, *behind]

    if not left:
        return Turn(served, None)
    if closed_until > now:
        return Turn(served, closed_until)
    lacking = left[0] - tokens if count else 0
    return Turn(served, _freed_at(shares, limit, lacking, now) if lacking > 0 else None)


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
