"""A workflow's steps against time, laid out for an SVG 100 units wide."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import zip_longest

from asyncqueue.operations.workflows import seconds_taken
from asyncqueue.values.model import StepInfo

_NARROWEST = 0.8
_WAITS = ("sleep", "signal", "limiter")


@dataclass(frozen=True, slots=True)
class Segment:
    """One attempt of a step, or a wait."""

    tone: str
    left: float
    width: float


@dataclass(frozen=True, slots=True)
class Bar:
    step: StepInfo
    seconds: float
    segments: list[Segment]


@dataclass(frozen=True, slots=True)
class Timeline:
    start: datetime
    seconds: float
    bars: list[Bar]


def lay_out(steps: Sequence[StepInfo], now: datetime) -> Timeline:
    """A step that has not ended reaches to `now`."""
    start = min((step.started_at for step in steps), default=now)
    end = max((step.finished_at or now for step in steps), default=now)
    whole = max((end - start).total_seconds(), 0.001)

    def place(tone: str, begin: datetime, finish: datetime) -> Segment:
        width = min(max(100 * (finish - begin).total_seconds() / whole, _NARROWEST), 100)
        left = min(max(100 * (begin - start).total_seconds() / whole, 0), 100 - width)
        return Segment(tone, round(left, 2), round(width, 2))

    bars = [
        Bar(step, seconds_taken(step, now), [place(*span) for span in _spans(step, now)])
        for step in steps
    ]
    return Timeline(start, whole, bars)


def _spans(step: StepInfo, now: datetime) -> Iterator[tuple[str, datetime, datetime]]:
    """The whole step, and on top of it each attempt, so that the back-offs show between them."""
    end = step.finished_at or now
    if not step.attempt_starts:
        waits = step.kind in _WAITS and step.state in ("waiting", "completed")
        yield "waiting" if waits else step.state, step.started_at, end
        return
    if len(step.attempt_starts) > 1 or step.state == "waiting":
        yield "waiting", step.started_at, end
    for begin, following in zip_longest(step.attempt_starts, step.attempt_starts[1:]):
        errors = [each.at for each in step.errors if begin <= each.at <= (following or end)]
        if following or (errors and step.state in ("waiting", "failed")):
            yield "failed", begin, errors[-1] if errors else following
        else:
            yield step.state, begin, end
