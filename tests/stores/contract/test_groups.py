"""What an operator asks about groups, and about a queue as a whole."""

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.records import (
    Presence,
    ScheduleWrite,
    StoredSchedule,
    TaskStats,
)
from asyncqueue.stores.contract.store import HISTORY_MINUTES
from asyncqueue.values.limits import Limit, Limits
from tests.stores.contract.driver import HOUR, QUEUE, Claimer, add, find, job, listed


async def test_groups_come_largest_first_with_their_waits_and_holds(store):
    worker = Claimer(store)
    assert await store.groups(QUEUE, 10) == []
    await store.set_limits(QUEUE, "declared", Limits(group_limit=Limit(concurrency=1)))
    await add(store, "held", group="held")
    await worker.settle(await worker.take(), "retry", delay=HOUR, hold="group")
    await add(store, "running", group="only running")
    await add(store, "b1", "b2", "b3", group="b")
    assert await worker.take(5) == ["running", "b1"]
    await add(store, "a1", group="a", priority=-1)
    await add(store, "a2", "a3", group="a")
    await add(store, *range(5))

    a, b, held = await store.groups(QUEUE, 10)
    assert [(each.name, each.waiting, each.active) for each in (a, b, held)] == [
        ("a", 3, 0),
        ("b", 2, 1),
        ("held", 0, 0),
    ]
    assert a.oldest_ready_at == (await find(store, "a1")).ready_at
    assert (a.held_until, held.oldest_ready_at) == (None, None)
    assert held.held_until == (await find(store, "held")).ready_at
    assert await store.groups(QUEUE, 1) == [a]


async def test_a_groups_jobs_are_listed_in_order_and_page_by_page(store):
    worker = Claimer(store)
    jobs = [
        job(f"{group}{priority}{n}", group=group, priority=priority, task=f"t{n % 2}")
        for n in range(3)
        for priority in (0, 5, -5)
        for group in ("g", "g ", "", "h")
    ]
    await store.add(QUEUE, jobs)
    for group in ("g", ""):
        expected = [f"{group}{priority}{n}" for priority in (5, 0, -5) for n in range(3)]
        for limit in (2, 3, 100):
            assert await listed(store, group=group, limit=limit) == expected
            assert await listed(store, group=group, limit=limit, reverse=True) == expected[::-1]
    assert await listed(store, group="g", task="t1", limit=1) == ["g51", "g01", "g-51"]
    assert await listed(store, group="nobody") == []

    page, cursor = await store.scan(QUEUE, "waiting", group="g", limit=3)
    await store.change(QUEUE, Change("cancel", [each.id for each in page]))
    page, _ = await store.scan(QUEUE, "waiting", group="g", limit=1, cursor=cursor)
    assert [each.id for each in page] == ["g00"]

    await worker.take(4)
    assert await listed(store, "cancelled", group="g", limit=2) == ["g50", "g51", "g52"]
    assert await listed(store, "active", group="h") == ["h50"]


async def test_a_queue_is_removed_only_when_nothing_is_left_in_it(store):
    worker = Claimer(store)
    assert await store.remove("unknown")
    await add(store, "job")
    assert not await store.remove(QUEUE)
    await worker.settle(await worker.take())
    assert not await store.remove(QUEUE)
    await store.change(QUEUE, Change("delete", ["job"]))

    await store.write_schedules(QUEUE, [ScheduleWrite("s", None, StoredSchedule("s", "r", 1, b""))])
    assert not await store.remove(QUEUE)
    await store.write_schedules(QUEUE, [ScheduleWrite("s", "r", None)])

    await worker.exchange(presence=Presence(b"{}", HOUR))
    assert not await store.remove(QUEUE)
    await worker.exchange(leaving=True)

    await store.add_callbacks(QUEUE, [("nobody", b"1")])
    assert not await store.remove(QUEUE)
    await store.acknowledge(QUEUE, [each.id for each in await store.endings(QUEUE)])

    await store.set_paused(QUEUE, True)
    await store.set_limits(QUEUE, "override", Limits(limit=Limit(concurrency=1)))
    minute = (await store.inspect(QUEUE)).now // 60_000
    await store.add_task_stats(QUEUE, [TaskStats("t", minute, completed=1)])
    assert await store.remove(QUEUE)
    assert await store.queues() == []
    state = await store.inspect(QUEUE)
    assert (state.paused, state.override) == (False, None)
    assert await store.queue_stats(QUEUE, 5) == await store.tasks_with_stats(QUEUE) == []

    await add(store, "again")
    assert await store.queues() == [QUEUE]
    assert await worker.take() == ["again"]


async def test_a_tasks_stats_add_up_by_minute_and_old_ones_go(store):
    await add(store, "job")
    minute = (await store.inspect(QUEUE)).now // 60_000
    assert await store.tasks_with_stats(QUEUE) == []
    for longest in (9, 4):
        await store.add_task_stats(
            QUEUE,
            [
                TaskStats("b é", minute, completed=2, failed=1, ran=3 * 10**10, longest=longest),
                TaskStats("b é", minute - 30, retried=1, ran=1, longest=1),
                TaskStats("a", minute, completed=1),
                TaskStats("a", minute, failed=1),
                TaskStats("old", minute - HISTORY_MINUTES - 5, completed=1),
            ],
        )
    latest = TaskStats("b é", minute, completed=4, failed=2, ran=6 * 10**10, longest=9)
    earlier = TaskStats("b é", minute - 30, retried=2, ran=2, longest=1)
    assert await store.task_stats(QUEUE, "b é", 60) == [earlier, latest]
    assert await store.task_stats(QUEUE, "b é", 10) == [latest]
    assert await store.task_stats(QUEUE, "a", 10) == [TaskStats("a", minute, 2, 2)]
    assert await store.task_stats("other", "a", 10) == []
    assert await store.tasks_with_stats(QUEUE) == ["a", "b é"]
