"""How a stream is stored. Nothing here does I/O.

A stream is a topic of its job's journal, and each entry is a chunk: a line of JSON, and then a line
for each item. Stored streams must keep opening, so keys are only ever added to that first line.

An item's index is its place in the list that a reader builds. Items are withdrawn by a chunk that
rewinds that list to an index. Whatever stood after that index and isn't withdrawn is written again,
in the chunks that follow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import from_json, to_json

from asyncqueue.durable.history.identity import digest

NAMES = "stream names"
"""The topic that has the name of each of a job's streams."""

IsWithdrawn = Callable[[Any], bool]
"""Judges a chunk by its `source`."""


@dataclass(slots=True)
class Chunk:
    stream: str = ""
    """A random id, which tells this stream's cursors from any other's."""
    index: int = 0
    """The index of the first item."""
    size: int = 0
    """The bytes that count against `max_stream`, with this chunk."""
    keep_last: int | None = None
    source: Any = None
    """In a workflow, the step or the stretch of its own code that wrote the items."""
    checkpoint: Any = None
    """How far a workflow's own code has written. Every chunk repeats it, so that it outlasts a
    trim, and so that a writer needs only the last chunk to go on."""
    rewind: bool = False
    """The items from `index` on are gone. Such a chunk has no items."""
    more: bool = False
    """The chunk is part of a withdrawal, and not its last."""
    items: list[bytes] = field(default_factory=list)

    @classmethod
    def load(cls, data: bytes) -> Chunk:
        first, *items = data.split(b"\n")
        header = from_json(first)
        return cls(**{key: header[key] for key in _HEADER if key in header}, items=items)

    def dump(self) -> bytes:
        header = {key: value for key in _HEADER if (value := getattr(self, key))}
        return b"\n".join([to_json(header), *self.items])

    @property
    def end(self) -> int:
        """The index of the next item."""
        return self.index + len(self.items)

    @property
    def oldest(self) -> int:
        """The index of the oldest item that `keep_last` keeps."""
        return max(0, self.end - self.keep_last) if self.keep_last else 0


_HEADER = ("stream", "index", "size", "keep_last", "source", "checkpoint", "rewind", "more")


def topic_of(name: str) -> str:
    return f"stream {digest(name)}"  # a stream's name may be as long as a topic's


def size_of(items: Sequence[bytes]) -> int:
    return sum(map(len, items)) + len(items)


def standing(chunks: Iterable[tuple[int, Chunk]]) -> tuple[list[tuple[int, Chunk]], int | None]:
    """The chunks whose items stand, with their positions; and the index of a withdrawal that a
    crash has cut short, which counts as not made."""
    stand: list[tuple[int, Chunk]] = []
    withdrawal: list[tuple[int, Chunk]] = []
    for position, chunk in chunks:
        if chunk.rewind:
            withdrawal = []
        withdrawal.append((position, chunk))
        if not chunk.more:
            while stand and stand[-1][1].index >= withdrawal[0][1].index:
                stand.pop()
            stand += [each for each in withdrawal if each[1].items]
            withdrawal = []
    return stand, withdrawal[0][1].index if withdrawal else None


def withdrawal(
    last: Chunk, chunks: Iterable[tuple[int, Chunk]], is_withdrawn: IsWithdrawn
) -> list[Chunk]:
    """The chunks to add to a stream, given all that it has; none if nothing is withdrawn."""
    found, unfinished = standing(chunks)
    stand = [chunk for _, chunk in found]
    indices = [chunk.index for chunk in stand if is_withdrawn(chunk.source)]
    if unfinished is not None:
        indices.append(unfinished)
    others = [chunk for chunk in stand if not is_withdrawn(chunk.source)]
    kept = _last_items(others.copy(), last.keep_last)
    # Readers may still have items that have been dropped, and nobody can tell whose they were.
    if stand and stand[0].index:
        indices, others = [0], kept
    if not indices:
        return []
    size = sum(size_of(chunk.items) for chunk in kept)
    added = [replace(last, index=min(indices), size=size, rewind=True, more=True, items=[])]
    for chunk in others:
        if chunk.index >= added[0].index:
            again = {"index": added[-1].end, "source": chunk.source, "items": chunk.items}
            added.append(replace(added[0], rewind=False, **again))
    added[-1].more = False
    return added


def emptying(last: Chunk) -> Chunk:
    """The chunk that withdraws every item."""
    return Chunk(last.stream, keep_last=last.keep_last, rewind=True)


def _last_items(chunks: list[Chunk], count: int | None) -> list[Chunk]:
    if count is None:
        return chunks
    kept: list[Chunk] = []
    while chunks and count > 0:
        chunk = chunks.pop()
        kept.append(replace(chunk, items=chunk.items[-count:]))
        count -= len(chunk.items)
    return kept[::-1]
