"""What the tests of streams share."""

import asyncio

from asyncqueue import Retry, Stream
from tests.support import eventually
from tests.support.jobs import WAIT

tokens = Stream[str]("tokens")
numbers = Stream[int]("numbers")
AT_ONCE = Retry(attempts=3, base=0)


class Reader:
    """Follows the manual's loop, and goes on from its cursor each time that it reads."""

    def __init__(self, job, stream=tokens):
        self.job, self.stream = job, stream
        self.items, self.rewinds, self.cursor = [], [], None

    def take(self, event):
        if isinstance(event, Stream.Rewind):
            assert event.keep < len(self.items)
            del self.items[event.keep :]
            self.rewinds.append(event.keep)
        else:
            self.items.append(event.value)
        self.cursor = event.cursor

    async def read(self, *, follow=True):
        async with asyncio.timeout(WAIT):
            async for event in self.stream.read(self.job, after=self.cursor, follow=follow):
                self.take(event)
        return self.items

    async def reaches(self, items):
        await eventually(lambda: self.read(follow=False), list(items))


async def items_of(job, stream=tokens):
    """What stands now. Every way of reading must agree on it."""
    items = await Reader(job, stream).read(follow=False)
    assert await stream.tail(job, 10**6) == items
    assert await stream.latest(job) == (items[-1] if items else None)
    return items


async def write(text, stream=tokens):
    for each in text:
        await stream.write(each)
