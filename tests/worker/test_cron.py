"""Schedules: one job a tick, with no leader."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from asyncqueue import App, ConfigurationError, Cron, Fail, Worker, current_job
from asyncqueue.api.app import state_of
from asyncqueue.api.call import spec_of
from asyncqueue.api.plan import Plan
from asyncqueue.api.schedules import Schedules
from asyncqueue.values import checks
from tests.support import RedisServer, eventually
from tests.support.jobs import WAIT, counts, drain, recorder, shared_stores

BEAT = timedelta(milliseconds=100)
MONTH = timedelta(days=30)
NEW_YORK = ZoneInfo("America/New_York")


def declare(app, ticks, expression=None, *, name="beat", **options):
    """Declare a schedule whose jobs note their nominal times."""
    if expression is None:
        options = {"every": BEAT, "catch_up": "all", **options}

    @app.cron(expression, name=name, **options)
    async def beat() -> None:
        ticks.append(current_job().tick)


async def more(ticks, number=3):
    wanted = len(ticks) + number
    await eventually(lambda: len(ticks) >= wanted)


async def unbroken(ticks):
    """Wait for the stragglers. After a tick that was doubled or dropped, this never holds."""
    await eventually(lambda: {later - tick for tick, later in pairwise(sorted(ticks))}, {BEAT})


async def no_worker_since(app, id, tick):
    """Put a schedule's cursor back, as if the last worker had stopped just before that tick."""
    schedules = Schedules(state_of(app).client, "default")
    _, (stored,) = await schedules.read(ids=[id])
    plan = Plan.read(stored).model_copy(update={"cursor": checks.instant("tick", tick)})
    assert await schedules.write([plan.write(id, stored.revision)]) == []


async def schedule_ids(app):
    return [schedule.id for schedule in await app.schedules()]


async def test_a_new_schedule_does_not_fire_for_the_past(app):
    ticks = []
    declare(app, ticks, "0 9 29 2 *", tz="Europe/Paris", catch_up="all")
    await drain(app)

    (info,) = await app.schedules()
    assert (info.id, info.task, info.declared, info.last_job) == ("beat", "beat", True, None)
    assert info.next_at > datetime.now(UTC)
    assert f"{info.next_at:%m-%d %H:%M}" == "02-29 08:00"
    assert ticks == []


@pytest.mark.slow
async def test_five_workers_make_one_job_a_tick_though_none_is_kept_and_one_restarts(app):
    ticks = []
    declare(app, ticks, keep=0)
    async with AsyncExitStack() as stack:
        for _ in range(4):
            await stack.enter_async_context(Worker(app))
        for _ in range(4):
            async with Worker(app):
                await more(ticks, 2)
                await app.prune()
        await unbroken(ticks)


async def test_a_failing_handler_does_not_stop_its_schedule(app):
    ticks = []

    @app.cron(every=BEAT, catch_up="all")
    async def broken() -> None:
        ticks.append(current_job().tick)
        raise Fail("no")

    async with Worker(app):
        await more(ticks)
        await unbroken(ticks)


@pytest.mark.parametrize("missed", [1, 100])
async def test_missed_ticks_catch_up_once_unless_the_policy_says_otherwise(app, missed):
    ticks = {"default": [], "none": [], "all": []}

    @app.cron(every=MONTH, name="default")
    async def by_default() -> None:
        ticks["default"].append(current_job().tick)

    for policy in ["none", "all"]:
        declare(app, ticks[policy], name=policy, every=MONTH, catch_up=policy)
    await drain(app)
    coming = (await app.schedules())[0].next_at
    owed = [coming - back * MONTH for back in range(missed, 0, -1)]
    for id in ticks:
        await no_worker_since(app, id, owed[0])

    await asyncio.gather(drain(app, concurrency=20), drain(app, concurrency=20))

    assert (ticks["default"], ticks["none"], sorted(ticks["all"])) == (owed[-1:], [], owed)
    assert {schedule.next_at for schedule in await app.schedules()} == {coming}


async def test_a_schedule_that_does_not_catch_up_still_fires_on_time(app):
    ticks = []
    declare(app, ticks, catch_up="none")
    async with Worker(app):
        await more(ticks, 2)
    assert len(set(ticks)) == len(ticks)


async def test_without_overlap_ticks_are_skipped_while_the_last_job_is_unfinished(app):
    ticks, others, release = [], [], asyncio.Event()
    declare(app, others)

    @app.cron(every=BEAT, overlap=False)
    async def slow() -> None:
        ticks.append(current_job().tick)
        await release.wait()

    async with Worker(app):
        await more(ticks, 1)
        await more(others, 4)
        assert len(ticks) == 1
        release.set()
        await more(ticks, 1)
    assert ticks[1] - ticks[0] > BEAT


async def test_schedules_are_added_changed_moved_and_removed_at_run_time(app):
    record, ran = recorder(app)
    async with Worker(app, queues=["default", "other"]):
        await app.schedule("report", Cron(every=BEAT), record.call("old"))
        await eventually(lambda: "old" in ran)

        await app.schedule("report", Cron(every=BEAT), record.options(queue="other").call("new"))
        await eventually(lambda: "new" in ran)
        (info,) = await app.schedules()
        assert (info.queue, info.arguments, info.declared) == ("other", {"value": "new"}, False)

        assert [await app.unschedule("report"), await app.unschedule("report")] == [True, False]
        removed = (await app.queue().info()).at
        await app.schedule("clock", Cron(every=BEAT), record.call("clock"))
        await eventually(lambda: ran.count("clock") >= 2)

    assert await schedule_ids(app) == ["clock"]
    assert max([info.enqueued_at async for info in app.queue("other").jobs()]) <= removed


async def test_setting_a_schedule_again_loses_no_tick_that_is_owed(app):
    record, ran = recorder(app)
    await app.schedule("report", Cron(every=MONTH), record.call(1))
    await no_worker_since(app, "report", (await app.schedules())[0].next_at - MONTH)
    await app.schedule("report", Cron(every=MONTH), record.call(1))
    await drain(app)
    assert ran == [1]


@pytest.mark.slow
@pytest.mark.stores("memory", "redis", "postgres")
async def test_more_schedules_than_a_batch_each_fire_once(app):
    record, ran = recorder(app)
    cron = Cron(every=MONTH)
    missed = checks.instant("tick", cron.next_after(datetime.now(UTC)) - MONTH)
    plans = [
        Plan.of(cron, spec_of(record.call(n))).model_copy(update={"cursor": missed})
        for n in range(700)
    ]
    for chunk in (range(350), range(350, 700)):
        await Schedules(state_of(app).client, "default").write(
            [plans[n].write(str(n), None) for n in chunk]
        )

    await asyncio.gather(drain(app, concurrency=100), drain(app, concurrency=100))

    assert sorted(ran) == list(range(700))
    assert len(await app.schedules()) == 700


@pytest.mark.slow
async def test_ten_thousand_schedules_cost_an_idle_worker_no_more_than_one():
    async def idle_cost(server, schedules):
        """Commands run and bytes sent for each look at the queue."""
        app = App(server.url, prefix=f"p{schedules}")
        record, _ = recorder(app)
        plan = Plan.of(Cron("0 0 29 2 *"), spec_of(record.call(0)))
        await Schedules(state_of(app).client, "default").put(
            dict.fromkeys(map(str, range(schedules)), plan)
        )

        # A short lease makes a worker look more often.
        async with Worker(app, lease=0.5):
            while True:
                server.command("CONFIG", "RESETSTAT")
                await asyncio.sleep(1.2)
                stats = server.info("stats", "commandstats")
                scripts = stats.get("cmdstat_evalsha", {}).get("calls", 0)
                if 0 < scripts <= 3:  # past its start-up
                    break
        return stats["total_commands_processed"] / scripts, stats[
            "total_net_output_bytes"
        ] / scripts

    with RedisServer() as server:
        async with asyncio.timeout(3 * WAIT):
            one, many = await idle_cost(server, 1), await idle_cost(server, 10_000)
    assert many[0] < 2 * one[0]
    assert many[1] < one[1] + 1000


@shared_stores
async def test_a_schedule_removed_from_the_code_stops_and_run_time_ones_stay(make_app):
    old, new, ticks = make_app(), make_app(), []
    declare(old, ticks, every=MONTH)
    record, _ = recorder(new)
    await new.schedule("by hand", Cron(every=MONTH), record.call(0))
    await drain(old)
    await no_worker_since(old, "beat", (await old.schedules())[0].next_at - MONTH)

    async with Worker(new):
        await eventually(lambda: schedule_ids(new), ["by hand"])

    assert await new.queue().counts() == counts()


@shared_stores
@pytest.mark.slow
async def test_a_rolling_deploy_neither_doubles_nor_drops_a_tick(make_app):
    old, new = make_app(), make_app()
    kept, added = [], []
    for app in (old, new):
        declare(app, kept, name="kept")
    declare(old, [], name="removed", every=MONTH)
    declare(new, added, name="added")
    first, second = Worker(old), Worker(new)

    async with AsyncExitStack() as stack:
        stack.push_async_callback(first.stop)
        await first.start()
        await more(kept)
        await stack.enter_async_context(second)
        await more(kept)
        # An old worker that restarts in mid-deploy must not undo the new code's schedule.
        async with Worker(old):
            await more(kept)
        await first.stop()
        await more(added)
        await eventually(lambda: schedule_ids(new), ["added", "kept"], timeout=2 * WAIT)
        await more(kept)
        await unbroken(kept)
        await unbroken(added)


@shared_stores
async def test_a_schedule_outlives_the_code_that_wrote_it_while_other_code_declares_it(make_app):
    first, second, third = make_app(), make_app(), make_app()
    for app in (first, second):
        declare(app, [], name="shared", every=MONTH)
    declare(second, [], name="extra", every=MONTH)
    recorder(third)

    async with Worker(first):
        await eventually(lambda: schedule_ids(first), ["shared"])
        await drain(second)
        await drain(third)
        assert await schedule_ids(third) == ["shared"]
    await drain(third)
    assert await schedule_ids(third) == []


def ticks_on(day, expression):
    cron = Cron(expression, tz="America/New_York")
    moment = datetime.fromisoformat(day).replace(tzinfo=NEW_YORK) - timedelta(seconds=1)
    ticks = []
    while f"{(moment := cron.next_after(moment)):%F}" == day:
        ticks.append(f"{moment:%H:%M %Z}")
    return ticks


def test_ticks_follow_the_clocks_when_they_change():
    hourly = ticks_on("2026-11-01", "0 * * * *")
    assert len(hourly) == len(set(hourly)) == 25
    assert ticks_on("2026-11-01", "30 1 * * *") == ["01:30 EDT"]
    assert ticks_on("2026-03-08", "30 2 * * *") == ["03:00 EDT"]


async def test_workers_run_the_ticks_of_days_when_the_clocks_changed(app):
    cases = {"0 * 3 11 *": 25, "30 1 3 11 *": 1, "30 2 10 3 *": 1}
    ticks = {expression: [] for expression in cases}
    for expression in cases:
        options = {"name": expression, "tz": "America/New_York", "catch_up": "all"}
        declare(app, ticks[expression], expression, **options)
    await drain(app)
    for info in await app.schedules():
        await no_worker_since(app, info.id, info.cron.next_after(datetime(2024, 1, 2, tzinfo=UTC)))

    await drain(app, concurrency=20)

    assert {name: sum(tick.year == 2024 for tick in ticks[name]) for name in cases} == cases


@pytest.mark.stores("memory")
async def test_a_bad_expression_or_zone_is_refused_where_it_is_declared(app):
    for expression, options in [("61 * * * *", {}), ("* *", {}), ("* * * * *", {"tz": "Mars"})]:
        with pytest.raises(ConfigurationError):
            app.cron(expression, **options)
