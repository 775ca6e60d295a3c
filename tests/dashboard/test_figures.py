"""The charts' arithmetic, the wording of values, and the reasons given for a backlog."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncqueue import STATES, Limit, QueueInfo, Sample, WorkerInfo
from asyncqueue.dashboard import charts, triage
from asyncqueue.operations import formats

NOW = datetime(2030, 1, 1, 12, 7, 30, tzinfo=UTC)
TEXT = st.text('a"\\: \né', max_size=6)
quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)


@quick
@given(
    st.sampled_from(list(charts.SPANS.values())),
    st.dictionaries(st.integers(0, 1500), st.integers(0, 10**7), max_size=20),
)
def test_each_minute_in_the_span_is_in_the_column_that_covers_it(span, counts):
    minute = NOW.replace(second=0)
    samples = [
        Sample(at=minute - timedelta(minutes=ago), completed=n, failed=0, retried=0, waited=0)
        for ago, n in counts.items()
    ]
    columns, step = charts.columns(samples, span, NOW), timedelta(minutes=span.step)
    for column in columns:
        inside = [s.completed for s in samples if column.at <= s.at < column.at + step]
        assert column.completed == sum(inside)
    total = sum(n for ago, n in counts.items() if ago < span.minutes)
    assert charts.charts(columns, span)[0].figure == f"{total:,}"


def test_waiting_time_is_averaged_over_attempts_not_minutes():
    samples = [
        Sample(at=NOW - timedelta(minutes=5), completed=1, failed=0, retried=0, waited=100),
        Sample(at=NOW, completed=97, failed=1, retried=1, waited=100),
    ]
    span = charts.SPANS["hour"]
    assert charts.charts(charts.columns(samples, span, NOW), span)[2].figure == "2s"


@quick
@given(st.dictionaries(TEXT, st.none() | st.floats() | TEXT | st.lists(TEXT), max_size=3))
def test_colouring_loses_no_character_even_of_clipped_json(value):
    for text in (formats.data(value), formats.data(value, 12)):
        assert "".join(piece for _, piece in formats.tokens(text)) == text


def test_durations_and_counts_read_naturally():
    seconds = [0, 0.04, 0.9999, 2.54, 59.6, 200, 3605, 90_000]
    assert " | ".join(map(formats.duration, seconds)) == (
        "0ms | 40ms | 1s | 2.5s | 1m | 3m 20s | 1h | 1d 1h"
    )
    counts = [0, 999, 1000, 12_345, 999_999, 2_500_000]
    assert " ".join(map(formats.compact, counts)) == "0 999 1k 12.3k 1M 2.5M"


WORKER = WorkerInfo(id="w", host="h", pid=1, queues=(), concurrency=9, started_at=NOW, seen_at=NOW)


@pytest.mark.parametrize(
    ("facts", "active", "reason"),
    [
        ({"oldest_age": 5}, 9, None),
        ({"paused": True, "workers": ()}, 0, "The queue is paused."),
        ({"workers": (), "oldest_age": 1}, 0, "No live worker serves this queue."),
        ({"limit": Limit(concurrency=2)}, 2, "It is at its limit of 2 at once."),
        ({"limit": Limit(rate="5/s")}, 9, "Its workers are full, at 9 jobs."),
        ({"limit": Limit(rate="5/s")}, 1, "It is limited to 5/s."),
        ({"group_limit": Limit(concurrency=1)}, 1, "It is limited to 1 at once for each group."),
        ({}, 1, "Its workers aren't keeping up."),
    ],
)
def test_a_backlog_is_given_its_reason(facts, active, reason):
    usual = {
        "name": "q",
        "at": NOW,
        "counts": {**dict.fromkeys(STATES, 0), "waiting": 10, "active": active},
        "oldest_age": 600,
        "paused": False,
        "limit": Limit(),
        "group_limit": Limit(),
        "limits_overridden": False,
        "workers": (WORKER,),
    }
    holdup = triage.holdup(QueueInfo(**usual | facts))
    assert (holdup and holdup.reason) == reason
