"""A crontab ticks when Celery's would."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import celery as real
import pytest
from celery.schedules import crontab as real_crontab

from asyncqueue.celery import crontab
from asyncqueue.celery.schedules import is_tick, timing
from asyncqueue.testing import Harness

FIELDS = {
    "minute": [0, "*/20", "5,35", "50-10/7", [1, 2], "0-59"],
    "hour": [9, "*", "*/5", "22-1", "8-17/3,0", range(4, 6)],
    "day_of_week": ["*", "mon", "mon-fri", "fri-mon", "*/2", "Sunday,3", 6],
    "day_of_month": ["*", 1, "1-7", "13", "*/10", "28-2", "2-30/2", 31],
    "month_of_year": ["*", "*", "*/3", "11-2", "jan-mar", "1,7"],
}


def celerys_ticks(fields, zone, after, count):
    app = real.Celery(set_as_current=False, timezone=zone)
    for _ in range(count):
        now = after.astimezone(ZoneInfo(zone))
        schedule = real_crontab(**fields, nowfun=lambda now=now: now, app=app)
        after = after.astimezone(UTC) + schedule.remaining_estimate(now)
        yield after


def our_ticks(fields, zone, after, count):
    schedule = crontab(**fields)
    while count:
        after = timing(schedule, zone).next_after(after)
        if is_tick(schedule, zone, after):
            count -= 1
            yield after.astimezone(UTC)


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata"])
def test_random_crontabs_tick_as_celerys_do(zone):
    choose = random.Random(zone)
    for _ in range(100):
        fields = {name: choose.choice(values) for name, values in FIELDS.items()}
        start = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(minutes=choose.randrange(500_000))
        arguments = fields, zone, start, 12
        assert [*our_ticks(*arguments)] == [*celerys_ticks(*arguments)], (fields, start)


@pytest.mark.parametrize("month", [3, 10])
def test_a_daily_crontab_follows_the_clocks_as_celerys_does(month):
    arguments = {"minute": 30, "hour": 7}, "Europe/Paris", datetime(2030, month, 24, tzinfo=UTC), 10
    assert [*our_ticks(*arguments)] == [*celerys_ticks(*arguments)]


@pytest.mark.parametrize("field", [{"minute": 60}, {"day_of_week": 7}, {"hour": "a"}, {"hour": ""}])
def test_a_field_that_celery_refuses_is_refused(field):
    with pytest.raises(Exception, match=r"\w"):
        real_crontab(**field)
    with pytest.raises(ValueError, match="crontab"):
        crontab(**field)


async def test_a_worker_runs_the_second_monday_once_a_month(celery):
    runs = []

    def report(kind):
        runs.append(kind)

    report.__module__ = "reports"  # this module imports Celery, which one of tasks may not
    celery.task(name="report")(report)
    second_monday = crontab(minute=0, hour=9, day_of_month="8-14", day_of_week="mon")
    celery.conf.beat_schedule = {"m": {"task": "report", "schedule": second_monday, "args": ["m"]}}
    with Harness(celery.load_asyncqueue(), start=datetime(2030, 3, 1, tzinfo=UTC)) as harness:
        await harness.advance(timedelta(days=61))  # the 1st of April is a Monday
    assert runs == ["m", "m"]
