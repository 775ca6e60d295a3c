"""Checks for the values that users pass as options."""

from __future__ import annotations

import inspect
import math
import re
import sys
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from asyncqueue.errors import ConfigurationError

Duration = float | timedelta

MAX_NAME = 255
MAX_PRIORITY = 100
MAX_HEADERS = 16 << 10
MAX_SECONDS = 100 * 365 * 86400.0
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([kmgt])i?)?b?")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def name(what: str, value: object) -> str:
    """An id, or the name of a queue, task or group."""
    if isinstance(value, str) and 0 < len(value) <= MAX_NAME and value.isprintable():
        return str.__str__(value)  # plain text, also for a member of a string enum
    raise ConfigurationError(
        f"{what} must be 1 to {MAX_NAME} characters of printable text, got {brief(value)}"
    )


def integer(what: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, int) and not isinstance(value, bool) and low <= value <= high:
        return int(value)
    raise ConfigurationError(
        f"{what} must be a whole number from {low} to {high}, got {brief(value)}"
    )


def boolean(what: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise ConfigurationError(f"{what} must be True or False, got {brief(value)}")


def headers(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ConfigurationError(f"headers must map names to text, got a {type(value).__name__}")
    checked, total = {}, 0
    for key, text in value.items():
        key = name("a header's name", key)
        # The value isn't repeated, since it may be a secret.
        if not isinstance(text, str):
            raise ConfigurationError(
                f"header {key!r} must be text, got a {type(text).__name__}; convert it with str()"
            )
        try:
            total += len(key) + len(text.encode())
        except UnicodeEncodeError:
            raise ConfigurationError(f"header {key!r} is not valid Unicode") from None
        checked[key] = str.__str__(text)
    if total > MAX_HEADERS:
        raise ConfigurationError(
            f"a job's headers take {total:,} bytes, over the limit of {MAX_HEADERS:,}; "
            "pass large values as arguments"
        )
    return checked


def priority(value: object) -> int:
    return integer("priority", value, -MAX_PRIORITY, MAX_PRIORITY)


def seconds(what: str, value: object, *, positive: bool = False) -> float:
    """A duration, given in seconds or as a timedelta."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(number, int | float) or isinstance(number, bool):
        raise ConfigurationError(f"{what} must be seconds or a timedelta, got {brief(value)}")
    if not 0 <= number <= MAX_SECONDS or (positive and number == 0):
        least = "more than 0" if positive else "0 or more"
        raise ConfigurationError(
            f"{what} must be {least} seconds and at most 100 years, got {brief(value)}"
        )
    return float(number)


def optional_seconds(what: str, value: object, *, positive: bool = False) -> float | None:
    return None if value is None else seconds(what, value, positive=positive)


def size(what: str, value: object) -> int:
    """A number of bytes, given as such or as text like "512MB" or "1.5 GiB"."""
    number = value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        # As with Docker and systemd, a gigabyte of memory is 1,024 megabytes however it is spelled.
        number = round(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if isinstance(number, int) and not isinstance(number, bool) and 0 < number < 2**50:
        return number
    raise ConfigurationError(
        f"{what} must be a number of bytes, or a size such as '512MB' or '1GB', got {brief(value)}"
    )


def millis(duration: float) -> int:
    """Seconds as whole milliseconds, rounded up so that nothing happens early."""
    return math.ceil(round(duration * 1000, 3))


def instant(what: str, value: object) -> int:
    """An aware datetime as milliseconds since the epoch, rounded up."""
    if not isinstance(value, datetime):
        raise ConfigurationError(f"{what} must be a datetime, got {brief(value)}")
    if value.utcoffset() is None:
        raise ConfigurationError(
            f"{what} needs a time zone, got the naive {value.isoformat()}; "
            "use datetime.now(UTC) or pass tzinfo="
        )
    if value.year >= 9999:
        raise ConfigurationError(f"{what} must be before the year 9999, got {value.isoformat()}")
    return max(0, -((_EPOCH - value) // timedelta(milliseconds=1)))


def to_datetime(ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=ms)


def optional_datetime(ms: int | None) -> datetime | None:
    return None if ms is None else to_datetime(ms)


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """A signature, though its annotations name something that doesn't exist yet."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def brief(value: object, limit: int = 60) -> str:
    """A repr short enough for an error message."""
    try:
        text = repr(value)
    except Exception:
        return f"a {type(value).__name__}"
    return text if len(text) <= limit else text[: limit - 3] + "..."


def clean(text: str, limit: int) -> str:
    """Text that any store can hold: no NUL, no lone surrogate, its middle cut if it is too long."""
    if len(text) > limit:
        half = (limit - 5) // 2
        text = f"{text[:half]} ... {text[-half:]}"
    return text.replace("\0", "\ufffd").encode(errors="replace").decode()
