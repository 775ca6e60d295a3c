"""The state that a workflow's events add up to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from asyncqueue.durable.history.events import Children, Event, Parked, Request, Restart, Stop
from asyncqueue.durable.history.identity import CANCEL, CallId, is_timer
from asyncqueue.durable.history.messages import Ended, Error, unpack
from asyncqueue.stores.contract.journal import Entry
from asyncqueue.stores.contract.store import MAX_ERRORS

MAX_CALLS = 10_000
_USUAL_KEYS = frozenset({"call", "arguments", "began", "attempt", "outcome", "now", "then"})
"""All that the events of a step have, if its first attempt succeeds."""


@dataclass(slots=True, eq=False)
class Record:
    """All that is known of one call."""

    id: CallId
    given: str
    arguments: str
    generation: int
    """How many rewinds and restarts came before it."""
    started_at: int
    legacy: bool
    """It was recorded in format 2, which has no starts of steps, timers or limiters."""
    finished_at: int | None = None
    state: Literal["waiting", "running", "cancelled", "completed", "failed"] = "waiting"
    result: bytes = b""
    parts: Sequence[bytes] = ()
    errors: Sequence[Error] = ()
    failures: int = 0
    """A step's failed attempts since it was last retried by hand."""
    starts: Sequence[int] = ()
    """When a step's latest attempts started."""
    has_run: bool = False
    """An attempt of the step has started, even if that was given back."""
    turn: int = 0
    """The number of its outcome among all that the history has had."""
    until: int | None = None
    signals: Sequence[int] = ()
    """The positions in the mailbox of the signals that a wait took."""
    children: Children | None = None
    limit: int | None = None
    rounds: Sequence[int] = (0,)
    """A wait for children starts a new round each time that it is retried."""
    members: list[int] | None = None
    """Which children a round after the first waits for."""
    together: bool = False

    @property
    def has_outcome(self) -> bool:
        return self.state in ("completed", "failed")

    def start(self, at: int) -> None:
        self.state, self.until, self.has_run = "running", None, True
        self.starts = (*self.starts[1 - MAX_ERRORS :], at)

    def endings(self) -> Iterator[str | Ended]:
        """For each awaited child, its encoded result as text, or else how it ended."""
        return (item for part in (*self.parts, self.result) if part for item in from_json(part))


@dataclass(slots=True)
class Taken:
    """Which signals have left one mailbox."""

    count: int = 0
    returned: list[int] = field(default_factory=list)
    """The positions below `count` that a rewind has put back, in order."""

    @property
    def next(self) -> int:
        return self.returned[0] if self.returned else self.count

    def take(self) -> int:
        if self.returned:
            return self.returned.pop(0)
        self.count += 1
        return self.count - 1


@dataclass(slots=True)
class History:
    records: dict[CallId, Record] = field(default_factory=dict)
    """In the order of their first events, which gives them their numbers."""
    outcomes: dict[CallId, Record] = field(default_factory=dict)
    """The records that have ended, in the order in which the workflow's code heard of it."""
    taken: dict[str, Taken] = field(default_factory=dict)
    schemas: dict[str, dict[str, Any]] = field(default_factory=dict)
    first: int = 0
    """The position in the journal of its first entry."""
    size: int = 0
    generation: int = 0
    turns: int = 0
    """How many outcomes it has had, forgotten ones included and patches apart."""
    cuts: list[int] = field(default_factory=list)
    """For each retry that forgot something, the first turn that no longer holds."""
    next_child: int = 0
    forgotten_children: list[range] = field(default_factory=list)
    started_at: int | None = None
    begun: bool = False
    """It has a `begin` event."""
    cancelled: bool = False
    """The workflow's code has been given a `CancelledError`."""
    retried_at: int = 0
    unplayed: int | None = None
    """From this turn on, a replay may reach code that no attempt has run."""
    input: bytes | None = None
    defaults: dict[str, str] = field(default_factory=dict)
    restart: Restart | None = None
    stop: Stop | None = None
    stopped_at: int = 0
    parked: Parked | None = None
    _requests: int = 0
    _round: int = 0
    _retry_below: int = 0
    """A child with a lower number that has ended badly is retried when it is next awaited."""

    @classmethod
    def of(cls, entries: Iterable[Entry], first: int = 0) -> History:
        history = cls(first=first)
        for position, entry in enumerate(entries, first):
            event, result = unpack(entry.data)
            if "restart" in event:
                history = cls(first=position)
            history.size += len(entry.data) - len(result)
            history.apply(event, result, entry.at)
            for following in event.get("then", ()):
                history.apply(following, b"", entry.at)
        return history

    @property
    def cleaned_up(self) -> bool:
        """Whether the workflow's code has made calls since it was cancelled."""
        latest = (id for id in reversed(self.records) if id.kind != "patch")
        return self.cancelled and next(latest) != CANCEL

    def precedes_cancel(self, record: Record) -> bool:
        return self.cancelled and self.number_of(record) < self.number_of(self.records[CANCEL])

    def number_of(self, record: Record) -> int:
        return list(self.records).index(record.id) + 1

    def taken_from(self, mailbox: str) -> Taken:
        if mailbox not in self.taken:
            self.taken[mailbox] = Taken()
        return self.taken[mailbox]

    def apply(self, event: Event, result: bytes, at: int) -> None:
        self.size += len(result)
        self.parked = event.get("parked")
        if self.started_at is None:
            self.started_at = event.get("begin", at)
        if "call" in event:
            self.stop = None
            self._update(event, result, at)
        elif "unplayed" in event:
            if self.unplayed is None:
                self.unplayed = event["unplayed"]
        elif "stop" in event:
            self.stop, self.stopped_at = event["stop"], at
        elif "resume" in event or "rewind" in event or "cancelled" in event:
            self._retry(event)
        else:
            self._set_up(event, result)

    def requested(self, entries: Sequence[Entry], length: int) -> list[Event]:
        """The events that carry out the requests of format 2 which haven't been applied yet.
        `length` is how many entries the history has."""
        events: list[Event] = []
        for count, entry in enumerate(entries[self._requests :], self._requests + 1):
            request: Request = from_json(entry.data)
            if "cancelled" in request:
                events.append({"cancelled": True, "requests": count})
            elif request.get("length") == length:
                events.append({"rewind": request["rewind"], "requests": count})
        return [] if self.begun or self.restart else events

    def _set_up(self, event: Event, result: bytes) -> None:
        if "begin" in event:
            self.begun = True
            if self.records:  # in format 2 a timer began again with each replay
                self.retried_at = event["begin"]
            else:
                self.started_at = event["begin"]
        if restart := event.get("restart"):
            self.restart, self.generation = restart, restart["generation"]
            self.next_child = restart["next_child"]
            for name, count in restart["taken"].items():
                self.taken[name] = Taken(count, list(restart["returned"].get(name, ())))
        if restart or "input" in event:
            self.input = result
        self.defaults.update(event.get("defaults", ()))

    def _update(self, event: Event, result: bytes, at: int) -> None:
        id = event["call"]
        if type(id) is not CallId:  # it was read from JSON
            id = CallId(*id)
        record = self.records.get(id)
        if record is None:
            given, arguments = event.get("given", id.tag), event.get("arguments", "")
            began = event.get("began", at)
            record = Record(id, given, arguments, self.generation, began, not self.begun)
            self.records[id], self.unplayed = record, None
            self.cancelled |= id.kind == "cancel"
        record.state, record.finished_at = "waiting", None
        if not _USUAL_KEYS.issuperset(event):
            self._update_details(record, event, result, at)
        if "attempt" in event:
            record.start(event["attempt"])
        if "outcome" in event:
            record.state, record.result = event["outcome"], result
            record.finished_at = event.get("now", at)
            self.outcomes[id] = record
            if id.kind != "patch":
                record.turn = self.turns = self.turns + 1

    def _update_details(self, record: Record, event: Event, result: bytes, at: int) -> None:
        id = record.id
        record.until = event.get("until", record.until)
        record.together = "together" in event
        if "released" in event:
            record.starts = record.starts[:-1]
        if "abandoned" in event:
            record.state, record.finished_at = "cancelled", at
        if "error" in event:
            record.errors = [*record.errors, event["error"]][-MAX_ERRORS:]
            record.failures += 1
        if "schema" in event:
            self.schemas[id.name] = event["schema"]
        if "taken" in event:
            record.signals = [*record.signals, self.taken_from(id.name).take()]
        if children := event.get("children"):
            if record.children is None and children["first"] < self._retry_below:
                record.rounds = (0, self._round)
            record.children, record.limit = children, event.get("limit", record.limit)
            self.next_child = max(self.next_child, children["first"] + children["count"])
        if "members" in event:
            record.members = event["members"]
        if "part" in event:
            record.parts = [*record.parts[: event["part"]], result]

    def _retry(self, event: Event) -> None:
        self.stop = None
        self.retried_at = event.get("now", self.retried_at)
        self._requests = event.get("requests", self._requests)
        turns = {id: each.turn for id, each in self.outcomes.items() if each.turn}
        if "resume" in event:
            self._resume(CallId(*id) for id in event["resume"])
        if "rewind" in event:
            self._rewind(event["rewind"], put_back="now" in event)
        if "cancelled" in event:
            self._reopen()
        forgotten = [turn for id, turn in turns.items() if id not in self.outcomes]
        if forgotten or "rewind" in event:
            self.cuts.append(min(forgotten, default=self.turns + 1))

    def _resume(self, ids: Iterable[CallId]) -> None:
        self._round += 1
        for id in ids:
            if is_timer(id):
                self._forget(id)
            elif record := self.records.get(id):
                self.outcomes.pop(id, None)
                record.state, record.finished_at, record.until = "waiting", None, None
                record.result, record.failures, record.together = b"", 0, False
                self._next_round(record)

    def _reopen(self) -> None:
        """Whatever the end of the job interrupted runs again, children included."""
        if not self.cleaned_up:
            self._forget(CANCEL)
        self._round += 1
        self._retry_below = self.next_child
        for record in self.records.values():
            if record.state == "running":
                record.state = "waiting"
            if record.children and not record.has_outcome:
                self._next_round(record)

    def _next_round(self, record: Record) -> None:
        record.rounds, record.members, record.parts = (*record.rounds, self._round), None, ()

    def _rewind(self, number: int, *, put_back: bool) -> None:
        """A rewind of format 2 put no signals back, and later events count on that."""
        self.generation += 1
        self.unplayed = 0
        records = list(self.records.values())
        kept = (each.children for each in records[: number - 1] if each.children)
        oldest = self.restart["next_child"] if self.restart else 0
        first = max((each["first"] + each["count"] for each in kept), default=oldest)
        if put_back and first < self.next_child:
            self.forgotten_children.append(range(first, self.next_child))
        for record in records[number - 1 :]:
            self._forget(record.id)
            if put_back and record.signals:
                taken = self.taken_from(record.id.name)
                taken.returned = sorted([*taken.returned, *record.signals])

    def _forget(self, id: CallId) -> None:
        self.records.pop(id, None)
        self.outcomes.pop(id, None)
        self.cancelled = CANCEL in self.records
