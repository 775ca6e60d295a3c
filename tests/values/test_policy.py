"""The pure rules, as properties."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncqueue import ConfigurationError, Cron, Limit, Retry
from asyncqueue.values import checks
from asyncqueue.values.cron import last_tick_before, tick_after
from asyncqueue.values.retry import retry_delay
from asyncqueue.worker.rotation import Rotation

seeded = settings(derandomize=True, deadline=None, max_examples=100)
WEIGHTS = st.dictionaries(st.sampled_from("abcde"), st.integers(1, 6), min_size=1)


@seeded
@given(WEIGHTS, st.lists(st.integers(1, 12), min_size=1, max_size=20))
def test_slots_follow_the_weights_however_they_are_batched(weights, batches):
    rotation, cycle, dealt = Rotation(weights), sum(weights.values()), Counter()
    for slots in [*batches, -sum(batches) % cycle]:
        shares = rotation.deal(slots, weights)
        assert sum(shares.values()) == slots
        dealt.update(shares)
    rounds = dealt.total() // cycle
    assert dealt == {queue: weight * rounds for queue, weight in weights.items()}


@seeded
@given(st.lists(st.sets(st.sampled_from("bcd")), min_size=4, max_size=30))
def test_a_ready_queue_waits_for_each_other_queue_at_most_once(others_ready):
    rotation, waited = Rotation(dict.fromkeys("abcd", 1)), 0
    for others in others_ready:
        waited = 0 if "a" in rotation.deal(1, {"a", *others}) else waited + 1
        assert waited <= 3


def test_turns_that_found_nothing_do_not_move_the_rotation():
    rotation = Rotation(dict.fromkeys("abc", 1))
    first = rotation.deal(1, "abc")
    rotation.rewind()
    assert rotation.deal(1, "abc") == first
    rotation.confirm()
    rotation.rewind()
    assert rotation.deal(1, "abc") != first


@seeded
@given(st.integers(1, 10**7))
def test_backoff_is_capped_jittered_downwards_and_never_shrinks_below_the_cap(attempt):
    exact = retry_delay(Retry(jitter=False), attempt, OSError())
    assert exact == min(2 ** min(attempt - 1, 20), 3600)
    assert exact / 2 <= retry_delay(Retry(), attempt, OSError()) <= exact


def test_only_a_cap_that_is_given_shortens_the_first_wait():
    assert retry_delay(Retry(base=7200, jitter=False), 1, OSError()) == 7200
    assert retry_delay(Retry(base=7200, cap=60, jitter=False), 1, OSError()) == 60


def test_a_users_own_delay_is_capped_only_on_request():
    def day(attempt, error):
        return 86400

    assert retry_delay(Retry(delay=day), 1, OSError()) == 86400
    assert retry_delay(Retry(delay=day, cap=60), 1, OSError()) == 60
    assert retry_delay(Retry(delay=lambda *_: float("inf"), jitter=False), 3, OSError()) == 4


@seeded
@given(
    st.sampled_from(["30 1 * * *", "30 2 * * *", "0 */7 * * *", "5,6 0 * * MON", "0 0 29 2 *"]),
    st.integers(0, 365 * 86_400_000),
    st.integers(1, 20 * 86_400_000),
)
def test_the_last_missed_tick_is_the_one_that_stepping_would_reach(expression, offset, gap):
    cron = Cron(expression, tz="America/New_York")
    first = last = tick_after(
        cron, checks.instant("start", datetime(2026, 1, 1, tzinfo=UTC)) + offset
    )
    while (following := tick_after(cron, last)) < first + gap:
        assert following > last
        last = following
    assert last_tick_before(cron, first + gap, first) == last


def test_the_next_tick_may_be_a_microsecond_away():
    nine = datetime(2026, 1, 1, 9, tzinfo=UTC)
    assert Cron("0 9 * * *").next_after(nine - timedelta(microseconds=1)) == nine
    assert Cron("0 9 * * *").next_after(nine) == nine + timedelta(days=1)


def test_a_long_interval_is_shown_in_full():
    assert str(Cron(every=timedelta(days=30))) == "every 2592000s"


def test_a_zone_may_be_given_as_an_object():
    assert Cron("@daily", tz=ZoneInfo("Asia/Tokyo")) == Cron("@daily", tz="Asia/Tokyo")
    assert Cron("@daily", tz=UTC) == Cron("@daily")


@pytest.mark.parametrize(
    ("rate", "window"),
    [
        ("100/s", (100, 1000)),
        ("100/min", (100, 60_000)),
        (" 100 Per Minute ", (100, 60_000)),
        ("5/10s", (5, 10_000)),
        ("5 per 1.5 hours", (5, 5_400_000)),
        ("1 / day", (1, 86_400_000)),
    ],
)
def test_rates_are_read_as_people_type_them(rate, window):
    assert Limit(rate=rate)._window == window


@pytest.mark.parametrize("rate", ["100", 100, "0/s", "5/0s", "1.5/s", "-1/s", "5/month", "1,000/s"])
def test_any_other_rate_is_refused_with_an_example(rate):
    with pytest.raises(ConfigurationError, match="100 per minute"):
        Limit(rate=rate)
