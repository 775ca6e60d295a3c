"""A limiter's rules, played out by clients that act in a random order on a virtual clock."""

import random

import pytest

from asyncqueue import Limit
from asyncqueue.values.shares import Demand, Shares, take_turn

COUNT, PERIOD, CONCURRENCY = 20, 1000, 4


@pytest.mark.parametrize("seed", range(20))
def test_limits_hold_and_every_waiter_is_served(seed):
    rng = random.Random(seed)
    limit = Limit(rate=f"{COUNT}/s", concurrency=CONCURRENCY)
    waiting = {client: [] for client in "abc"}
    holding = dict.fromkeys(waiting, 0)
    placed = dict.fromkeys(waiting, 0)
    data, written_at, now, grants, longest = b"", 0, 1, [], 0

    for _ in range(1500):
        now += rng.randrange(20)
        client = rng.choice("abc")
        mine = waiting[client]
        holding[client] -= rng.randint(0, holding[client])
        if len(mine) < 3:  # one client asks for nearly the whole rate, and the others for little
            mine.append((rng.randint(15, COUNT) if client == "a" else 1, now))
        shares = Shares.load(data, written_at, now)
        costs = [cost for cost, _ in mine]
        turn = take_turn(
            shares,
            limit,
            client,
            costs,
            everyone=Demand(len(costs), sum(costs)),
            placed=Demand(placed[client], sum(costs[: placed[client]])),
            holding=holding[client],
            lease=9000,
            now=now,
        )
        placed[client] = (len(costs) if turn.places_all else placed[client]) - turn.served
        now = written_at = now + rng.randrange(5)  # the write takes time
        data = shares.dump()

        grants += [(now, cost) for cost in costs[: turn.served]]
        holding[client] += turn.served
        del mine[: turn.served]
        assert sum(holding.values()) <= CONCURRENCY
        assert sum(cost for at, cost in grants if at > now - PERIOD) <= COUNT
        longest = max(longest, *(now - since for _, since in mine), 0)

    # At worst a waiter is behind two whole runs of the large client's three.
    assert longest < 9 * PERIOD
    assert sum(cost for _, cost in grants) > 0.6 * COUNT * now / PERIOD


def test_a_turn_reads_only_the_costs_of_those_it_serves_and_one_more():
    costs, shares, crowd = iter([2] * 1000), Shares(), Demand(1000, 2000)
    limit = Limit(concurrency=CONCURRENCY)
    take_turn(shares, limit, "a", costs, everyone=crowd, placed=Demand(), holding=0, lease=9, now=1)
    assert len(list(costs)) == 1000 - CONCURRENCY - 1
    assert [(place.waiters, place.cost) for place in shares.line] == [(996, 1992)]
