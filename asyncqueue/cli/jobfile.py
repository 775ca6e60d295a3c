"""Reading a file of jobs: one JSON object on each line, or one JSON array of objects."""

from __future__ import annotations

import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from asyncqueue.errors import InvalidArguments
from asyncqueue.operations import parsing
from asyncqueue.values import checks

# Byte order marks, which joined files have in the middle too, and DOS's end-of-file mark.
_PADDING = " \t\n\ufeff\xa0\x1a"
_BLANK = re.compile(f"[{_PADDING}]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_UP_TO_BRACE = re.compile(r'(?:[^{}"]++|"(?:[^"\\]++|\\.)*+")*+([{}])', re.DOTALL)
"""Reaches the next brace outside a string, to find where an object ends without building it."""
_CHUNK = 1 << 16
_OPTIONS_ROOM = 1 << 16
"""What a job's text may take beyond its arguments."""
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_OPTION_VALUE = rf"(?:{_STRING}|[\w.+-]++|\{{(?:{_STRING}|[\s:,])*+\}})"
"""Text, a number, or an object of texts."""
_ESCAPE_GROWTH = 3
"""At worst, an escape such as \\u00e9 takes this many times the bytes of its character."""


@dataclass(frozen=True, slots=True)
class Entry:
    """One job's text, not yet parsed."""

    line: int
    text: str
    item: int | None = None
    """Its place in an array, from 1."""

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f", item {self.item:,}" if self.item else "")


class JobFile:
    """Iterating raises `InvalidArguments` where the rest of the file can't be read.

    `options` are the keys that a job may have beside "arguments". Without them, each object in the
    file is a job's arguments alone.
    """

    def __init__(
        self, stream: io.BufferedReader, max_payload: int, options: Sequence[str] = ()
    ) -> None:
        encoding = json.detect_encoding(stream.peek(4)[:4])
        self._file: TextIO = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        self._max_payload = max_payload
        self._longest = _ESCAPE_GROWTH * (max_payload + _OPTIONS_ROOM)
        self._option = options and re.compile(
            rf'"(?:{"|".join(options)})"\s*:\s*{_OPTION_VALUE}\s*,?'
        )
        self._line = 1
        self._buffer = ""
        self._position = 0

    def __iter__(self) -> Iterator[Entry]:
        try:
            yield from self._array() if self._next_character() == "[" else self._lines()
        except UnicodeDecodeError as error:
            raise self._error(f"the text is not valid {error.encoding.upper()}") from None

    def _lines(self) -> Iterator[Entry]:
        for source in (io.StringIO(self._buffer[self._position :], newline="\n"), self._file):
            while text := source.readline(self._longest + 1):
                if source is not self._file and not text.endswith("\n"):
                    text += self._file.readline(self._longest + 1)
                self._check_length(text)
                if text.strip(_PADDING):
                    yield Entry(self._line, text)
                self._line += 1

    def _array(self) -> Iterator[Entry]:
        self._position += 1
        ended = self._next_character() == "]"
        items = itertools.count(1)
        while not ended:
            yield self._item(next(items))
            separator = self._next_character()
            if separator not in (",", "]"):
                found = repr(separator) if separator else "the end of the file"
                raise self._error(f"not valid JSON (expected , or ] in the array, got {found})")
            if not (ended := separator == "]"):
                self._position += 1
        self._position += 1
        if self._next_character():
            raise self._error("text follows the array; give one array, or one object on each line")

    def _item(self, number: int) -> Entry:
        """Reads on until the buffer holds a whole object, so that the array can be of any size."""
        if (first := self._next_character()) == "]":
            raise self._error("not valid JSON (a comma follows the array's last object)")
        if first != "{":
            found = checks.brief(self._buffer[self._position :][:60].partition("\n")[0])
            raise self._error(_not_an_object(found if first else "the end of the file"))
        depth = length = 0
        while True:
            if brace := _UP_TO_BRACE.match(self._buffer, self._position + length):
                length = brace.end() - self._position
                depth += 1 if brace[1] == "{" else -1
                if not depth:
                    break
            else:
                self._check_length(self._buffer[self._position :])
                if not self._read_more():
                    raise self._error("not valid JSON (a brace or a quote is never closed)")
        entry = Entry(self._line, self._buffer[self._position : self._position + length], number)
        self._check_length(entry.text)
        self._advance(self._position + length)
        return entry

    def _next_character(self) -> str:
        """Skips blanks. Empty at the end of the file."""
        while True:
            blank = _BLANK.match(self._buffer, self._position)
            self._advance(blank.end() if blank else self._position)
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles the unread text, so that scanning a long item again and again stays linear."""
        unread = self._buffer[self._position :]
        more = self._file.read(max(_CHUNK, len(unread)))
        if more:
            self._buffer, self._position = unread + more, 0
        return bool(more)

    def _check_length(self, text: str) -> None:
        """Refuses text that must be over the limit, since parsing it could use up the memory."""
        limit = self._max_payload
        if len(text) > limit and (len(text) > self._longest or self._arguments_size(text) > limit):
            raise self._error(
                f"the job is longer than the limit of {self._max_payload:,} bytes of arguments; "
                "pass a reference to the data, or raise App(max_payload=...)"
            )

    def _arguments_size(self, text: str) -> int:
        """A lower bound on the bytes that the job's arguments will be stored in."""
        if not self._option:
            return _least_size(text)
        ends = text[:_OPTIONS_ROOM] + text[_OPTIONS_ROOM:][-_OPTIONS_ROOM:]
        options = "".join(self._option.findall(ends))
        return _least_size(text) - _least_size(options + '{"arguments":,}')

    def _error(self, problem: str) -> InvalidArguments:
        return InvalidArguments(f"line {self._line}: {problem}")


def _least_size(text: str) -> int:
    """Stored JSON has no blanks between values, and writes most escapes as one character."""
    blanks = sum(map(text.count, _PADDING))
    return len(text) - blanks - 5 * text.count("\\u") - text.count("\\/")


def parse(text: str) -> dict[str, Any]:
    """One JSON object."""
    text = text.strip(_PADDING)
    if not text.isascii() and (undecoded := _UNDECODED.search(text)):
        raise InvalidArguments(
            f"byte 0x{ord(undecoded[0]) & 0xFF:02x} is not valid UTF-8; save the file as UTF-8"
        )
    try:
        value = parsing.json_value(text)
    except json.JSONDecodeError as error:
        line = f"its line {error.lineno}, " if error.lineno > 1 else ""
        problem = f"{error.msg.removesuffix(' at').lower()} at {line}column {error.colno}"
        if text in ("[", "{"):
            problem = "an object must be whole on its line; `jq -c` converts indented JSON"
        raise InvalidArguments(f"not valid JSON ({problem}): {checks.brief(text)}") from None
    except ValueError as error:
        raise InvalidArguments(f"not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise InvalidArguments(_not_an_object(checks.brief(text)))
    return value


def _not_an_object(found: str) -> str:
    return f'expected a JSON object, such as {{"name": "value"}}, got {found}'
