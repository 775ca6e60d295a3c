"""Values as people read them. Everything here is plain text, which the templates escape."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from datetime import datetime
from urllib.parse import urlencode

from asyncqueue import Cron, Limit

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_TOKEN = re.compile(
    r'(?P<key>"(?:[^"\\]|\\.)*+"(?=:))|(?P<text>"(?:[^"\\]|\\.)*+"?)|(?P<value>[\w.+-]+)|[^"\w.+-]+'
)


def link(page: str, **query: object) -> str:
    given = {key: value for key, value in query.items() if value is not None}
    return f"./{page}?{urlencode(given)}" if given else f"./{page}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 1):g}"


def compact(value: float) -> str:
    for suffix, size in (("M", 10**6), ("k", 1000)):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return number(value)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """To about two figures: 40ms, 2.5s, 3m 20s, 2h."""
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f}ms"
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    rest = round(seconds)
    parts: list[str] = []
    for unit, size in _UNITS:
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count:,}{unit}" if count else "")
    return " ".join(parts[:2]).strip()


def relative(moment: datetime, now: datetime) -> str:
    seconds = (moment - now).total_seconds()
    for unit, size in _UNITS:
        if abs(seconds) >= size:
            span = f"{int(abs(seconds) // size):,}{unit}"
            return f"in {span}" if seconds > 0 else f"{span} ago"
    return "now"


def limit(value: Limit) -> str:
    parts = [f"{value.concurrency:,} at once" if value.concurrency else None, value.rate]
    return ", ".join(part for part in parts if part)


def cron(value: Cron) -> str:
    every = value.every
    return value.expression or (f"every {duration(every)}" if isinstance(every, float) else "")


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def data(value: object, most: int = 20_000, indent: int | None = 2) -> str:
    """JSON, written only as far as it is shown: a payload may take many megabytes."""
    text = ""
    for piece in json.JSONEncoder(indent=indent, ensure_ascii=False).iterencode(value):
        text += piece
        if len(text) > most:
            break
    return clip(text, most)


def tokens(text: str) -> Iterator[tuple[str | None, str]]:
    """JSON in pieces, each with the kind that it is coloured as."""
    return ((match.lastgroup, match[0]) for match in _TOKEN.finditer(text))


FILTERS = {
    each.__name__: each
    for each in (clip, compact, cron, data, duration, limit, number, plural, relative, tokens)
}
