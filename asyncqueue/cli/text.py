"""Values as a person reads them, and text from jobs made safe for a terminal."""

from __future__ import annotations

from asyncqueue.values.limits import Limit


def line(text: str) -> str:
    """One line, with control and invisible characters spelt out rather than obeyed."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _spell(char) for char in text)


def block(text: str) -> str:
    """`line`, for text that keeps its line breaks."""
    return "\n".join(line(each.expandtabs(4)) for each in text.rstrip().split("\n"))


def _spell(char: str) -> str:
    return char.encode("unicode_escape").decode()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """The two largest units, such as `4m 10s`."""
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f}ms"
    for length, unit, part, part_unit in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if seconds >= length:
            whole, rest = divmod(int(seconds), length)
            return f"{whole}{unit} {rest // part}{part_unit}" if rest >= part else f"{whole}{unit}"
    return f"{int(seconds)}s"


def limit(limit: Limit) -> str:
    parts = [limit.concurrency and f"{limit.concurrency:,} at once", limit.rate]
    return " and ".join(part for part in parts if part) or "none"
