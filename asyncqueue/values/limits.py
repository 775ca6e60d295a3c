"""Limits on how many jobs run at once and how fast they start."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks

_UNITS = {
    spelling: length
    for length, spellings in {
        1: "ms millisecond milliseconds",
        1000: "s sec secs second seconds",
        60_000: "m min mins minute minutes",
        3_600_000: "h hr hrs hour hours",
        86_400_000: "d day days",
    }.items()
    for spelling in spellings.split()
}
_RATE = re.compile(
    r"(?P<count>[0-9]{1,9})\s*(?:/|\sper\s)\s*(?P<times>[0-9]{1,6}(?:\.[0-9]+)?)?\s*(?P<unit>[a-z]+)"
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Limit:
    """At most `concurrency` jobs at once, and at most `rate` starts, across all workers.

    A rate is written as "100/s", "100/min", "100 per minute" or "5/10s".
    """

    concurrency: int | None = None
    rate: str | None = None
    _window: tuple[int, int] = field(default=(0, 0), init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.concurrency is not None:
            checks.integer("a limit's concurrency", self.concurrency, 1)
        if self.rate is not None:
            object.__setattr__(self, "_window", _parse_rate(self.rate))


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    """A queue's own limit, and the limit that each of its groups gets."""

    limit: Limit = field(default_factory=Limit)
    group_limit: Limit = field(default_factory=Limit)

    def __post_init__(self) -> None:
        for what, value in (("limit", self.limit), ("group_limit", self.group_limit)):
            if not isinstance(value, Limit):
                raise ConfigurationError(
                    f"{what} must be a Limit, such as Limit(concurrency=5, rate='100/s'), "
                    f"got {checks.brief(value)}"
                )


def window_of(limit: Limit) -> tuple[int, int]:
    """A limit's rate as a count and a period in milliseconds; zeros without one."""
    return limit._window


def _parse_rate(text: object) -> tuple[int, int]:
    match = _RATE.fullmatch(text.strip().lower()) if isinstance(text, str) else None
    if match and match["unit"] in _UNITS:
        count = int(match["count"])
        period = round(float(match["times"] or 1) * _UNITS[match["unit"]])
        if count > 0 and 0 < period <= checks.MAX_SECONDS * 1000:
            return count, period
    raise ConfigurationError(
        f"cannot read the rate {checks.brief(text)}; write a whole count and a period, "
        "such as '100/s', '100/min', '100 per minute' or '5/10s'"
    )
