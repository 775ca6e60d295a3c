"""The tables, described once for every dialect. This is format 1; changes go in `migrations`.

Tables and indexes are named `<prefix>_<one word>`, so no two prefixes can produce the same name.
Every index but the keys is partial, and no two share a condition. A query can therefore use only
the index that it was written for, whatever the planner's statistics claim.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from typing import Literal

Type = Literal["serial", "int", "name", "word", "bytes"]
"""A `name` is a user's text of up to 255 characters, and a `word` is our own short ASCII."""

NEVER = 2**62
"""A time later than any other."""


@lru_cache(maxsize=4096)
def key_of(queue: str) -> int:
    """A queue's key in every table. Being a hash, it takes no look-up, no lock and little room."""
    return int.from_bytes(blake2b(queue.encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class Index:
    name: str
    columns: str
    where: str
    without_where: str = ""
    """The columns to use instead on a server that has no partial indexes."""


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    columns: dict[str, Type]
    key: tuple[str, ...]
    """Unique. It is also the primary key, unless there is a serial column."""
    indexes: tuple[Index, ...] = ()


JOBS = Table(
    "jobs",
    {
        "seq": "serial",
        "queue_key": "int",
        # One of the public states, or 'new' while the job is in the inbox.
        "state": "word",
        # The priority negated, so that every index can be ascending.
        "tier": "int",
        # The place in a lane; in other states it breaks ties in `state_at`.
        "pos": "int",
        # When a scheduled job is due, an active one started, or a finished one finished.
        "state_at": "int",
        "locked_until": "int",
        "expires_at": "int",
        "attempts": "int",
        "enqueued_at": "int",
        "ready_at": "int",
        "started_at": "int",
        "requeue_offset": "int",
        "passed_at": "int",
        "requeued_by": "word",
        "token": "word",
        "grp": "name",
        "id": "name",
        "queue": "name",
        "task": "name",
        "note": "bytes",
        "meta": "bytes",
        "progress": "bytes",
        "errors": "bytes",
        "result": "bytes",
        "payload": "bytes",
    },
    ("id", "queue_key"),
    (
        Index("inbox", "queue_key, seq", "state = 'new'", "state, queue_key, seq"),
        Index(
            "waiting",
            "queue_key, tier, grp, pos",
            "state = 'waiting'",
            "queue_key, state, tier, grp, pos",
        ),
        Index("timeline", "queue_key, state, state_at, pos", "state_at IS NOT NULL"),
        Index("locks", "queue_key, locked_until", "locked_until IS NOT NULL"),
        Index("busy", "grp, queue_key", "state = 'active' AND grp <> ''", "queue_key, state, grp"),
        Index("expiry", "queue_key, expires_at", "expires_at IS NOT NULL"),
    ),
)

# The columns are explained at `rows.QueueRow`.
QUEUES = Table(
    "queues",
    {
        "queue_key": "int",
        "paused": "int",
        "tick": "int",
        "next_due": "int",
        "next_expiry": "int",
        "next_reopening": "int",
        "scheduled": "int",
        "waiting": "int",
        "active": "int",
        "completed": "int",
        "failed": "int",
        "cancelled": "int",
        "added": "int",
        "revoked": "int",
        "changed": "int",
        "tally": "bytes",
        "starts": "bytes",
        "declared_limits": "bytes",
        "override_limits": "bytes",
        "name": "name",
    },
    ("queue_key",),
)

LANES = Table(
    "lanes",
    {
        "grp": "name",
        "queue_key": "int",
        "tier": "int",
        "size": "int",
        "head": "int",
        "turn": "int",
        "blocked_until": "int",
    },
    ("grp", "queue_key", "tier"),
    (
        Index(
            "rotation",
            "queue_key, tier, turn",
            "blocked_until IS NULL",
            "queue_key, blocked_until, tier, turn",
        ),
        Index("blocked", "queue_key, blocked_until", "blocked_until IS NOT NULL"),
    ),
)

RATES = Table(
    "rates",
    {"grp": "name", "queue_key": "int", "spent_at": "int", "starts": "bytes"},
    ("grp", "queue_key"),
    (Index("spent", "queue_key, spent_at", "spent_at IS NOT NULL"),),
)

WORKERS = Table(
    "workers",
    {
        "queue_key": "int",
        "id": "word",
        "seen_at": "int",
        "live_until": "int",
        "keep_until": "int",
        "joined_in": "int",
        "last_exchange": "int",
        "receipt": "bytes",
        "info": "bytes",
    },
    ("queue_key", "id"),
)

SCHEDULES = Table(
    "schedules",
    {"queue_key": "int", "id": "name", "revision": "word", "due_at": "int", "data": "bytes"},
    ("queue_key", "id"),
    (Index("due", "queue_key, due_at", "due_at IS NOT NULL"),),
)

HISTORY = Table(
    "history",
    {"queue_key": "int", "at_minute": "int", "tally": "bytes"},
    ("queue_key", "at_minute"),
)

FORMAT = Table("format", {"version": "int"}, ("version",))

TABLES = (JOBS, QUEUES, LANES, RATES, WORKERS, SCHEDULES, HISTORY)
