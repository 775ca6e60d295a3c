"""A reader's place in a stream, and the events that take it further. Nothing here does I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from asyncqueue.errors import InvalidCursor, StreamTrimmed
from asyncqueue.streams.chunks import Chunk
from asyncqueue.values import checks

T_co = TypeVar("T_co", covariant=True)

# The stream's id comes last, so that a cursor that has been cut short is refused.
_CURSOR = re.compile(r"([0-9]{1,10})-([0-9]{1,15})-([0-9]{1,15})-([A-Za-z0-9]{1,32})")


@dataclass(slots=True)
class Item(Generic[T_co]):
    """A value that the job has written."""

    value: T_co
    cursor: str
    """Give it as `after` to go on from here."""


@dataclass(slots=True)
class Rewind:
    """The job, or one of its steps, is running again, and has withdrawn what it wrote."""

    keep: int
    """How many of the items that this reader has had still stand."""
    cursor: str


@dataclass(slots=True)
class Place:
    name: str
    position: int = 0
    """Of the next chunk to read."""
    base: int = 0
    index: int = 0
    """The reader has the items from `base` up to this index."""
    stream: str = ""
    """Empty until the reader has had an event."""
    joined_at: int = 0
    """The position after the chunks that the stream had when the reader came."""

    @classmethod
    def parse(cls, name: str, cursor: object) -> Place:
        if match := isinstance(cursor, str) and _CURSOR.fullmatch(cursor.strip()):
            position, base, index = map(int, match.groups()[:3])
            if base <= index and position < 2**31:
                return cls(name, position, base, index, match[4])
        raise InvalidCursor(
            f"{checks.brief(cursor)} is not a cursor; give after= an event's cursor, or None"
        )

    def join(self, last: tuple[int, Chunk] | None) -> None:
        """Check the place against the stream's last chunk. A new reader skips what is dropped."""
        position, chunk = last or (-1, Chunk())
        if not self.stream:
            self.base = self.index = chunk.oldest
            self.joined_at = position + 1
        elif self.stream != chunk.stream or self.position > position + 1:
            raise self.foreign()
        elif self.index < chunk.oldest:
            raise self._behind()

    def advance(
        self, position: int, chunk: Chunk, decode: Callable[[bytes], Any]
    ) -> Iterator[Item[Any] | Rewind]:
        """The events of the next chunk that the store has."""
        if not self.stream:
            self.base = self.index = max(self.index, chunk.index)
        elif chunk.stream != self.stream:
            raise self.foreign()
        elif chunk.index > self.index or (
            position > self.position and not (chunk.rewind and chunk.index == 0)
        ):
            raise self._behind()
        self.position = position + 1
        is_skipping = not self.stream and position < self.joined_at
        if chunk.rewind and chunk.index < self.index and not is_skipping:
            had_items = self.index > self.base
            self.base, self.index = min(self.base, chunk.index), chunk.index
            if had_items:
                cursor = f"{self.position}-{self.base}-{self.index}-{self.stream}"
                yield Rewind(self.index - self.base, cursor)
        if self.index < chunk.end:
            self.stream = stream = chunk.stream
            base, end, start = self.base, chunk.end, self.index
            self.index = end
            for index, item in enumerate(chunk.items[start - chunk.index :], start + 1):
                yield Item(decode(item), f"{position + (index == end)}-{base}-{index}-{stream}")

    def foreign(self) -> InvalidCursor:
        return InvalidCursor(
            f"the cursor is not from this job's stream {self.name!r}, but from another stream or "
            "an earlier job with its id; read again without after="
        )

    def _behind(self) -> StreamTrimmed:
        return StreamTrimmed(
            f"stream {self.name!r} has dropped items that this reader has not had; read again "
            "without after=, or raise keep_last="
        )
