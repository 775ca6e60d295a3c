"""What a writer knows of one stream's end, and which chunks `keep_last` lets it drop."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from asyncqueue.streams import chunks
from asyncqueue.streams.chunks import Chunk

_SPARE = 16
"""Chunks that are kept beyond `keep_last`, so that a reader who keeps up isn't overtaken."""


@dataclass(slots=True)
class Window:
    """The items that `keep_last` keeps."""

    size: int = 0
    _sizes: deque[int] = field(default_factory=deque)
    _ends: deque[tuple[int, int]] = field(default_factory=deque)
    """The position and the `end` of each chunk that has such items."""
    _spare: deque[int] = field(default_factory=deque)
    """The positions of older chunks."""

    def add(self, position: int, chunk: Chunk, keep_last: int) -> None:
        sizes = [len(item) + 1 for item in chunk.items[-keep_last:]]
        self._sizes += sizes
        self.size += sum(sizes)
        while len(self._sizes) > keep_last:
            self.size -= self._sizes.popleft()
        self._ends.append((position, chunk.end))
        while self._ends[0][1] <= chunk.end - keep_last:
            self._spare.append(self._ends.popleft()[0])

    def drop(self) -> int | None:
        """The position before which to trim, once that is worth a request."""
        if len(self._spare) < 2 * _SPARE:
            return None
        while len(self._spare) > _SPARE:
            self._spare.popleft()
        return self._spare[0]


@dataclass(slots=True)
class End:
    topic: str
    total: int
    """The position of the next chunk."""
    last: Chunk
    window: Window | None = None

    def open_window(self, stored: list[tuple[int, Chunk]], keep_last: int) -> None:
        self.window = Window()
        for position, chunk in chunks.standing(stored)[0]:
            self.window.add(position, chunk, keep_last)

    def extend(self, chunk: Chunk) -> None:
        """Fill in what a chunk of new items inherits, and make it the last."""
        last = self.last
        chunk.stream, chunk.index = last.stream, last.end
        chunk.checkpoint = chunk.checkpoint or last.checkpoint
        if chunk.keep_last and self.window:
            self.window.add(self.total, chunk, chunk.keep_last)
            chunk.size = self.window.size
        else:
            chunk.size, self.window = last.size + chunks.size_of(chunk.items), None
        self.total, self.last = self.total + 1, chunk
