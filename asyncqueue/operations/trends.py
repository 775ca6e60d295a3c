"""Whether a task's run time has changed, and when.

A store keeps only each minute's total, so a minute's mean is one observation. The minutes are split
wherever a step explains far more than their scatter does, and the last stretch is compared with the
longest one before it. Logarithms and medians keep a single slow attempt from deciding anything.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from statistics import median

from asyncqueue.values.model import TaskSample

_LEAST_MINUTES = 3
"""On each side of a change."""
_LEAST_EVIDENCE = 20
"""The likelihood-ratio statistic that a step must reach. tests/operations/test_trends.py counts
the false alarms and the misses that follow from it."""
_LEAST_FACTOR = 1.5
_LEAST_SECONDS = 0.01
_FULL_WEIGHT = 20
"""From this many attempts on, a minute's mean varies with the load more than by chance."""
_STEADY_FACTOR = 2
_STEADY_SHARE = 0.8
_MORE_FAILURES = 0.2
"""Attempts that fail early are short. With this much more of them, a task isn't called faster."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Change:
    """A task's typical run time, in seconds, before a minute and from that minute on."""

    at: datetime
    before: float
    after: float

    @property
    def factor(self) -> float:
        return self.after / self.before

    def __str__(self) -> str:
        times = max(self.factor, 1 / self.factor)
        return f"{times:,.{1 if times < 10 else 0}f}x {'slower' if self.factor > 1 else 'faster'}"


def find_change(samples: Sequence[TaskSample]) -> Change | None:
    """None unless the data shows a change beyond doubt. That alone doesn't mean steady."""
    *earlier, latest = _stretches([sample for sample in samples if attempts(sample)])
    if not earlier:
        return None
    usual = max(earlier, key=len)
    before, after = _typical(usual), _typical(latest)
    if not _differ(before, after, _LEAST_FACTOR):
        return None
    if after < before and _failure_rate(latest) > _failure_rate(usual) + _MORE_FAILURES:
        return None
    return Change(at=latest[0].at, before=before, after=after)


def is_steady(samples: Sequence[TaskSample]) -> bool:
    """Whether there are enough minutes to tell, and most of them, and the latest, are alike."""
    minutes = [sample for sample in samples if attempts(sample)]
    if len(minutes) < 2 * _LEAST_MINUTES or find_change(minutes):
        return False
    usual = _typical(minutes[: len(minutes) // 2])
    alike = [not _differ(_mean(minute), usual, _STEADY_FACTOR) for minute in minutes]
    return all(alike[-_LEAST_MINUTES:]) and sum(alike) >= _STEADY_SHARE * len(alike)


def attempts(sample: TaskSample) -> int:
    return sample.completed + sample.failed + sample.retried


def _stretches(minutes: list[TaskSample]) -> list[list[TaskSample]]:
    """The minutes in runs, each clearly slower or faster than the run before it."""
    stretches: list[list[TaskSample]] = []
    pending = [minutes]
    while pending:
        part = pending.pop()
        if index := _best_step(part):
            pending += [part[index:], part[:index]]
        elif stretches and not _differ(_typical(stretches[-1]), _typical(part), _LEAST_FACTOR):
            stretches[-1] += part
        else:
            stretches.append(part)
    return stretches


def _best_step(minutes: Sequence[TaskSample]) -> int | None:
    """Where one step best fits the logarithms by weighted least squares, if it fits well enough."""
    if len(minutes) < 2 * _LEAST_MINUTES:
        return None
    points = [(min(attempts(each), _FULL_WEIGHT), math.log(_mean(each))) for each in minutes]
    weights = list(accumulate(weight for weight, _ in points))
    centre = sum(weight * value for weight, value in points) / weights[-1]
    sums = list(accumulate(weight * (value - centre) for weight, value in points))
    scatter = sum(weight * (value - centre) ** 2 for weight, value in points)

    def explained(index: int) -> float:
        left = weights[index - 1]
        return sums[index - 1] ** 2 * weights[-1] / (left * (weights[-1] - left))

    index = max(range(_LEAST_MINUTES, len(points) - _LEAST_MINUTES + 1), key=explained)
    floor = 1e-9  # for run times that don't vary at all
    ratio = (scatter + floor) / (max(scatter - explained(index), 0) + floor)
    return index if (len(points) - 2) * math.log(ratio) >= _LEAST_EVIDENCE else None


def _mean(minute: TaskSample) -> float:
    return max(minute.ran / attempts(minute), 1e-6)


def _typical(minutes: Sequence[TaskSample]) -> float:
    return median(map(_mean, minutes))


def _differ(one: float, other: float, factor: float) -> bool:
    return abs(one - other) >= _LEAST_SECONDS and max(one, other) >= factor * min(one, other)


def _failure_rate(minutes: Sequence[TaskSample]) -> float:
    return 1 - sum(minute.completed for minute in minutes) / sum(map(attempts, minutes))
