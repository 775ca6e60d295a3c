"""One attempt's access to its job's journal, and to the store's clock.

Every request waits out an outage, whose error must never reach the workflow's own `except`.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Sequence
from time import monotonic

from asyncqueue.client.journals import PAST_THE_END, Journals
from asyncqueue.client.outages import persist
from asyncqueue.durable.control import access
from asyncqueue.durable.history import events, messages
from asyncqueue.durable.history.events import Event
from asyncqueue.durable.history.history import History
from asyncqueue.durable.history.identity import CallId
from asyncqueue.durable.runtime.host import Host
from asyncqueue.errors import LockLost, StoreFull, StoreUnavailable
from asyncqueue.stores.contract.journal import (
    Append,
    Appended,
    Entry,
    JournalPage,
    JournalRead,
    JournalWrite,
    Trim,
)
from asyncqueue.values import meta

_MERGEABLE = frozenset({"call", "until", "children", "limit", "schema"})
"""What may be added to a call's first event while that is unwritten, since its order among other
calls' events doesn't matter."""


class Journal:
    """`history` is ahead of the store by the events that have been added but not yet flushed."""

    def __init__(self, host: Host) -> None:
        job = host.claimed
        self.host = host
        self.session = host.app.client.session()
        self.store = self.session.store
        self.run_id = messages.run_id(host.queue, job.id, meta.load(job.meta), job.enqueued_at)
        self.history = History()
        self.first = self.total = 0
        """The positions of the history's oldest entry, and of its next one."""
        self.cancel: list[Entry] = []
        """The entries of the cancel topic, as last read."""
        self.cancel_unread = False
        """A write has shown that the cancel topic has an entry."""
        self.may_have_signals = True
        """False if a write has shown that nobody has sent the job a signal."""
        self.lock_lost = False
        self.callbacks: set[bytes] = set()
        """Those that this attempt has given its own job."""
        self._events: list[tuple[Event, bytes]] = []
        self._first_events: dict[CallId, Event] = {}
        self._attached: list[JournalWrite] = []
        self._unsent: list[JournalWrite] = []
        self._journals = Journals.of(self.session)
        self._virtual = host.app.workflows.clock
        self._time, self._asked_at, self._answered_at = host.now, monotonic(), monotonic()

    def now(self) -> int:
        """An estimate of the store's time that is never ahead of it. It says what is due."""
        if self._virtual:
            return self._virtual.now
        return self._time + int((monotonic() - self._answered_at) * 1000)

    def latest(self) -> int:
        """An estimate that is never behind. A wait that starts from it is never too short."""
        if self._virtual:
            return self._virtual.now
        return self._time + math.ceil((monotonic() - self._asked_at) * 1000)

    @property
    def has_unwritten(self) -> bool:
        return bool(self._events or self._attached or self._unsent)

    async def load(self) -> None:
        host = self.host
        loaded = await access.load_with(self.read_pages, host.claimed.id)
        self.history, self.cancel = loaded.history, loaded.cancel
        self.first, self.total = loaded.first, loaded.total
        self._events += [(event, b"") for event in loaded.pending]

    def add(self, event: Event, result: bytes = b"") -> None:
        id, now = event.get("call"), event.get("now") or self.latest()
        first = None
        if id is not None and id not in self.history.records:
            event.setdefault("began", now)
            self._first_events[id] = event
        elif id is not None and self._first_events:
            first = self._first_events.pop(id, None)
        self.history.apply(event, result, now)
        if first and _MERGEABLE.issuperset(event):
            first.update(event)
            self._first_events[first["call"]] = first
        else:
            self._events.append((event, result))

    def add_start(self, id: CallId) -> None:
        """Add the start of a step's attempt, to the step's first event if that is unwritten."""
        if first := self._first_events.get(id):
            first["attempt"] = first["began"]
            self.history.records[id].start(first["began"])
        else:
            self.add({"call": id, "attempt": self.latest()})

    def attach(self, write: JournalWrite) -> None:
        """Make a write to another topic along with the events that have been added."""
        self._attached.append(write)

    async def flush(self, *, last: bool = False) -> None:
        """Raises `LockLost`.

        An entry's `unless` asks a question at no cost: whether the workflow has been cancelled or,
        with the `last` write, sent any signal. If so, the store refuses it, and it is sent again.
        """
        known = self.cancel or self.cancel_unread
        asks = last and bool(self._events) and not self._unsent
        self._pack(messages.SIGNAL_NAMES if asks else None if known else messages.CANCEL)
        if "finished" in await self.send(self._unsent):
            self.cancel_unread |= not asks
            for write in self._unsent:
                if isinstance(write, Append):
                    write.unless = None
            await self.send(self._unsent)
        elif asks:
            self.may_have_signals = False
        self._unsent = []

    async def write(self, topic: str, entries: Sequence[tuple[str, bytes]]) -> None:
        """Append (id, data) to another topic than the history. Raises `LockLost`."""
        job, token = self.host.claimed.id, self.host.token
        await self.send([Append(job, topic, id, data, token) for id, data in entries])

    async def check_lock(self) -> None:
        """Raises `LockLost`."""
        await self.send([Trim(self.host.claimed.id, messages.HISTORY, self.first, self.host.token)])

    async def send(self, writes: Sequence[JournalWrite]) -> list[Appended]:
        if not writes:
            return []
        try:
            answers = await self._journals.append(self.host.queue, writes)
        except (StoreUnavailable, StoreFull):
            answers = await persist(lambda: self._journals.append(self.host.queue, writes))
        if "unlocked" in answers or "missing" in answers:
            self.lock_lost = True
            raise LockLost(f"this attempt no longer holds job {self.host.claimed.id!r}")
        return answers

    async def read_pages(
        self, reads: Sequence[JournalRead], *, watch: bool = False
    ) -> tuple[int, list[JournalPage]]:
        async def read() -> tuple[int, list[JournalPage]]:
            asked_at = monotonic()
            now, pages = await self._journals.read(self.host.queue, reads, watch=watch)
            self._time, self._asked_at, self._answered_at = now, asked_at, monotonic()
            return now, pages

        return await persist(read)

    async def entries(
        self, topics: Sequence[str], start: int = 0, stop: int = PAST_THE_END
    ) -> AsyncIterator[tuple[str, list[Entry]]]:
        """Each topic's entries from `start` to `stop`, a page at a time, in the topics' order."""
        job = self.host.claimed.id
        _, pages = await self.read_pages([JournalRead(job, topic, start) for topic in topics])
        for topic, page in zip(topics, pages, strict=True):
            position = max(start, page.first)
            while True:
                yield topic, page.entries[: stop - position]
                position += len(page.entries)
                if position >= min(page.total, stop):
                    break
                _, [page] = await self.read_pages([JournalRead(job, topic, position)])

    async def read(self, topic: str, start: int = 0, stop: int = PAST_THE_END) -> list[Entry]:
        return [entry async for _, page in self.entries([topic], start, stop) for entry in page]

    async def count(self, topics: Sequence[str]) -> list[int]:
        """How many entries each topic has had."""
        reads = [JournalRead(self.host.claimed.id, topic, PAST_THE_END) for topic in topics]
        _, pages = await self.read_pages(reads)
        return [page.total for page in pages]

    def _pack(self, unless: str | None) -> None:
        host = self.host
        for event, _ in self._events:
            if "call" in event:  # JSON is made twice as fast of a plain tuple
                event["call"] = event["call"][:]  # type: ignore[typeddict-item]
        job, token = host.claimed.id, host.token
        for data, result_size in events.to_entries(self._events):
            # The id lets the store know a repeat of this very write, and no other attempt's.
            id = f"{token} {self.total}"
            self._unsent.append(Append(job, messages.HISTORY, id, data, token, unless=unless))
            self.total += 1
            self.history.size += len(data) - result_size
        self._unsent += self._attached
        self._events, self._attached, self._first_events = [], [], {}
