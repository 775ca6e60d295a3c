"""Text from jobs, made safe for a terminal."""

from __future__ import annotations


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
