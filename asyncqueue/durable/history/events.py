"""What a workflow writes to its history. Stored workflows must keep opening, so keys are only ever
added.

An entry of the history holds one event, its result if it has one, and the events without results
that followed it. So a step's outcome and the starts that it led to are one write.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

from asyncqueue.durable.history.identity import CallId
from asyncqueue.durable.history.messages import Error, Reason, pack

MAX_LISTED = 100
"""How many of a call's children its record names."""
_MAX_FOLLOWING = 1000
"""The most events that share an entry."""


class Children(TypedDict):
    first: int
    """A workflow numbers its children, and never uses a number twice."""
    count: int
    listed: list[tuple[str, str]]
    """The queues and ids of the first ones."""
    queues: NotRequired[dict[str, str]]
    """Each index at which the queue changes, with that queue. Only if some aren't listed."""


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


class Restart(TypedDict):
    """What a history inherits from the one before. The event's result is the new arguments."""

    count: int
    generation: int
    next_child: int
    taken: dict[str, int]
    returned: dict[str, list[int]]
    spent: list[str]
    """The topics that only earlier histories had a use for."""
    awaited: list[str]
    """Those of them that a child may yet write to, which the next restart removes again."""


class Event(TypedDict, total=False):
    call: CallId
    """The call that the keys down to `together` are about."""
    given: str
    """The call's other tag, where that differs. See `identity.Digests`."""
    arguments: str
    began: int
    schema: dict[str, Any]
    """The JSON Schema of a signal, with the first wait for it."""
    until: int
    attempt: int
    """The time at which an attempt of a step starts."""
    released: bool
    """The attempt was stopped from outside, and doesn't count."""
    abandoned: bool
    """The workflow's code has cancelled the call."""
    error: Error
    taken: bool
    """The next signal has left the mailbox."""
    children: Children
    limit: int
    members: list[int]
    part: int
    """The result is one piece of a long list, whose last piece comes with the outcome."""
    outcome: Literal["completed", "failed"]
    together: bool
    """Format 2 only: the outcome is handed over at the same moment as the one before."""

    now: int
    """With an outcome, the time that the workflow's code sees from then on. With `resume`, `rewind`
    and `cancelled`, the time of the retry. Format 2 has none."""
    begin: int
    """The time at which the workflow's code first ran. Calls before this event are of format 2."""
    input: bool
    """The result is the workflow's arguments, with fields that the job's payload lacks."""
    defaults: dict[str, str]
    """The encoded defaults of the parameters that the job's payload leaves out."""
    unplayed: int
    """The workflow's code didn't get through this turn: it raised, or never got the outcome."""
    restart: Restart
    stop: Stop
    resume: list[CallId]
    rewind: int
    cancelled: bool
    """The workflow was cancelled, and its children with it, and is now retried."""
    requests: int
    """How many requests have been applied, with this event."""
    parked: Parked
    then: list[Event]


class Request(TypedDict, total=False):
    """Format 2 only: a change that the history's next writer is to make."""

    rewind: int
    length: int
    """A rewind is void unless the history still has this many entries."""
    cancelled: bool


def to_entries(events: Sequence[tuple[Event, bytes]]) -> list[tuple[bytes, int]]:
    """Pack events with their results, in order, into as few entries as will hold them.

    Returns each entry, and the size of the result in it.
    """
    groups: list[tuple[Event, bytes, list[Event]]] = []
    for event, result in events:
        if result or not groups or len(groups[-1][2]) == _MAX_FOLLOWING:
            groups.append((event, result, []))
        else:
            groups[-1][2].append(event)
    return [
        (pack({**event, "then": following} if following else event, result), len(result))
        for event, result, following in groups
    ]
