"""Celery's schedules, as asyncqueue's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from asyncqueue import Cron
from asyncqueue.celery.exceptions import refused_member, unsupported

Field = str | int | Iterable[int]

_TERM = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>[0-9]+))?")
_WEEKDAYS = "sun mon tue wed thu fri sat"
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_RANGES = range(60), range(24), range(1, 32), range(1, 13), range(7)

solar = refused_member("solar schedules", "run a task often, and have it check the sun")
schedule = refused_member("schedule()", "give the interval as seconds or a timedelta")


class crontab:
    """Ticks when every field matches, the day of the month and the weekday included."""

    def __init__(
        self,
        minute: Field = "*",
        hour: Field = "*",
        day_of_week: Field = "*",
        day_of_month: Field = "*",
        month_of_year: Field = "*",
    ) -> None:
        minutes, hours, days, months, weekdays = _RANGES
        self.minute = _expand(minute, minutes)
        self.hour = _expand(hour, hours)
        self.day_of_month = _expand(day_of_month, days)
        self.month_of_year = _expand(month_of_year, months, _MONTHS)
        self.day_of_week = _expand(day_of_week, weekdays, _WEEKDAYS)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, crontab) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"<crontab: {' '.join(self._words())}>"

    def _words(self) -> list[str]:
        fields = self.minute, self.hour, self.day_of_month, self.month_of_year, self.day_of_week
        return [
            "*" if len(field) == len(whole) else ",".join(map(str, sorted(field)))
            for field, whole in zip(fields, _RANGES, strict=True)
        ]


def timing(when: object, zone: str) -> Cron:
    """The native schedule. `is_tick` says which of its ticks count."""
    if isinstance(when, crontab):
        minute, hour, day, month, weekday = when._words()
        if "*" not in (day, weekday):
            # Cron needs both days to match only if one begins with a star. This one adds the 1st.
            day = f"*/31,{day}"
        return Cron(f"{minute} {hour} {day} {month} {weekday}", tz=zone)
    if not isinstance(when, int | float | timedelta):
        raise unsupported(f"a {type(when).__name__} as a schedule", "use a crontab or an interval")
    return Cron(every=when)


def is_tick(when: object, zone: str, tick: datetime) -> bool:
    return not isinstance(when, crontab) or tick.astimezone(ZoneInfo(zone)).day in when.day_of_month


def _expand(field: Field, whole: range, names: str = "") -> set[int]:
    def number(word: str | int) -> int:
        if isinstance(word, str) and word[:3].lower() in names.split():
            return whole[names.split().index(word[:3].lower())]
        if not str(word).isdecimal() or int(word) not in whole:
            raise ValueError(
                f"this crontab field runs from {whole[0]} to {whole[-1]}, got {word!r}"
            )
        return int(word)

    if not isinstance(field, str):
        return set(map(number, [field] if isinstance(field, int) else field))
    found: set[int] = set()
    for term in field.split(","):
        match = _TERM.fullmatch(term.strip())
        if match is None or (match["step"] and match["first"] and not match["last"]):
            raise ValueError(f"cannot read {term!r} in a crontab; write *, 5, 1-5, */5 or 1-5/2")
        values = list(whole)
        if match["first"]:
            first, last = number(match["first"]), number(match["last"] or match["first"])
            values = values[values.index(first) :] + values  # a range may wrap
            values = values[: values.index(last) + 1]
        found.update(values[:: int(match["step"] or 1)])
    return found
