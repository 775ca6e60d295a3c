"""The charts' arithmetic, and the colouring of JSON."""

from datetime import UTC, datetime, timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from asyncqueue import Sample
from asyncqueue.dashboard import charts, rendering
from asyncqueue.operations import formats
from asyncqueue.values.model import TaskSample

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
        assert "".join(piece for _, piece in rendering.tokens(text)) == text


def test_a_tasks_charts_weigh_each_minute_by_its_attempts():
    samples = [
        TaskSample(
            at=NOW - timedelta(minutes=5), completed=1, failed=0, retried=0, ran=9, longest=9
        ),
        TaskSample(at=NOW, completed=6, failed=1, retried=2, ran=11, longest=2),
    ]
    span = charts.SPANS["day"]
    shown = charts.task_charts(charts.columns(samples, span, NOW), span)
    assert [(chart.figure, chart.caption) for chart in shown] == [
        ("7", "completed"),
        ("30%", "of 10 attempts; 1 failed for good"),
        ("2s", "on average, 9s at most"),
    ]
