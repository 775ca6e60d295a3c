"""Reading JSON that people typed, or saved with whatever editor or shell they had."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from asyncqueue.errors import InvalidArguments
from asyncqueue.values import checks

# Not `splitlines`, which also breaks at characters that JSON allows inside a string.
_LINE_END = re.compile(r"\r*\n|\r")
# Byte order marks, which joined files have in the middle too, and DOS's end-of-file mark.
_PADDING = " \t\ufeff\xa0\x1a"


def lines(data: bytes) -> Iterator[tuple[int, str]]:
    """The lines that aren't blank, with their numbers, from UTF-8, UTF-16 or UTF-32."""
    encoding = json.detect_encoding(data).removesuffix("-sig")
    try:
        content = data.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.findall(data[: error.start].decode(encoding, "replace"))) + 1
        raise InvalidArguments(
            f"line {number}: byte 0x{data[error.start]:02x} is not valid {encoding.upper()}; "
            "save the file as UTF-8"
        ) from None
    for number, line in enumerate(_LINE_END.split(content), 1):
        if line.strip(_PADDING):
            yield number, line


def parse(line: str) -> dict[str, Any]:
    """One JSON object. What Python would let through with a change of meaning is refused."""
    line = line.strip(_PADDING)
    try:
        value = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at').lower()} at column {error.colno}"
        if line in ("[", "{"):
            problem = "an object must be whole on its line; `jq -c` converts indented JSON"
        raise InvalidArguments(f"not valid JSON ({problem}): {checks.brief(line)}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArguments(f"not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise InvalidArguments(
            f'expected a JSON object, such as {{"name": "value"}}, got {checks.brief(line)}'
        )
    return value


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


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
