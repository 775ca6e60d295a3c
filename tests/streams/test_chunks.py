"""Random writes, withdrawals, crashes and reconnects, against a plain list."""

import random

import pytest

from asyncqueue import StreamTrimmed
from asyncqueue.streams import chunks
from asyncqueue.streams.chunks import Chunk
from asyncqueue.streams.cursors import Place, Rewind
from asyncqueue.streams.ends import End


class Log:
    """A topic, and what a writer does with it."""

    def __init__(self, keep_last):
        self.keep_last, self.entries = keep_last, {}
        self.end = End("topic", 0, Chunk("id"))

    @property
    def chunks(self):
        return [(position, Chunk.load(data)) for position, data in self.entries.items()]

    def write(self, source, items):
        end, chunk = self.end, Chunk(keep_last=self.keep_last, source=source, items=items)
        if self.keep_last and not end.window:
            end.open_window(self.chunks, self.keep_last)
        end.extend(chunk)
        self.entries[end.total - 1] = chunk.dump()
        self.trim(end.window and end.window.drop())

    def withdraw(self, source, stored=None):
        """With `stored`, the writer dies after that many chunks. Says whether it finished."""
        end = self.end
        added = chunks.withdrawal(end.last, self.chunks, lambda each: each == source)
        for chunk in added[:stored]:
            self.entries[end.total] = chunk.dump()
            end.total, end.last, end.window = end.total + 1, chunk, None
        if added and not end.last.more and added[0].index == 0:
            self.trim(end.total - len(added))
        return not end.last.more

    def trim(self, before):
        self.entries = {at: data for at, data in self.entries.items() if at >= (before or 0)}


class Follower:
    def __init__(self):
        self.items, self.cursor = [], None

    def read(self, log, most=None):
        place = Place.parse("name", self.cursor) if self.cursor else Place("name")
        stored = log.chunks
        try:
            place.join(stored[-1] if stored else None)
            unread = [each for each in stored if each[0] >= place.position]
            for event in [e for each in unread for e in place.advance(*each, bytes)][:most]:
                if isinstance(event, Rewind):
                    del self.items[event.keep :]
                else:
                    self.items.append(event.value)
                self.cursor = event.cursor
        except StreamTrimmed:
            assert log.keep_last
            self.items, self.cursor = [], None
            self.read(log, most)


@pytest.mark.parametrize("keep_last", [None, 1, 8])
def test_every_reader_ends_with_what_stands(keep_last):
    for seed in range(25):
        chance, log, written = random.Random(seed), Log(keep_last), []
        readers = [Follower() for _ in range(3)]
        for turn in range(100):
            source = chance.choice("abc")
            if chance.random() < (0.03 if seed % 2 else 0.2):
                if not log.withdraw(source, chance.choice([1, 2, None])):
                    readers[1].read(log)
                    log.withdraw(None)  # the next writer begins by undoing it
                    log.withdraw(source)
                written = [each for each in written if each[0] != source]
            else:
                items = [b"%d.%d" % (turn, n) for n in range(chance.randint(1, 3))]
                log.write(source, items)
                written += [(source, item) for item in items]
            readers[0].read(log)
            readers[1].read(log, chance.randrange(4))
        expected = [item for _, item in written]
        for reader in readers:
            reader.read(log)
            start = len(expected) - len(reader.items) if keep_last else 0
            assert reader.items == expected[start:], seed
