"""The tables, described once for every dialect. Any change needs a step in `migrations`.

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
    zeroed: tuple[str, ...] = ()
    """Columns that are 0, never NULL, in a row that was inserted without them."""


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
        # When an active job's lock expires, or a job that has never started does.
        "locked_until": "int",
        # The end of a finished job's retention.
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
        # NULL for a plain job. See `extras.Extras`.
        "extras": "bytes",
        # 1 while the job is active as a rider.
        "rider": "int",
        # A `rows.Watch`, once somebody has watched the job.
        "watched": "int",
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

_ZEROED = (
    *("paused_until", "held_until", "groups_held_until"),
    *("riders", "suspended", "behind_key", "followed", "outbox"),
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
        **dict.fromkeys(_ZEROED, "int"),
        "lookahead": "bytes",
    },
    ("queue_key",),
    zeroed=_ZEROED,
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
        # Since when the worker has had slots that it could not fill. NULL for code of format 1.
        "idle_since": "int",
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

# The columns are explained at `rows.KeyRow`.
KEYS = Table(
    "keys",
    {
        "name": "name",
        "queue_key": "int",
        "task": "name",
        "pending": "name",
        "running": "name",
        "started_at": "int",
        "keep_until": "int",
    },
    ("name", "queue_key", "task"),
    (Index("vacant", "queue_key, keep_until", "keep_until IS NOT NULL"),),
)

# What a request was answered, so that its repeat gets the same answer.
RECEIPTS = Table(
    "receipts",
    {"id": "name", "queue_key": "int", "kind": "word", "answer": "name", "keep_until": "int"},
    ("id", "queue_key", "kind"),
    (Index("outdated", "queue_key, keep_until", "keep_until IS NOT NULL"),),
)

HOLDS = Table(
    "holds",
    {"grp": "name", "queue_key": "int", "held_until": "int"},
    ("grp", "queue_key"),
    (Index("held", "queue_key, held_until", "held_until IS NOT NULL"),),
)

# The entries of every journal. A topic's are numbered from 1.
ENTRIES = Table(
    "entries",
    {
        "seq": "serial",
        "job_seq": "int",
        "number": "int",
        "added_at": "int",
        "topic": "name",
        "id": "name",
        "data": "bytes",
    },
    ("id", "job_seq", "topic"),
    (Index("journal", "job_seq, topic, number", "number IS NOT NULL"),),
)

OUTBOX = Table(
    "outbox",
    {
        "queue_key": "int",
        # Receipts sort by age, and none is ever used again.
        "receipt": "word",
        "state": "word",
        "job": "name",
        "error": "bytes",
        "follower": "bytes",
        "result": "bytes",
    },
    ("queue_key", "receipt"),
)

REGISTERS = Table(
    "registers",
    {
        "name": "name",
        "grp": "name",
        "revision": "word",
        "written_at": "int",
        "keep_until": "int",
        "data": "bytes",
    },
    ("name", "grp"),
    (Index("lapse", "keep_until", "keep_until IS NOT NULL"),),
)

_SUMS = ("completed", "failed", "retried", "ran", "longest")
TALLIES = Table(
    "tallies",
    {"queue_key": "int", "at_minute": "int", "task": "name", **dict.fromkeys(_SUMS, "int")},
    ("queue_key", "at_minute", "task"),
    zeroed=_SUMS,
)

# Recent changes to watched jobs and registers, for listeners that poll.
CHANGES = Table(
    "changes",
    {"seq": "serial", "queue_key": "int", "noted_at": "int", "names": "bytes"},
    (),
)

# The highest version here is the oldest format whose code may work on the store.
FORMAT = Table("format", {"version": "int"}, ("version",))

# The highest version here is the format that the tables have. Format 1 lacks this table.
LAYOUT = Table("layout", {"version": "int"}, ("version",))

TABLES = (
    *(FORMAT, LAYOUT, JOBS, QUEUES, LANES, RATES, WORKERS, SCHEDULES, HISTORY),
    *(KEYS, RECEIPTS, HOLDS, ENTRIES, OUTBOX, REGISTERS, TALLIES, CHANGES),
)
