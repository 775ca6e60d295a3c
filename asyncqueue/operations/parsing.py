"""Values as people type or paste them."""

from __future__ import annotations

import difflib
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks

_SECONDS = {"ms": 0.001, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(rf"([0-9]{{1,12}}(?:\.[0-9]{{1,9}})?) ?({'|'.join(_SECONDS)}) ?")
_INVISIBLE = " \t\r\n\xa0\u200b\ufeff"


def trim(text: str) -> str:
    """Text without the blanks that copying it from a table or a chat puts around it."""
    return text.strip(_INVISIBLE)


def seconds(what: str, value: object) -> float:
    """A number of seconds, or a duration as this program prints one, such as `1h 30m`."""
    if not isinstance(value, str):
        return checks.seconds(what, value)
    text = trim(value).lower()
    if text and not _DURATION_PART.sub("", text):
        total = sum(float(count) * _SECONDS[unit] for count, unit in _DURATION_PART.findall(text))
        return checks.seconds(what, total)
    try:
        number = float(text)
    except ValueError:
        raise ConfigurationError(
            f"{what} must be seconds, or a duration such as 10m or 1h30m, got {checks.brief(value)}"
        ) from None
    return checks.seconds(what, number)


def moment(what: str, value: object) -> datetime:
    with suppress(ValueError):
        found = datetime.fromisoformat(trim(str(value)))
        if found.tzinfo is not None:
            return found
    raise ConfigurationError(
        f"{what} must be an ISO time with a zone, such as 2030-01-31T09:00Z or "
        f"2030-01-31T09:00+01:00, got {checks.brief(value)}"
    )


def json_value(text: str) -> Any:
    """Raises ValueError, also for what Python would let through with a change of meaning."""
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def pair(what: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not trim(name):
        raise ConfigurationError(f"write {what} as NAME=VALUE, got {checks.brief(text)}")
    return trim(name), trim(value)


def arguments(conditions: Iterable[str]) -> dict[str, Any]:
    """The arguments to select by. Each condition is `name=value`, or a JSON object of several.

    A value is read as JSON if it is JSON, and otherwise as text.
    """
    wanted: dict[str, Any] = {}
    for condition in map(trim, conditions):
        if condition.startswith("{"):
            try:
                given = json_value(condition)
            except ValueError as error:
                raise ConfigurationError(
                    f"{checks.brief(condition)} is not valid JSON ({error})"
                ) from None
        else:
            name, value = pair("an argument to select by", condition)
            given = {name: value}
            with suppress(ValueError):
                given = {name: json_value(value)}
        for name in given.keys() & wanted.keys():
            raise ConfigurationError(f"the argument {name!r} is given twice; it has only one value")
        wanted.update(given)
    return wanted


def full_names(name: str, tasks: Iterable[str]) -> list[str]:
    """The tasks that a name may stand for: `add` will do for `tasks.add`."""
    known = set(tasks)
    return [name] if name in known else sorted(each for each in known if each.endswith(f".{name}"))


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that isn't known."""
    names = sorted(known)
    if close := full_names(name, names) or difflib.get_close_matches(name, names, n=1):
        return f"; did you mean {close[0]!r}?"
    if not names:
        return ""
    more = ", ..." if len(names) > 8 else ""
    return f"; there {'is' if len(names) == 1 else 'are'} {', '.join(names[:8])}{more}"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made: dict[str, Any] = {}
    for key, value in pairs:
        if key in made:
            raise ValueError(f"the key {key!r} occurs twice")
        made[key] = value
    return made


def _finite(word: str) -> float:
    if not math.isfinite(number := float(word)):
        raise ValueError(f"{word} is not a finite number")
    return number


DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
