"""Values as people read and type them."""

from datetime import UTC, datetime, timedelta

import pytest

from asyncqueue import ConfigurationError
from asyncqueue.operations import formats, parsing

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def test_durations_and_counts_read_naturally():
    seconds = [0, 0.04, 0.9999, 2.54, 59.6, 200, 3605, 7190, 90_000]
    assert " | ".join(map(formats.duration, seconds)) == (
        "0ms | 40ms | 1s | 2.5s | 1m | 3m 20s | 1h | 2h | 1d 1h"
    )
    counts = [0, 999, 1000, 12_345, 999_999, 2_500_000]
    assert " ".join(map(formats.compact, counts)) == "0 999 1k 12.3k 1M 2.5M"


def test_a_time_is_not_cut_down_to_its_largest_unit():
    spans = [timedelta(minutes=113), timedelta(hours=47), timedelta(seconds=-90), timedelta()]
    assert [formats.relative(NOW + span, NOW) for span in spans] == (
        ["in 1h 53m", "in 1d 23h", "1m 30s ago", "now"]
    )


def test_a_percentage_is_the_nearest_but_never_falsely_none_or_all():
    assert [formats.percent(n / 100) for n in range(101)] == [f"{n}%" for n in range(101)]
    assert [formats.percent(0.001), formats.percent(0.999)] == ["<1%", "99%"]


def test_a_printed_duration_can_be_typed_back():
    for seconds in (0.04, 2.5, 200, 5400, 90_000):
        assert parsing.seconds("it", formats.duration(seconds)) == seconds
    assert [parsing.seconds("it", text) for text in ("600", " 10 MIN ", "1e2")] == [600, 600, 100]


@pytest.mark.parametrize("text", ["", "soon", "10x", "-5", "nan", "1h 5", "9" * 5000], ids=range(7))
def test_an_unreadable_duration_is_refused(text):
    with pytest.raises(ConfigurationError, match="--for must be"):
        parsing.seconds("--for", text)


def test_arguments_are_json_where_they_can_be_and_text_otherwise():
    conditions = ["a=7", 'b="7"', "c = x=y", "d=007", "e=NaN", "f=", '{"g": [true]}']
    assert parsing.arguments(conditions) == (
        {"a": 7, "b": "7", "c": "x=y", "d": "007", "e": "NaN", "f": "", "g": [True]}
    )
    with pytest.raises(ConfigurationError, match="given twice"):
        parsing.arguments(["a=1", "a=2"])
