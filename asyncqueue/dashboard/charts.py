"""The queues' history as charts, laid out for an SVG 100 units high with one unit a column."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from asyncqueue import Sample
from asyncqueue.operations import formats


@dataclass(frozen=True, slots=True)
class Span:
    minutes: int
    step: int
    """Minutes in a column."""
    ticks: tuple[str, ...]


SPANS = {
    "hour": Span(60, 1, ("1h ago", "30m ago", "now")),
    "day": Span(24 * 60, 20, ("24h ago", "12h ago", "now")),
}


@dataclass(slots=True)
class Column:
    at: datetime
    completed: int = 0
    failed: int = 0
    retried: int = 0
    waited: float = 0

    @property
    def attempts(self) -> int:
        return self.completed + self.failed + self.retried

    @property
    def wait(self) -> float:
        return self.waited / self.attempts if self.attempts else 0

    def add(self, other: Sample | Column) -> None:
        self.completed += other.completed
        self.failed += other.failed
        self.retried += other.retried
        self.waited += other.waited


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


def columns(samples: Iterable[Sample], span: Span, now: datetime) -> list[Column]:
    """The samples in columns of equal length, of which the last ends with the current minute."""
    step = timedelta(minutes=span.step)
    start = now.replace(second=0, microsecond=0) - timedelta(minutes=span.minutes - 1)
    result = [Column(start + index * step) for index in range(span.minutes // span.step)]
    for sample in samples:
        if sample.at >= start:
            result[min((sample.at - start) // step, len(result) - 1)].add(sample)
    return result


def charts(history: Sequence[Column], span: Span) -> list[Chart]:
    total = Column(history[0].at)
    for column in history:
        total.add(column)
    errors = total.failed + total.retried

    def chart(
        title: str,
        figure: str,
        caption: str,
        series: dict[str, list[float]],
        label: Callable[[float], str],
        reading: Callable[[Column], str],
    ) -> Chart:
        top = _ceiling(max(map(sum, zip(*series.values(), strict=True))))
        readings = [(column.at, reading(column)) for column in history]
        axis = (label(top), label(top / 2))
        return Chart(title, figure, caption, axis, _bars(series, top), readings)

    def per_minute(rate: float) -> str:
        return f"{formats.compact(rate)}/m" if rate >= 1 else f"{formats.number(rate * 60)}/h"

    return [
        chart(
            "Throughput",
            formats.number(total.completed),
            "completed",
            {"completed": [column.completed / span.step for column in history]},
            per_minute,
            lambda column: f"{column.completed:,} completed",
        ),
        chart(
            "Failures",
            formats.number(errors),
            f"failed attempts, {total.failed:,} of them final",
            {
                "failed": [column.failed / span.step for column in history],
                "retried": [column.retried / span.step for column in history],
            },
            per_minute,
            lambda column: f"{column.failed:,} final, {column.retried:,} retried",
        ),
        chart(
            "Waiting time",
            formats.duration(total.wait) if total.attempts else "0ms",
            "on average, from due to started",
            {"waiting": [column.wait for column in history]},
            formats.duration,
            lambda column: formats.duration(column.wait) if column.attempts else "no jobs",
        ),
    ]


def sparkline(history: Sequence[Column]) -> dict[str, str]:
    series: dict[str, list[float]] = {
        "failed": [column.failed for column in history],
        "retried": [column.retried for column in history],
        "completed": [column.completed for column in history],
    }
    return _bars(series, max(column.attempts for column in history) or 1)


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
    return next(step * power for step in (2, 3, 4, 6, 8, 10, 20) if step * power >= peak)
