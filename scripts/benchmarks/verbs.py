"""Calling a store's verbs directly, to measure one transition without a worker around it."""

from contextlib import asynccontextmanager

from asyncqueue.stores import load_backend
from asyncqueue.stores.contract.records import Exchange, NewJob, Outcome
from asyncqueue.stores.contract.store import BATCH, StoreOptions
from scripts.benchmarks.driving import command_stats

QUEUE = "default"
PAYLOAD = b'{"text":"%s"}' % (b"x" * 239)  # 250 bytes
HOUR = 3_600_000


class Hand:
    """Plays producer and worker on one queue."""

    def __init__(self, store):
        self.store = store
        self.added = 0
        self._number = 0

    @staticmethod
    def id_of(number):
        return f"{number:016}"

    async def add(self, count, group=lambda number: "", **options):
        end = self.added + count
        for first in range(self.added, end, BATCH):
            numbers = range(first, min(first + BATCH, end))
            jobs = [
                NewJob(self.id_of(n), "noop", PAYLOAD, group=group(n), **options) for n in numbers
            ]
            await self.store.add(QUEUE, jobs)
        self.added = end

    async def exchange(self, count, held=(), verdict="complete", **details):
        """Settle the locks `held`, and claim exactly `count` jobs. Returns their locks."""
        self._number += 1
        outcomes = [Outcome(*lock, verdict, keep=HOUR, **details) for lock in held]
        request = Exchange("bench", self._number, outcomes, count, lease=HOUR)
        claim = await self.store.exchange(QUEUE, request)
        if len(claim.jobs) != count or claim.rejected:
            raise RuntimeError(f"claimed {len(claim.jobs)} of {count}; rejected {claim.rejected}")
        return [(job.id, request.token) for job in claim.jobs]

    async def exchange_finds_more(self):
        """Try to claim a job. Returns whether the store thinks another try worth while."""
        self._number += 1
        request = Exchange("bench", self._number, count=1, lease=HOUR)
        return (await self.store.exchange(QUEUE, request)).more

    async def expect(self, **counts):
        found = (await self.store.inspect(QUEUE)).counts
        if any(found[state] != count for state, count in counts.items()):
            raise RuntimeError(f"expected {counts}, found {found}")


@asynccontextmanager
async def hand_on(url):
    store = load_backend(url, StoreOptions()).open()
    try:
        yield Hand(store)
    finally:
        await store.close()


async def cost(redis, calls, command="evalsha"):
    """Await each call in turn. Returns Redis's microseconds for each, and the calls' answers."""
    _, before = command_stats(redis, command)
    answers = [await call for call in calls]
    _, after = command_stats(redis, command)
    return (after - before) / len(answers), answers
