"""Cron expressions as people write them."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncqueue import App, ConfigurationError, Cron
from asyncqueue.values.cron import plain_expression

PARIS = ZoneInfo("Europe/Paris")
START = datetime(2026, 1, 1, tzinfo=UTC)


def ticks(cron, moment=START, count=40):
    return [moment := cron.next_after(moment) for _ in range(count)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("0 9 * * SAT-SUN", "0 9 * * 0,6"),
        ("0 9 * * fri-mon,wed", "0 9 * * 0,1,3,5,6"),
        ("0 9 * * MON-SUN", "0 9 * * *"),
        ("0 9 * * 7-2", "0 9 * * 0-2"),
        ("0 9 * * SAT-TUE/2", "0 9 * * 6,1"),
        ("0 22-2 * * *", "0 0,1,2,22,23 * * *"),
        ("50-10/10 * * * *", "0,10,50 * * * *"),
        ("0 0 30-2 NOV-FEB *", "0 0 1,2,30,31 1,2,11,12 *"),
        ("58-1 * * * * *", "0,1,58,59 * * * * *"),
        ("0 0 12 ? * MON", "0 12 * * MON"),
        ("0 12 15 * ?", "0 12 15 * *"),
    ],
)
def test_ranges_wrap_and_a_question_mark_is_a_star(written, meant):
    cron, expected = Cron(written), CronSim(meant, START)
    assert cron.expression == written
    assert ticks(cron) == [next(expected) for _ in range(40)]
    assert next(CronSim(plain_expression(cron), START)) == cron.next_after(START)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("60 9 * * *", "bad minute '60'; that field takes 0-59"),
        ("60 0 9 * * *", "bad second '60'"),
        ("0 24-2 * * *", "bad hour '24-2'"),
        ("0 9 0 * *", "bad day-of-month '0'"),
        ("0 9 * JANUARY *", "bad month 'JANUARY'; that field takes 1-12 or JAN-DEC"),
        ("0 9 * * SAT-SUN/0", "bad day-of-week"),
        ("0 9 * * ²", "bad day-of-week"),
        ("0 9 31 2 *", "never matches"),
        ("0 9 * *", "it has 4 fields; write five fields"),
        ("@reboot", "or one of @yearly"),
        pytest.param("1" * 5000 + " * * * *", "longer than 2,000", id="long"),
        (5, "must be text"),
    ],
)
def test_an_error_names_what_is_wrong(expression, message):
    with pytest.raises(ConfigurationError, match=message) as refusal:
        Cron(expression)
    assert len(str(refusal.value)) < 300


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.text("0123679*?,-/#LWSUNAT", min_size=1, max_size=5), min_size=5, max_size=6),
    st.integers(0, 5),
)
def test_any_field_is_read_or_refused(words, kept):
    expression = " ".join(word if index == kept else "*" for index, word in enumerate(words))
    try:
        cron = Cron(expression)
    except ConfigurationError:
        return
    assert cron.next_after(START) > START


@pytest.mark.parametrize(
    ("day", "expected"),
    [
        (datetime(2026, 3, 29, tzinfo=PARIS), ["29 03:00:15+0200", "29 03:00:45+0200"]),
        (datetime(2026, 10, 25, tzinfo=PARIS), ["25 02:30:15+0200", "25 02:30:45+0200"]),
    ],
)
def test_six_fields_run_once_when_the_clocks_change(day, expected):
    first, second, third = ticks(Cron("15,45 30 2 * * *", tz=PARIS), day, 3)
    assert [f"{tick:%d %H:%M:%S%z}" for tick in (first, second)] == expected
    assert third.day == day.day + 1


def test_six_fields_with_a_star_follow_the_clock():
    day = datetime(2026, 10, 25, tzinfo=PARIS)
    assert sum(tick.day == 25 for tick in ticks(Cron("30 0 * * * *", tz=PARIS), day)) == 25


@pytest.mark.parametrize(
    ("every", "expression"),
    [(timedelta(days=1), "0 0 * * *"), (6 * 3600, "0 */6 * * *"), (1200, "*/20 * * * *")],
)
def test_an_interval_that_would_ignore_its_zone_is_refused_with_the_expression(every, expression):
    with pytest.raises(ConfigurationError) as caught:
        App("memory://").cron(every=every, tz="Asia/Kolkata")
    assert f"write Cron({expression!r}, tz='Asia/Kolkata')" in str(caught.value)
    assert ticks(Cron(expression)) == ticks(Cron(every=every))


def test_an_interval_may_have_a_zone_whose_clock_it_follows():
    assert ticks(Cron(every=3600, tz=PARIS)) == ticks(Cron("0 * * * *", tz=PARIS))
