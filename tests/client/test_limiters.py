"""Named limiters, shared by several apps as by separate processes."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from asyncqueue import ConfigurationError, Limit, LimiterInfo
from tests.support import Python, eventually
from tests.support.jobs import HOUR, WAIT, shared_stores, skip_ahead
from tests.support.processes import PREFIX_VARIABLE
from tests.support.programs import ROOT


async def has_room(limiter, **options):
    try:
        async with limiter.acquire(timeout=0, **options):
            return True
    except TimeoutError:
        return False


async def waiters(app, number):
    async def probe():
        return sum(each.waiters for each in await app.limiters())

    await eventually(probe, number)


@shared_stores
async def test_a_concurrency_holds_across_apps_and_threads(make_app):
    limiters = [make_app().limiter("provider", Limit(concurrency=3)) for _ in range(3)]
    inside, seen = set(), []

    def enter(n):
        inside.add(n)
        seen.append(len(inside))

    async def use(n):
        async with limiters[n % 3].acquire(timeout=WAIT):
            enter(n)
            await eventually(lambda: 3 in seen)
            inside.remove(n)

    def use_sync(n):
        with limiters[0].acquire_sync(timeout=WAIT):
            enter(n)
            inside.remove(n)

    await asyncio.gather(*map(use, range(18)), *(asyncio.to_thread(use_sync, -n) for n in (1, 2)))
    assert (len(seen), max(seen)) == (20, 3)


async def test_costs_count_against_the_rate_and_each_group_has_its_own(app):
    limiter = app.limiter("provider", Limit(rate="10/h"))

    assert [await has_room(limiter, cost=cost) for cost in (6, 5, 4, 1, 0)] == [1, 0, 1, 0, 1]
    assert [await has_room(limiter, cost=10, group=group) for group in "aab"] == [1, 0, 1]
    assert await has_room(app.limiter("another", Limit(rate="10/h")))


async def test_a_waiter_goes_ahead_once_the_rate_frees(app):
    limiter = app.limiter("provider", Limit(rate="2/100ms"))

    async def use():
        async with limiter.acquire(timeout=WAIT):
            return asyncio.get_running_loop().time()

    began = asyncio.get_running_loop().time()
    starts = await asyncio.gather(*(use() for _ in range(6)))
    assert starts == sorted(starts)
    assert starts[-1] - began >= 0.2


@shared_stores
async def test_a_large_cost_is_not_starved_by_small_ones(make_app):
    limit = Limit(rate="20/200ms")
    small, large = (make_app().limiter("provider", limit) for _ in range(2))
    busy = asyncio.Event()

    async def nibble():
        while True:
            async with small.acquire():
                busy.set()

    nibblers = [asyncio.create_task(nibble()) for _ in range(3)]
    try:
        await busy.wait()
        async with large.acquire(cost=20, timeout=WAIT):
            assert not any(each.done() for each in nibblers)
    finally:
        for each in nibblers:
            each.cancel()
        await asyncio.wait(nibblers)


async def test_a_wait_that_times_out_or_is_cancelled_takes_nothing(app):
    limiter = app.limiter("provider", Limit(concurrency=1))

    async def use(timeout):
        async with limiter.acquire(timeout=timeout):
            pass

    async with limiter.acquire():
        with pytest.raises(TimeoutError, match="'provider' had no room"):
            await use(0.05)
        await waiters(app, 0)
        cancelled = asyncio.create_task(use(None))
        await waiters(app, 1)
        assert await app.limiters() == [
            LimiterInfo(name="provider", group=None, holders=1, waiters=1, held_until=None)
        ]
        cancelled.cancel()
        await waiters(app, 0)
    assert await has_room(limiter)


async def test_a_hold_stops_one_group_or_all(app):
    limiter = app.limiter("provider", Limit(rate="100/s"))

    await limiter.hold(HOUR, group="a")
    await limiter.hold(0, group="a")
    assert [await has_room(limiter, group=group) for group in ("a", "b", None)] == [0, 1, 1]
    await asyncio.to_thread(limiter.hold_sync, HOUR)
    assert [await has_room(limiter, group=group) for group in ("b", None)] == [0, 0]


@pytest.mark.stores("memory")
async def test_a_hold_ends_and_a_holder_outlasts_its_lease(app):
    limiter = app.limiter("provider", Limit(concurrency=1), lease=0.3)
    await limiter.hold(HOUR)
    skip_ahead(app, HOUR)

    async with limiter.acquire(timeout=0), AsyncExitStack() as stack:
        rival = app.limiter("provider", Limit(concurrency=1), lease=60)
        with pytest.raises(TimeoutError):
            await stack.enter_async_context(rival.acquire(timeout=0.7))


@pytest.mark.stores("memory", "redis", "sqlite")
async def test_a_holder_that_blocks_its_event_loop_keeps_its_place(app):
    limiter = app.limiter("provider", Limit(concurrency=1), lease=0.5)
    async with limiter.acquire():
        with pytest.raises(TimeoutError), limiter.acquire_sync(timeout=1.2):  # blocks this loop
            pass
    await eventually(lambda: has_room(limiter))


@pytest.mark.stores("memory")
async def test_many_waiters_are_served_in_order_though_some_give_up(app):
    limiter, served = app.limiter("provider", Limit(concurrency=3)), []

    async def use(number):
        async with limiter.acquire():
            served.append(number)
            if number % 10 == 0:
                users[number + 9].cancel()

    users = [asyncio.create_task(use(number)) for number in range(200)]
    await asyncio.wait(users, timeout=WAIT)
    assert served == [number for number in range(200) if number % 10 != 9]
    assert [(each.holders, each.waiters) for each in await app.limiters()] == [(0, 0)]


HOLDER = """
import time
from asyncqueue import Limit
from tests.support import app_from_env

with app_from_env().limiter("provider", Limit(concurrency=1), lease=1).acquire_sync():
    print("holding", flush=True)
    time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.stores("redis", "sqlite", "postgres")
async def test_a_killed_holders_share_returns(app, store_url, prefix):
    limiter = app.limiter("provider", Limit(concurrency=1))
    env = {"ASYNCQUEUE_URL": store_url, PREFIX_VARIABLE: prefix}
    with Python("-c", HOLDER, env=env, cwd=ROOT) as holder:
        await eventually(lambda: "holding" in holder.output)
        holder.kill()
    async with limiter.acquire(timeout=WAIT):
        assert [each.holders for each in await app.limiters()] == [1]


@pytest.mark.stores("memory")
async def test_what_could_never_be_granted_is_refused(app):
    with pytest.raises(ConfigurationError, match="a rate or a concurrency"):
        app.limiter("provider", Limit())
    limiter = app.limiter("provider", Limit(rate="10/s"))
    for cost, complaint in [(11, "over the whole rate"), (-1, "whole number"), (1.5, "whole")]:
        with pytest.raises(ConfigurationError, match=complaint):
            await has_room(limiter, cost=cost)
    assert await app.limiters() == []
