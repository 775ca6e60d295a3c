"""What a workflow's calls are waiting for: polled while it runs, and left to the store after."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from pydantic_core import to_json

from asyncqueue.client.journals import PAST_THE_END
from asyncqueue.durable.history import messages
from asyncqueue.durable.history.events import Parked
from asyncqueue.durable.history.identity import CallId
from asyncqueue.durable.history.messages import Error, Reason
from asyncqueue.durable.runtime.call import Call
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.stores.contract.journal import Entry, JournalRead
from asyncqueue.stores.contract.records import Suspension

_SHOWN_FIRST = ("signal", "children", "limiter", "retry", "sleep")


@dataclass(slots=True, eq=False)
class Wait:
    """It ends when `topic` has `count` entries, or at the reason's `until`."""

    call: Call
    reason: Reason
    topic: str | None = None
    count: int = 0
    gather: tuple[CallId, int] | None = None
    """A gather that waits only to add more children, and the count at which it is complete."""
    check: Callable[[bytes], Error | None] | None = None
    """For a wait on the mailbox that the reason names: says why a signal doesn't fit."""
    pause: int | None = None
    """For a wait that the store knows nothing of: the longest that a suspension may last."""


class Waits:
    def __init__(self, journal: Journal) -> None:
        self.all: dict[Call, Wait] = {}
        self.unread = False
        """A topic that is waited for may have entries, so nothing may be handed over yet."""
        self.notified = False
        self.watched = False
        self._journal = journal
        self._deadlines: list[tuple[int, int, Wait]] = []
        self._numbers = count()
        self._joins: dict[Wait, str] = {}
        self._readers: dict[str, dict[Wait, None]] = {}
        """For each mailbox, its waits in the order in which they get signals."""
        self._signals: dict[tuple[str, int], Entry] = {}
        """The signals that have been read but not taken, by name and position."""
        self._polled_at = 0

    @property
    def on_store(self) -> bool:
        """Whether another process can end one of the waits."""
        return bool(self._joins or self._readers)

    @property
    def horizon(self) -> int:
        """The time up to which whatever has reached the store is known here."""
        return self._polled_at if self.on_store else self._journal.now()

    def add(self, wait: Wait) -> None:
        self.all[wait.call] = wait
        if (until := wait.reason["until"]) is not None:
            heapq.heappush(self._deadlines, (until, next(self._numbers), wait))
        if wait.topic:
            self._joins[wait] = wait.topic
            self.unread = True
        if wait.check:
            self._readers.setdefault(name := wait.reason["name"], {})[wait] = None
            self.unread |= self._next_signal(name) is None

    def remove(self, call: Call) -> None:
        if wait := self.all.pop(call, None):
            self._joins.pop(wait, None)
            if wait.check:
                del self._readers[name := wait.reason["name"]][wait]
                if not self._readers[name]:
                    del self._readers[name]

    def deadline(self) -> int | None:
        while self._deadlines:
            until, _, wait = self._deadlines[0]
            if self.all.get(wait.call) is wait:
                return until
            heapq.heappop(self._deadlines)
        return None

    def expire(self, end: Callable[[Call], None]) -> bool:
        """End the waits that ran out before the next signal came. Says whether there were any."""
        if (until := self.deadline()) is None:
            return False
        signal, ended = self.first_signal(), False
        horizon = min(self.horizon, signal[1].at - 1) if signal else self.horizon
        while until is not None and until <= horizon:
            end(self._deadlines[0][2].call)
            until, ended = self.deadline(), True
        return ended

    def first_signal(self) -> tuple[Wait, Entry] | None:
        """Of the signals that a call waits for, the one that reached the store first."""
        found = [
            (next(iter(waits)), entry)
            for name, waits in self._readers.items()
            if (entry := self._next_signal(name))
        ]
        return min(found, key=lambda each: (each[1].at, each[1].order), default=None)

    def took_signal(self, name: str, position: int) -> None:
        del self._signals[name, position]
        self.unread |= name in self._readers and self._next_signal(name) is None

    async def poll(self, end: Callable[[Call], None]) -> None:
        """Read all that is waited for in one snapshot, and end the waits for children."""
        journal, job = self._journal, self._journal.host.claimed.id
        was_cancelled = journal.cancel_unread or bool(journal.cancel)
        self.unread = self.notified = journal.cancel_unread = False
        names = [name for name in self._readers if self._next_signal(name) is None]
        positions = [journal.history.taken_from(name).next for name in names]
        joins = self._joins.copy()
        reads = [
            JournalRead(job, messages.CANCEL),
            *map(JournalRead, [job] * len(names), map(messages.mailbox, names), positions),
            *(JournalRead(job, topic, PAST_THE_END) for topic in joins.values()),
        ]
        self._polled_at, [cancel, *pages] = await journal.read_pages(reads, watch=self.watched)
        journal.cancel = cancel.entries
        if was_cancelled and not cancel.total:  # a cancel that ends the job removes the request
            await journal.check_lock()
        self.unread |= bool(cancel.total and not cancel.entries)  # the reply was full
        for name, first, page in zip(names, positions, pages, strict=False):
            self.unread |= page.total > first and not page.entries
            for position, entry in enumerate(page.entries, first):
                self._signals[name, position] = entry
        for wait, page in zip(joins, pages[len(names) :], strict=True):
            if page.total >= wait.count and wait in self._joins:
                end(wait.call)

    def suspension(self, timer: int | None) -> tuple[Suspension, Parked | None]:
        """How to suspend; and, if a gather has children left to add, what else is waited for."""
        history, now = self._journal.history, self._journal.now()
        waits = list(self.all.values())
        reasons = sorted((w.reason for w in waits), key=lambda r: _SHOWN_FIRST.index(r["kind"]))
        reason: Reason = reasons[0].copy() if waits else Reason(kind="sleep", name="", until=None)
        if timer is not None and (reason["until"] is None or timer < reason["until"]):
            reason["until"] = timer
        if joins := [each["join"] for each in reasons if "join" in each]:
            reason["join"] = joins[0]
        pauses = (now + wait.pause for wait in waits if wait.pause is not None)
        until = min(filter(None, (self.deadline(), timer, *pauses)), default=None)
        wants = {} if history.cancelled else {messages.CANCEL: 1}
        for name in self._readers:
            wants[messages.mailbox(name)] = history.taken_from(name).next + 1
        for wait, topic in self._joins.items():
            wants[topic] = min(wait.count, wants.get(topic, wait.count))
        suspension = Suspension(wants, until, to_json(reason))
        limited = {topic: wait.gather for wait, topic in self._joins.items() if wait.gather}
        if not limited:
            return suspension, None
        return suspension, {
            "wants": wants | {topic: count for topic, (_, count) in limited.items()},
            "until": until,
            "reason": reason,
            "gathers": [id for id, _ in limited.values()],
        }

    def _next_signal(self, name: str) -> Entry | None:
        return self._signals.get((name, self._journal.history.taken_from(name).next))
