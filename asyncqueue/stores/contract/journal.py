"""Records for jobs that remember and that tell: the journal, and the outbox.

A job's journal is a set of topics, each an append-only list of entries with unique ids. It goes
when the job does. A workflow keeps its history in one topic, and gets its messages in others.

A job may have followers, which are opaque to a store. Each time that the job finishes, and when it
is deleted other than by pruning, the same atomic step puts an `Ending` for each follower in the
outbox of the job's queue. Whoever reads one there acts on it, and then acknowledges it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from asyncqueue.stores.contract.records import Failure
from asyncqueue.values.model import State


@dataclass(slots=True)
class Entry:
    id: str
    data: bytes
    at: int
    """When the store took it. It never falls within a topic."""


@dataclass(slots=True)
class Append:
    """Adds an entry at the end of a topic. Topics and ids are names of up to 255 characters."""

    job: str
    topic: str
    id: str
    data: bytes
    token: str | None = None
    """If given, it must hold the job's lock."""
    finished_too: bool = False
    """Whether a finished job takes the entry."""
    limit: int | None = None
    """The most entries that the topic may have."""
    at: int | None = None
    """The entry's time, when it is copied from another store."""


Appended = Literal["added", "repeated", "missing", "finished", "unlocked", "full"]
"""Checked in the order: missing, unlocked, repeated (the topic has that id), finished, full."""


@dataclass(frozen=True, slots=True)
class JournalRead:
    job: str
    topic: str
    start: int = 0
    """How many entries to skip."""


@dataclass(slots=True)
class JournalPage:
    entries: list[Entry]
    """At most `BATCH`. There are fewer once a reply passes `BATCH_BYTES`, perhaps none; but the
    first read of a call that has any entries gets one at least."""
    total: int
    """How many entries the topic has."""


@dataclass(frozen=True, slots=True)
class Ending:
    receipt: str
    """What to acknowledge."""
    follower: bytes
    job: str
    state: Literal["completed", "failed", "cancelled", "deleted", "moved"]
    result: bytes = b""
    error: Failure | None = None
    """The last error of a job that failed or was cancelled."""


@dataclass(frozen=True, slots=True)
class Handover:
    """Replaces a job with an `Ending` of state `moved`, whose follower is `data`."""

    id: str
    state: State
    attempts: int
    enqueued_at: int
    """The job is handed over only if it still has this state, attempts and time of enqueue."""
    data: bytes
