"""The journal, in which a job keeps data, and the outbox, through which its end is reported.

A job's journal is a set of topics, each an append-only list of entries with unique ids. It goes
when the job does. A workflow keeps its history in one topic and gets its messages in others, and
each stream is a topic. Entries have positions from 0, which trimming doesn't change.

A job may have callbacks, which are opaque to a store. Each time that the job finishes, and when it
is deleted other than by pruning, the same atomic step puts an `Ending` for each callback in the
outbox of the job's queue. Whoever reads one there acts on it, and then acknowledges it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from asyncqueue.stores.contract.records import Failure, NewJob
from asyncqueue.values.model import State


@dataclass(slots=True)
class Entry:
    id: str
    data: bytes
    at: int
    """When the store took it. It never falls within a topic."""
    order: int = 0
    """Grows with each entry that the job gets, in whichever topic. It may skip numbers. Entries
    that were migrated from format 2 have 0."""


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
    """The most entries that the topic may keep. Trimmed ones don't count."""
    unless: str | None = None
    """A topic. If that has ever had an entry, this one is refused as if the job had finished."""
    start: NewJob | None = None
    """A job with this id and no key, which is first added as by `Store.add`, in the same step."""
    at: int | None = None
    order: int | None = None
    """With `at`, what the entry had in the store from which it is copied. Later entries of the
    job get a higher order."""


@dataclass(slots=True)
class Trim:
    """Drops a topic's oldest entries, and forgets their ids. They can't be read from then on, and
    a store may reclaim their room later, a batch at a time. Finished jobs are trimmed too."""

    job: str
    topic: str
    before: int | None
    """The position of the first entry to keep; if the topic is shorter, the next entry gets this
    position. None removes the topic, so that its next entry has position 0."""
    token: str | None = None
    """If given, it must hold the job's lock."""


JournalWrite = Append | Trim

Appended = Literal["added", "repeated", "missing", "finished", "unlocked", "full", "conflict"]
"""Checked in the order: conflict (the id of `start` is another task's), missing, unlocked,
repeated (the topic has that id), finished, full. A `Trim` is added, missing or unlocked."""


@dataclass(frozen=True, slots=True)
class JournalRead:
    job: str
    topic: str
    start: int = 0
    """The position of the first entry to read. A read of trimmed entries begins after them."""


@dataclass(slots=True)
class JournalPage:
    entries: list[Entry]
    """At most `BATCH`. There are fewer once a reply passes `BATCH_BYTES`, perhaps none; but the
    first read of a call that has any entries gets one at least."""
    total: int
    """The position that the topic's next entry will have."""
    first: int = 0
    """The position of the oldest entry that the topic keeps."""
    state: State | None = None
    """The job's state, read no later than the entries. None if there is no such job."""


@dataclass(frozen=True, slots=True)
class Ending:
    id: str
    """What to acknowledge."""
    callback: bytes
    job: str
    state: Literal["completed", "failed", "cancelled", "deleted"]
    result: bytes = b""
    error: Failure | None = None
    """The last error of a job that failed or was cancelled."""
