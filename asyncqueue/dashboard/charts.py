"""History as charts, laid out for an SVG 100 units high with one unit a column."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from asyncqueue.operations import formats
from asyncqueue.values.model import Sample, TaskSample


@dataclass(frozen=True, slots=True)
class Span:
    name: str
    minutes: int
    step: int
    """Minutes in a column."""
    ticks: tuple[str, ...]


SPANS = {
    "hour": Span("hour", 60, 1, ("1h ago", "30m ago", "now")),
    "day": Span("day", 24 * 60, 20, ("24h ago", "12h ago", "now")),
}


@dataclass(slots=True)
class Column:
    at: datetime
    completed: int = 0
    failed: int = 0
    retried: int = 0
    seconds: float = 0
    """In total: what a queue's attempts waited, or what a task's ran."""
    longest: float = 0

    @property
    def attempts(self) -> int:
        return self.completed + self.failed + self.retried

    @property
    def mean(self) -> float:
        return self.seconds / self.attempts if self.attempts else 0

    @property
    def failure_rate(self) -> float:
        return (self.failed + self.retried) / self.attempts if self.attempts else 0

    def add(self, other: Column) -> None:
        self.completed += other.completed
        self.failed += other.failed
        self.retried += other.retried
        self.seconds += other.seconds
        self.longest = max(self.longest, other.longest)


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    figure: str
    caption: str
    axis: tuple[str, str]
    """The labels at the top and half-way."""
    shapes: dict[str, str]
    """An SVG path for each series."""
    readings: list[tuple[datetime, str]]
    """What each column says when it is pointed at."""


def columns(samples: Iterable[Sample | TaskSample], span: Span, now: datetime) -> list[Column]:
    """The samples in columns of equal length, of which the last ends with the current minute."""
    step = timedelta(minutes=span.step)
    start = now.replace(second=0, microsecond=0) - timedelta(minutes=span.minutes - 1)
    result = [Column(start + index * step) for index in range(span.minutes // span.step)]
    for sample in samples:
        if sample.at >= start:
            result[min((sample.at - start) // step, len(result) - 1)].add(_column(sample))
    return result


def charts(history: Sequence[Column], span: Span) -> list[Chart]:
    """A queue's charts."""
    total = _total(history)
    failures = _chart(
        "Failures",
        history,
        figure=formats.number(total.failed + total.retried),
        caption=f"failed attempts, {total.failed:,} of them final",
        series={
            "failed": lambda column: column.failed / span.step,
            "retried": lambda column: column.retried / span.step,
        },
        label=_per_minute,
        reading=lambda column: f"{column.failed:,} final, {column.retried:,} retried",
    )
    waits = _chart(
        "Waiting time",
        history,
        figure=formats.duration(total.mean),
        caption="on average, from due to started",
        series={"waiting": lambda column: column.mean},
        label=formats.duration,
        reading=lambda column: formats.duration(column.mean) if column.attempts else "no jobs",
    )
    return [_throughput(history, span), failures, waits]


def task_charts(history: Sequence[Column], span: Span) -> list[Chart]:
    total = _total(history)

    def times(column: Column) -> str:
        mean, longest = formats.duration(column.mean), formats.duration(column.longest)
        return f"{mean} on average, {longest} at most" if column.attempts else "no jobs"

    failures = _chart(
        "Failure rate",
        history,
        figure=formats.percent(total.failure_rate),
        caption=f"of {formats.plural(total.attempts, 'attempt')}; {total.failed:,} failed for good",
        series={"failed": lambda column: 100 * column.failure_rate},
        label=lambda value: f"{value:g}%",
        reading=lambda column: f"{column.failed + column.retried:,} of {column.attempts:,} failed",
    )
    run_time = _chart(
        "Run time",
        history,
        figure=formats.duration(total.mean),
        caption=f"on average, {formats.duration(total.longest)} at most",
        series={"active": lambda column: column.mean},
        label=formats.duration,
        reading=times,
    )
    return [_throughput(history, span), failures, run_time]


def run_times(history: Sequence[Column]) -> dict[str, str]:
    means = [column.mean for column in history]
    return _bars({"active": means}, max(means) or 1)


def sparkline(history: Sequence[Column]) -> dict[str, str]:
    series: dict[str, list[float]] = {
        "failed": [column.failed for column in history],
        "retried": [column.retried for column in history],
        "completed": [column.completed for column in history],
    }
    return _bars(series, max(column.attempts for column in history) or 1)


def _column(sample: Sample | TaskSample) -> Column:
    column = Column(sample.at, sample.completed, sample.failed, sample.retried)
    if isinstance(sample, Sample):
        column.seconds = sample.waited
    else:
        column.seconds, column.longest = sample.ran, sample.longest
    return column


def _total(history: Sequence[Column]) -> Column:
    total = Column(history[0].at)
    for column in history:
        total.add(column)
    return total


def _throughput(history: Sequence[Column], span: Span) -> Chart:
    return _chart(
        "Throughput",
        history,
        figure=formats.number(_total(history).completed),
        caption="completed",
        series={"completed": lambda column: column.completed / span.step},
        label=_per_minute,
        reading=lambda column: f"{column.completed:,} completed",
    )


def _chart(
    title: str,
    history: Sequence[Column],
    *,
    figure: str,
    caption: str,
    series: dict[str, Callable[[Column], float]],
    label: Callable[[float], str],
    reading: Callable[[Column], str],
) -> Chart:
    values = {name: [value(column) for column in history] for name, value in series.items()}
    top = _ceiling(max(map(sum, zip(*values.values(), strict=True))))
    readings = [(column.at, reading(column)) for column in history]
    return Chart(title, figure, caption, (label(top), label(top / 2)), _bars(values, top), readings)


def _per_minute(rate: float) -> str:
    return f"{formats.compact(rate)}/m" if rate >= 1 else f"{formats.number(rate * 60)}/h"


def _bars(series: dict[str, list[float]], top: float) -> dict[str, str]:
    """Stacked bars. One failure among a million jobs still gets a sliver that can be seen."""
    shapes = {}
    floors: dict[int, float] = {}
    for name, values in series.items():
        bars = []
        for index, value in enumerate(values):
            if value:
                floor, height = floors.get(index, 100), max(100 * value / top, 1.5)
                bars.append(f"M{index + 0.14:.2f} {floor:.1f}v-{height:.1f}h.72V{floor:.1f}z")
                floors[index] = floor - height
        shapes[name] = "".join(bars)
    return shapes


def _ceiling(peak: float) -> float:
    """A round number at or above the peak, whose half is round too."""
    if peak <= 0:
        return 2
    power = 10.0 ** math.floor(math.log10(max(peak, 0.002)))
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * power >= peak)
