"""Plays a worker's part against a store, one exchange at a time."""

import asyncio
import dataclasses

from asyncqueue.stores.contract.records import Exchange, NewJob, Outcome, Presence

HOUR = 3_600_000
QUEUE = "q"
LIVE = Presence(b"{}", HOUR)


def job(id, **fields):
    return NewJob(id, **{"task": "t", "payload": b"{}", **fields})


async def add(store, *ids, queue=QUEUE, **fields):
    for start in range(0, len(ids), 500):
        await store.add(queue, [job(str(id), **fields) for id in ids[start : start + 500]])


async def find(store, id, *, queue=QUEUE, bodies=True):
    return (await store.find(queue, [id], bodies=bodies))[0]


async def listed(store, state="waiting", *, queue=QUEUE, **options):
    """The ids of a whole listing, page after page."""
    ids, cursor = [], None
    while True:
        page, cursor = await store.scan(queue, state, cursor=cursor, **options)
        ids += [stored.id for stored in page]
        if cursor is None:
            return ids


async def let_pass(store, millis, *, queue=QUEUE):
    """Return once more than `millis` have passed on the store's clock."""
    until = (await store.inspect(queue)).now + millis
    while (left := until - (await store.inspect(queue)).now) >= 0:
        await asyncio.sleep((left + 1) / 1000)


class Claimer:
    def __init__(self, store, name="w1", queue=QUEUE):
        self.store, self.name, self.queue = store, name, queue
        self.tokens = {}
        self.last = None

    async def exchange(self, *outcomes, count=0, lease=HOUR, **fields):
        number = self.last.number + 1 if self.last else 1
        self.last = Exchange(self.name, number, outcomes, count, lease, **fields)
        claim = await self.store.exchange(self.queue, self.last)
        self.tokens.update({claimed.id: self.last.token for claimed in claim.jobs})
        return claim

    async def replay(self, **changes):
        request = dataclasses.replace(self.last, replay=True, **changes)
        return await self.store.exchange(self.queue, request)

    async def take(self, count=1, **fields):
        return [claimed.id for claimed in (await self.exchange(count=count, **fields)).jobs]

    def outcome(self, id, verdict="complete", **fields):
        return Outcome(id, self.tokens[id], verdict, **fields)

    async def settle(self, ids, verdict="complete", **fields):
        claim = await self.exchange(*(self.outcome(id, verdict, **fields) for id in ids))
        assert claim.rejected == []
        return claim
