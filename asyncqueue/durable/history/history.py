"""The events that a workflow records, and the state that they add up to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from pydantic_core import from_json

from asyncqueue.durable.history.identity import CallId
from asyncqueue.durable.history.messages import Ended, Error, Reason, unpack
from asyncqueue.stores.contract.journal import Entry
from asyncqueue.stores.contract.store import MAX_ERRORS
from asyncqueue.values import checks
from asyncqueue.values.codec import decode_data
from asyncqueue.values.model import AttemptError, JobRef, StepInfo

MAX_CALLS = 10_000
MAX_LISTED = 100
"""How many of a call's children its record names."""


class Children(TypedDict):
    first: int
    """A workflow numbers its children, and never uses a number twice."""
    count: int
    listed: list[tuple[str, str]]


class Stop(TypedDict):
    """The job is about to fail because of these calls."""

    causes: list[CallId]
    resumable: bool
    """No call followed the failure, so running the causes again undoes nothing."""
    error: str
    """The type of the job's error, by which to tell that it did fail."""


class Parked(TypedDict):
    """The workflow's code has nothing to do until this, though `gathers` have children to add."""

    wants: dict[str, int]
    until: int | None
    reason: Reason
    gathers: list[CallId]


class Event(TypedDict, total=False):
    """One entry of the history. Stored workflows must keep opening, so keys are only ever added."""

    call: CallId
    """The call that the keys down to `together` are about."""
    arguments: str
    began: int
    until: int
    error: Error
    taken: bool
    """A signal has left the mailbox."""
    children: Children
    limit: int
    members: list[int]
    part: int
    """The result is one piece of a long list, whose last piece comes with the outcome."""
    outcome: Literal["completed", "failed"]
    together: bool
    """The outcome is handed over at the same moment as the one before."""

    alone: bool
    """When the latest outcome before this event was handed over, no other call was open."""
    stop: Stop
    resume: list[CallId]
    rewind: int
    cancelled: bool
    requests: int
    """How many requests have been applied, with this event."""
    parked: Parked


class Request(TypedDict, total=False):
    rewind: int
    length: int
    """A rewind is void unless the history still has this many entries."""
    cancelled: bool
    """The workflow was cancelled, and its children with it."""


@dataclass(slots=True, eq=False)
class Record:
    """All that is known of one call."""

    id: CallId
    arguments: str
    generation: int
    """How many rewinds came before it."""
    started_at: int
    finished_at: int | None = None
    state: Literal["waiting", "completed", "failed"] = "waiting"
    result: bytes = b""
    parts: Sequence[bytes] = ()
    errors: Sequence[Error] = ()
    attempts: int = 0
    """A step's failed attempts since it was last retried by hand."""
    until: int | None = None
    children: Children | None = None
    limit: int | None = None
    rounds: Sequence[int] = (0,)
    """A wait for children starts a new round each time that it is retried."""
    members: list[int] | None = None
    """Which children a round after the first waits for."""
    together: bool = False
    alone: bool = False

    def endings(self) -> list[str | Ended]:
        """For each awaited child, its result as JSON text, or else how it ended."""
        return [item for part in (*self.parts, self.result) if part for item in from_json(part)]


@dataclass(slots=True)
class History:
    records: dict[CallId, Record] = field(default_factory=dict)
    """In the order of their first events, which gives them their numbers."""
    outcomes: dict[CallId, Record] = field(default_factory=dict)
    """The records that have ended, in that order."""
    taken: Counter[str] = field(default_factory=Counter)
    """How many signals of each name have left the mailbox. A rewind doesn't put them back."""
    length: int = 0
    size: int = 0
    generation: int = 0
    next_child: int = 0
    stop: Stop | None = None
    stopped_at: int = 0
    parked: Parked | None = None
    _requests: int = 0
    _round: int = 0
    _cancelled_below: int = 0

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> History:
        history = cls()
        for entry in entries:
            event, result = unpack(entry.data)
            history.apply(event, result, entry.at, len(entry.data))
        return history

    @property
    def last_outcome(self) -> Record | None:
        return next(reversed(self.outcomes.values()), None)

    def apply(self, event: Event, result: bytes, at: int, size: int) -> None:
        self.length += 1
        self.size += size
        self.parked = event.get("parked")
        if "alone" in event and (last := self.last_outcome):
            last.alone = True
        if "call" in event:
            self.stop = None
            self._update(event, result, at)
        elif "stop" in event:
            self.stop, self.stopped_at = event["stop"], at
        elif "resume" in event:
            self._resume(CallId(*id) for id in event["resume"])
        elif "rewind" in event:
            self._rewind(event["rewind"])
        elif "cancelled" in event:
            self._after_cancel()
        self._requests = event.get("requests", self._requests)

    def requested(self, entries: Sequence[Entry]) -> list[Event]:
        """The events that carry out the requests which haven't been applied yet."""
        events: list[Event] = []
        for count, entry in enumerate(entries[self._requests :], self._requests + 1):
            request: Request = from_json(entry.data)
            if "cancelled" in request:
                events.append({"cancelled": True, "requests": count})
            elif request.get("length") == self.length:
                events.append({"rewind": request["rewind"], "requests": count})
        return events

    def steps(self) -> list[StepInfo]:
        return [_describe(number, each) for number, each in enumerate(self.records.values(), 1)]

    def _update(self, event: Event, result: bytes, at: int) -> None:
        id = CallId(*event["call"])
        record = self.records.get(id)
        if record is None:
            record = Record(id, event.get("arguments", ""), self.generation, event.get("began", at))
            self.records[id] = record
        record.until = event.get("until", record.until)
        if "error" in event:
            record.errors = [*record.errors, event["error"]][-MAX_ERRORS:]
            record.attempts += 1
        if "taken" in event:
            self.taken[id.name] += 1
        if children := event.get("children"):
            if record.children is None and children["first"] < self._cancelled_below:
                record.rounds = (0, self._round)
            record.children, record.limit = children, event.get("limit", record.limit)
            self.next_child = max(self.next_child, children["first"] + children["count"])
        if "members" in event:
            record.members = event["members"]
        if "part" in event:
            record.parts = [*record.parts[: event["part"]], result]
        elif "outcome" in event:
            record.state, record.result, record.finished_at = event["outcome"], result, at
            record.together = "together" in event
            self.outcomes[id] = record

    def _resume(self, ids: Iterable[CallId]) -> None:
        self.stop = None
        self._round += 1
        for id in ids:
            if record := self.records.get(id):
                self.outcomes.pop(id, None)
                record.state, record.finished_at, record.until = "waiting", None, None
                record.result, record.attempts, record.alone = b"", 0, False
                self._next_round(record)

    def _after_cancel(self) -> None:
        """The children that were cancelled with the workflow run again once they are awaited."""
        self._round += 1
        self._cancelled_below = self.next_child
        for record in self.records.values():
            if record.children and record.state == "waiting":
                self._next_round(record)

    def _next_round(self, record: Record) -> None:
        record.rounds, record.members, record.parts = (*record.rounds, self._round), None, ()

    def _rewind(self, number: int) -> None:
        self.stop = None
        self.generation += 1
        for id in list(self.records)[number - 1 :]:
            del self.records[id]
            self.outcomes.pop(id, None)


def attempt_error(error: Error) -> AttemptError:
    return AttemptError(
        attempt=error["attempt"],
        at=checks.to_datetime(error["at"]),
        type=error["type"],
        message=error["message"],
        traceback=error["traceback"],
    )


def _describe(number: int, record: Record) -> StepInfo:
    children = record.children
    return StepInfo(
        number=number,
        kind=record.id.kind,
        name=record.id.name,
        state=record.state,
        started_at=checks.to_datetime(record.started_at),
        finished_at=None if record.finished_at is None else checks.to_datetime(record.finished_at),
        arguments=record.arguments,
        result=_result(record),
        errors=tuple(map(attempt_error, record.errors)),
        children=tuple(JobRef(queue=q, id=id) for q, id in children["listed"]) if children else (),
        child_count=children["count"] if children else 0,
    )


def _result(record: Record) -> Any:
    kind = record.id.kind
    if kind == "step" or not record.result:
        return decode_data(record.result)
    if kind == "signal":
        return decode_data(record.result).get("value")
    if not record.result.startswith(b"["):  # an enqueue, which says only which jobs it joined
        return None
    results = [decode_data(e.encode()) if isinstance(e, str) else None for e in record.endings()]
    return results if kind == "gather" else results[0]
