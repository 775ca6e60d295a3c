"""As much of a store as generated programs use, in plain dicts. It makes a long run affordable.

`test_programs.py` checks that programs do the same on it as on a real store.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace

from asyncqueue.stores.contract.journal import Ending, Entry, JournalPage, Trim
from asyncqueue.stores.contract.records import ClaimedJob, Failure, NewJob
from asyncqueue.stores.contract.store import FAR_FUTURE
from asyncqueue.values.model import FINISHED


@dataclass(eq=False)
class Job:
    new: NewJob
    queue: str
    enqueued_at: int
    state: str = "scheduled"
    since: int = 0
    ready_at: int = 0
    token: str | None = None
    result: bytes = b""
    error: Failure | None = None
    wants: dict = field(default_factory=dict)
    callbacks: list = field(default_factory=list)
    topics: dict = field(default_factory=lambda: defaultdict(dict))


class PlainStore:
    def __init__(self, clock):
        self._clock = clock
        self._jobs = {}
        self._outboxes = defaultdict(dict)
        self._numbers = count(1)

    async def close(self): ...

    async def add(self, queue, jobs):
        for new in jobs:
            if new.id not in self._jobs:
                job = self._jobs[new.id] = Job(new, queue, self._clock.now)
                job.callbacks += filter(None, [new.callback])
                self._schedule(job, self._clock.now + new.delay)
                self._clock.record(queue, new)
        return [True] * len(jobs)

    async def exchange(self, queue, request):
        for outcome in request.outcomes:
            self._settle(self._jobs[outcome.id], outcome)
        claimed = []
        for job in self._in_state(queue, "waiting", "scheduled") if request.count else ():
            if job.ready_at <= self._clock.now:
                self._enter(job, "active")
                job.token, new = request.token, job.new
                fields = new.id, new.task, new.payload, new.meta, 1, 0, ""
                claimed.append(ClaimedJob(*fields, job.enqueued_at, job.ready_at, ""))
        return SimpleNamespace(jobs=claimed, outbox=bool(self._outboxes[queue]))

    async def change(self, queue, change):
        changed, only, before = 0, change.only, change.before
        for job in map(self._jobs.get, change.ids):
            is_late = before is not None and job.since > before
            if job.state not in FINISHED and only in (None, job.state) and not is_late:
                changed += 1
                await self.append(
                    queue, [each for each in change.journal if each.job == job.new.id]
                )
                if change.action == "cancel":
                    self._enter(job, "cancelled")
                else:
                    self._schedule(job, self._clock.now)
        return changed

    async def find(self, queue, ids, **_):
        return [self._stored(self._jobs[id]) if id in self._jobs else None for id in ids]

    async def scan(self, queue, state, *, limit):
        return sorted(self._in_state(queue, state), key=lambda job: job.ready_at)[:limit], None

    async def append(self, queue, writes):
        return [self._write(self._jobs[write.job], write) for write in writes]

    async def read_journal(self, queue, reads, *, watch=False):
        topics = ([*self._jobs[read.job].topics[read.topic].values()] for read in reads)
        return self._clock.now, [
            JournalPage(entries[read.start :], len(entries))
            for read, entries in zip(reads, topics, strict=True)
        ]

    async def add_callbacks(self, queue, follows):
        for id, callback in follows:
            job = self._jobs[id]
            if callback not in job.callbacks:
                job.callbacks.append(callback)
            if job.state in FINISHED:
                self._owe(job, callback)

    async def endings(self, queue):
        return list(self._outboxes[queue].values())

    async def acknowledge(self, queue, receipts):
        for receipt in receipts:
            self._outboxes[queue].pop(receipt, None)

    def _in_state(self, queue, *states):
        return [job for job in self._jobs.values() if job.queue == queue and job.state in states]

    def _settle(self, job, outcome):
        job.result, job.error = outcome.result, outcome.error
        if outcome.verdict == "release":
            self._schedule(job, self._clock.now)
        elif suspension := outcome.suspension:
            self._schedule(job, suspension.until or FAR_FUTURE)
            job.wants = suspension.wants
            self._wake(job)
        else:
            states = {"complete": "completed", "fail": "failed", "cancel": "cancelled"}
            self._enter(job, states[outcome.verdict])

    def _write(self, job, write):
        topic = job.topics[write.topic]
        if write.token not in (None, job.token):
            return "unlocked"
        if isinstance(write, Trim):
            assert not write.before, "these programs never restart"
            if write.before is None:
                topic.clear()
            return "added"
        if write.id in topic:
            return "repeated"
        if job.topics[write.unless] or (job.state in FINISHED and not write.finished_too):
            return "finished"
        topic[write.id] = Entry(write.id, write.data, self._clock.now, next(self._numbers))
        self._wake(job)
        return "added"

    def _wake(self, job):
        if any(len(job.topics[topic]) >= wanted for topic, wanted in job.wants.items()):
            self._schedule(job, self._clock.now)

    def _schedule(self, job, ready_at):
        self._enter(job, "scheduled" if ready_at > self._clock.now else "waiting")
        job.ready_at = ready_at

    def _enter(self, job, state):
        job.state, job.since, job.token, job.wants = state, self._clock.now, None, {}
        for callback in job.callbacks if state in FINISHED else ():
            self._owe(job, callback)

    def _owe(self, job, callback):
        id = str(next(self._numbers))
        ending = Ending(id, callback, job.new.id, job.state, job.result, job.error)
        self._outboxes[job.queue][id] = ending

    def _stored(self, job):
        new = job.new
        return SimpleNamespace(
            **{name: getattr(new, name) for name in ("id", "task", "meta", "owner")},
            **{name: getattr(job, name) for name in ("state", "since", "enqueued_at", "result")},
            attempts=0,
            started_at=None,
            finished_at=job.since,
            superseded_by=None,
        )
