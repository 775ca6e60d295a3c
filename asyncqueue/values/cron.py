"""When a schedule ticks."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from datetime import datetime, tzinfo
from typing import Literal, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration

CatchUp = Literal["once", "none", "all"]

_SHORTEST_INTERVAL = 0.1
_NEVER = 253_370_764_800_000  # the year 9999
_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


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
            self._check_expression()
            return
        object.__setattr__(self, "every", checks.seconds("every", self.every))
        if self._interval < _SHORTEST_INTERVAL * 1000:
            raise ConfigurationError(f"every must be at least {_SHORTEST_INTERVAL} seconds")

    def __str__(self) -> str:
        return f"{self.expression} ({self.tz})" if self.expression else f"every {self.every:.15g}s"

    def next_after(self, moment: datetime) -> datetime:
        """The first tick after `moment`, in this schedule's time zone."""
        rounded_up = checks.instant("moment", moment)
        tick = self._after(rounded_up - 1 if moment.microsecond % 1000 else rounded_up)
        return checks.to_datetime(tick).astimezone(ZoneInfo(str(self.tz)))

    def _check_expression(self) -> None:
        try:
            if not isinstance(self.expression, str):
                raise CronSimError("Not text")
            if self._after(checks.instant("now", datetime.now().astimezone())) == _NEVER:
                raise CronSimError("It never matches")
        except CronSimError as error:
            raise ConfigurationError(
                f"cannot use the cron expression {checks.brief(self.expression)}: "
                f"{str(error).lower()}; write five fields, such as '0 9 * * MON', "
                "or six with seconds first"
            ) from None

    @property
    def _interval(self) -> int:
        return checks.millis(checks.seconds("every", self.every))

    def _after(self, moment: int) -> int:
        if self.expression is None:
            return (moment // self._interval + 1) * self._interval
        start = checks.to_datetime(moment).astimezone(ZoneInfo(str(self.tz)))
        expression = _NICKNAMES.get(self.expression.strip().lower(), self.expression)
        # From inside an hour that the clocks repeat, cronsim may offer a tick of its first pass.
        ticks = (checks.instant("tick", tick) for tick in CronSim(expression, start))
        return next((tick for tick in ticks if tick > moment), _NEVER)

    def _last_before(self, moment: int, known: int) -> int:
        """The last tick before `moment`, given an earlier one; by bisection, however far back."""
        end = moment
        while (following := self._after(known)) < moment:
            middle = (following + end) // 2
            tick = self._after(middle)
            known, end = (tick, end) if tick < moment else (following, middle)
        return known
