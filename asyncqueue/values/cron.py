"""When a schedule ticks."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, tzinfo
from typing import Literal, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim

from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks, cron_expression
from asyncqueue.values.checks import Duration

CatchUp = Literal["once", "none", "all"]

_SHORTEST_INTERVAL = 0.1
_FINEST_OFFSET = 900
"""Seconds. The offset of every time zone is a multiple of this."""
_NEVER = 253_370_764_800_000  # the year 9999


@dataclass(frozen=True, slots=True)
class Cron:
    """A cron expression in a time zone, or a plain interval.

    An expression has five fields, or six with seconds first. `every` ticks at whole multiples of
    the interval since the epoch. `catch_up` says how many of the ticks missed during downtime
    run. With `overlap=False` a tick is skipped while the last tick's job is unfinished.
    """

    expression: str | None = None
    _: KW_ONLY
    every: Duration | None = None
    tz: str | tzinfo = "UTC"
    catch_up: CatchUp = "once"
    overlap: bool = True

    def __post_init__(self) -> None:
        if (self.expression is None) == (self.every is None):
            raise ConfigurationError(
                "a schedule takes either a cron expression, such as '0 9 * * MON', or every="
            )
        if self.catch_up not in get_args(CatchUp):
            raise ConfigurationError(
                f"catch_up must be 'once', 'none' or 'all', got {checks.brief(self.catch_up)}"
            )
        object.__setattr__(self, "tz", str(self.tz))  # a ZoneInfo's text is its name, as is UTC's
        try:
            ZoneInfo(str(self.tz))
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
            raise ConfigurationError(
                f"unknown time zone {checks.brief(self.tz)}; use an IANA name, "
                "such as 'Europe/Paris'"
            ) from None
        if self.every is None:
            if not isinstance(self.expression, str):
                raise cron_expression.refusal(self.expression, "it must be text")
            cron_expression.parse(self.expression)
            return
        every = checks.seconds("every", self.every)
        object.__setattr__(self, "every", every)
        if checks.millis(every) < _SHORTEST_INTERVAL * 1000:
            raise ConfigurationError(f"every must be at least {_SHORTEST_INTERVAL} seconds")
        _check_zone_of_interval(every, str(self.tz))

    def __str__(self) -> str:
        return f"{self.expression} ({self.tz})" if self.expression else f"every {self.every:.15g}s"

    def next_after(self, moment: datetime) -> datetime:
        """The first tick after `moment`, in this schedule's time zone."""
        rounded_up = checks.instant("moment", moment)
        tick = tick_after(self, rounded_up - 1 if moment.microsecond % 1000 else rounded_up)
        return checks.to_datetime(tick).astimezone(ZoneInfo(str(self.tz)))


def tick_after(cron: Cron, moment: int) -> int:
    """The first tick after `moment`. Both are milliseconds since the epoch."""
    if cron.expression is None:
        interval = checks.millis(checks.seconds("every", cron.every))
        return (moment // interval + 1) * interval
    expression = cron_expression.parse(cron.expression)
    # A minute that has begun may still have a second to come.
    start = checks.to_datetime(moment - expression.seconds[-1] * 1000)
    ticks = (
        checks.instant("tick", minute) + second * 1000
        for minute in CronSim(expression.minutes, start.astimezone(ZoneInfo(str(cron.tz))))
        for second in expression.seconds
    )
    # From inside an hour that the clocks repeat, cronsim may offer a tick of its first pass.
    return next((tick for tick in ticks if tick > moment), _NEVER)


def last_tick_before(cron: Cron, moment: int, known: int) -> int:
    """The last tick before `moment`, given an earlier one; by bisection, however far back."""
    end = moment
    while (following := tick_after(cron, known)) < moment:
        middle = (following + end) // 2
        tick = tick_after(cron, middle)
        known, end = (tick, end) if tick < moment else (following, middle)
    return known


def plain_expression(cron: Cron) -> str | None:
    """The expression with no `?` and no range that wraps."""
    return cron.expression and cron_expression.parse(cron.expression).plain


def _check_zone_of_interval(every: float, zone: str) -> None:
    """Refuse a zone in which the ticks would not fall at the times that its user expects."""
    year = datetime.now(UTC).year
    seasons = (datetime(year, month, 1, tzinfo=ZoneInfo(zone)).utcoffset() for month in (1, 7))
    if every <= _FINEST_OFFSET or not any(
        each and each.total_seconds() % every for each in seasons
    ):
        return
    expression = _expression_for(every)
    advice = (
        f"write Cron({expression!r}, tz={zone!r})"
        if expression
        else f"use an expression, such as Cron('0 0 * * *', tz={zone!r})"
    )
    raise ConfigurationError(
        f"tz={zone!r} doesn't move the ticks of every={every:.15g}, which count from midnight UTC "
        f"on 1 January 1970; leave it out or, to follow that zone's clock, {advice}"
    )


def _expression_for(every: float) -> str | None:
    if every == 7 * 86400:
        return "0 0 * * MON"
    for unit, cycle, pattern in (
        (86400, 1, "0 0 {} * *"),
        (3600, 24, "0 {} * * *"),
        (60, 60, "{} * * * *"),
    ):
        count = every / unit
        if count.is_integer() and cycle % count == 0:
            return pattern.format("*" if count == 1 else f"*/{count:.0f}")
    return None
