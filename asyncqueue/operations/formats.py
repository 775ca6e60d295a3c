"""Values as people read them. All of it is plain text, which the caller escapes for its medium."""

from __future__ import annotations

import json
from datetime import datetime

from asyncqueue.values import checks
from asyncqueue.values.cron import Cron
from asyncqueue.values.limits import Limit
from asyncqueue.values.model import AttemptError, Progress, WaitingFor

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_AWAITED = {
    "sleep": "the end of a sleep",
    "signal": "the signal {!r}",
    "children": "child jobs of {}",
    "retry": "the next attempt of the step {}",
    "key": "the running job with the key {!r}",
    "sequence": "its turn in the sequence {!r}",
}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 1):g}"


def compact(value: float) -> str:
    for suffix, size in (("M", 10**6), ("k", 1000)):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return number(value)


def percent(fraction: float) -> str:
    """To the nearest whole figure, except that only none is 0% and only all is 100%."""
    if 0 < fraction < 0.005:
        return "<1%"
    return f"{min(round(fraction * 100), 99 if fraction < 1 else 100)}%"


def progress(value: Progress | None) -> str:
    return f"{percent(value.fraction)} {value.message}".strip() if value else ""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """To about two figures: 40ms, 2.5s, 3m 20s, 2h."""
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f}ms"
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    smaller_unit = 3600 if seconds >= 86400 else 60 if seconds >= 3600 else 1
    rest = round(seconds / smaller_unit) * smaller_unit
    parts = []
    for unit, size in _UNITS:
        count, rest = divmod(rest, size)
        if count:
            parts.append(f"{count:,}{unit}")
    return " ".join(parts)


def relative(moment: datetime, now: datetime) -> str:
    seconds = (moment - now).total_seconds()
    if abs(seconds) < 1:
        return "now"
    span = duration(round(abs(seconds)))
    return f"in {span}" if seconds > 0 else f"{span} ago"


def timestamp(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def limit(value: Limit) -> str:
    """Empty for no limit."""
    parts = [f"{value.concurrency:,} at once" if value.concurrency else None, value.rate]
    return " and ".join(part for part in parts if part)


def cron(value: Cron) -> str:
    every = checks.optional_seconds("every", value.every)
    return value.expression or f"every {duration(every or 0)}"


def awaited(waiting_for: WaitingFor) -> str:
    """What follows the words "waiting for"."""
    return _AWAITED[waiting_for.kind].format(waiting_for.name)


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def first_line(error: AttemptError, most: int = 120) -> str:
    return clip(str(error).strip().partition("\n")[0], most)


def data(value: object, most: int = 20_000, indent: int | None = 2) -> str:
    """JSON, written only as far as it is shown: a payload may take many megabytes."""
    text = ""
    for piece in json.JSONEncoder(indent=indent, ensure_ascii=False).iterencode(value):
        text += piece
        if len(text) > most:
            break
    return clip(text, most)
