"""A cron expression, checked field by field and put in the form that cronsim reads."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache

from cronsim import CronSim, CronSimError

from asyncqueue.errors import ConfigurationError
from asyncqueue.values.checks import brief

_LONGEST = 2000
_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_RANGE = re.compile(r"([A-Z]{3}|[0-9]{1,2})-([A-Z]{3}|[0-9]{1,2})(?:/([1-9][0-9]?))?")
_MONTHS = "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC"
_ANY_TIME = datetime(2000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class _Field:
    name: str
    values: range
    allowed: str
    names: str = ""

    def unwrap(self, term: str) -> str:
        """A range that passes the end of the field, such as SAT-MON or 22-2, as a list."""
        match = _RANGE.fullmatch(term)
        if match is None:
            return term
        start, end = self._number(match[1]), self._number(match[2])
        if start is None or end is None or start <= end:
            return term
        cycle = [*range(start, self.values.stop), *range(self.values.start, end + 1)]
        return ",".join(map(str, cycle[:: int(match[3] or 1)]))

    def _number(self, word: str) -> int | None:
        if word in self.names.split():
            return self.values.start + self.names.split().index(word)
        if word == "7" and self.name == "day-of-week":  # Sunday's other number
            return 7
        return int(word) if word.isdecimal() and int(word) in self.values else None


_FIELDS = (
    _Field("second", range(60), "0-59"),
    _Field("minute", range(60), "0-59"),
    _Field("hour", range(24), "0-23"),
    _Field("day-of-month", range(1, 32), "1-31, L or LW"),
    _Field("month", range(1, 13), "1-12 or JAN-DEC", _MONTHS),
    _Field("day-of-week", range(7), "0-7 or SUN-SAT, MON#2 or 5L", "SUN MON TUE WED THU FRI SAT"),
)


@dataclass(frozen=True, slots=True)
class Expression:
    """cronsim handles a change of the clocks only with five fields, so seconds are kept apart."""

    minutes: str
    """The five fields that choose the minutes."""
    seconds: tuple[int, ...]
    """The seconds of each such minute, in order."""
    plain: str
    """The whole expression with no `?` and no range that wraps; as written, if it had neither."""


@lru_cache(maxsize=1024)
def parse(text: str) -> Expression:
    if len(text) > _LONGEST:
        raise refusal(text, f"it is longer than {_LONGEST:,} characters")
    words = _NICKNAMES.get(text.strip().lower(), text).upper().split()
    if len(words) not in (5, 6):
        raise refusal(
            text,
            f"it has {len(words)} field{'' if len(words) == 1 else 's'}; write five fields, such "
            f"as '0 9 * * MON', six with seconds first, or one of {', '.join(_NICKNAMES)}",
        )
    fields = _FIELDS[-len(words) :]
    plain = [_read(text, field, word) for field, word in zip(fields, words, strict=True)]
    seconds = CronSim(f"{plain[0]} * * * * *", _ANY_TIME).seconds if len(plain) == 6 else {0}
    minutes = " ".join(plain[-5:])
    try:
        next(CronSim(minutes, _ANY_TIME))
    except (CronSimError, StopIteration):
        raise refusal(text, "it never matches, as no such day-of-month comes") from None
    return Expression(minutes, tuple(sorted(seconds)), text if plain == words else " ".join(plain))


def refusal(text: object, reason: str) -> ConfigurationError:
    return ConfigurationError(f"cannot use the cron expression {brief(text)}: {reason}")


def _read(text: str, field: _Field, word: str) -> str:
    plain = "*" if word == "?" else ",".join(map(field.unwrap, word.split(",")))
    try:
        CronSim(" ".join(plain if other is field else "*" for other in _FIELDS), _ANY_TIME)
    except (CronSimError, ValueError):
        raise refusal(
            text,
            f"bad {field.name} {brief(word, 30)}; that field takes {field.allowed}, "
            "with * , - and /",
        ) from None
    return plain
