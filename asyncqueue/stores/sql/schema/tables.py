"""The tables, described once for every dialect. Any change needs a new format.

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


def digest_of(text: str) -> int:
    """63 bits, so that it fits in any database's integer."""
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 1


@lru_cache(maxsize=4096)
def key_of(queue: str) -> int:
    """A queue's key in every table. Being a hash, it takes no look-up, no lock and little room."""
    return digest_of(queue)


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
        "keep_until": "int",
        "attempts": "int",
        "enqueued_at": "int",
        "ready_at": "int",
        "started_at": "int",
        "requeue_offset": "int",
        "passed_at": "int",
        "requeued_by": "word",
        # The token of an active job's lock.
        "locked_by": "word",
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
        # The rest is NULL for a job that runs once and uses no feature.
        # A JSON array of strings.
        "callbacks": "bytes",
        # 1 while the job is active as an item that was taken to fill a batch.
        "in_batch": "int",
        # A `rows.Watch`, once somebody has watched the job.
        "watched": "int",
        # A `rows.Arrival`, while the job is in the inbox.
        "arrival": "int",
        # When the job last became waiting or scheduled, or came to this queue, if that was later
        # than its enqueue.
        "entered_at": "int",
        # When the job expires, until it starts. It doesn't apply to an active or finished job.
        "start_by": "int",
        "key_name": "name",
        "debounce": "int",
        "max_wait": "int",
        "throttle": "int",
        # The first start of a keyed job, for as long as it is its key's running job.
        "key_started_at": "int",
        # A retention that has yet to begin, or NEVER: that of a keyed job which a newer one may
        # supersede, or of a failed job which has its sequence's turn.
        "keep_later": "int",
        # The job's own `meta`, once a job that was merged into it has replaced that.
        "first_meta": "bytes",
        "superseded_by": "name",
        "sequence_name": "name",
        # The job's place in its sequence or key, until it leaves that.
        "turn": "int",
        # A `rows.Behind`, while the job is scheduled until another job lets it go.
        "behind": "word",
        "owner": "name",
        # What a suspended job waits for: a JSON object of topics and lengths, and the reason.
        "wants": "bytes",
        "waiting_for": "bytes",
        # The order of the job's latest entry, once it has a journal.
        "last_order": "int",
        # Set once the attempt has written in its handler's transaction. See `verbs/staged.py`.
        "tx_lock": "int",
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
        Index("expiry", "queue_key, keep_until", "keep_until IS NOT NULL"),
    ),
)

_ZEROED = (
    *("paused_until", "held_until", "groups_held_until"),
    *("batch_items", "suspended", "behind_key", "has_callbacks", "outbox"),
    *("behind_sequence", "blocked_sequences"),
)
# The columns are explained at `rows.QueueRow`.
QUEUES = Table(
    "queuestate",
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
        "revoked_locks": "int",
        "stats": "bytes",
        "starts": "bytes",
        "declared_limits": "bytes",
        "override_limits": "bytes",
        "name": "name",
        "lookahead": "bytes",
        **dict.fromkeys(_ZEROED, "int"),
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

# A group's recent starts under a rate, and its hold. The row is kept until both are over.
GROUPS = Table(
    "groups",
    {
        "grp": "name",
        "queue_key": "int",
        "keep_until": "int",
        "starts": "bytes",
        "held_until": "int",
    },
    ("grp", "queue_key"),
    (Index("spent", "queue_key, keep_until", "keep_until IS NOT NULL"),),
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
        # The answer to the last exchange, as JSON: the rejected ids, and the claimed jobs' `seq`.
        "receipt": "bytes",
        "info": "bytes",
        # Since when the worker has had slots that it could not fill.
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

# Sequences and keys. The columns are explained at `rows.SequenceRow`.
SEQUENCES = Table(
    "sequences",
    {
        "id": "word",
        "queue_key": "int",
        "name": "name",
        "job": "name",
        "turn": "int",
        "behind": "int",
        "blocked_at": "int",
        "started_at": "int",
        "keep_until": "int",
    },
    ("id", "queue_key"),
    (
        Index("stopped", "queue_key, blocked_at", "blocked_at IS NOT NULL"),
        Index("unused", "queue_key, keep_until", "keep_until IS NOT NULL"),
    ),
)

# The jobs that wait for their turn in a sequence or a key. An index on `jobs` would do, but a
# server without partial indexes would have every job pay for it.
TURNS = Table(
    "turns",
    {"sequence_id": "word", "queue_key": "int", "turn": "int", "job": "name"},
    ("sequence_id", "queue_key", "turn"),
)

# The columns are explained at `rows.RevokedLock`.
REVOKED = Table(
    "revoked",
    {
        "queue_key": "int",
        "id": "name",
        "locked_by": "word",
        "grp": "name",
        "sequence_id": "word",
        "in_batch": "int",
        "locked_until": "int",
    },
    ("queue_key", "id", "locked_by"),
)

# What a request was answered, so that its repeat gets the same answer.
RECEIPTS = Table(
    "receipts",
    {"id": "name", "queue_key": "int", "kind": "word", "answer": "name", "keep_until": "int"},
    ("id", "queue_key", "kind"),
    (Index("outdated", "queue_key, keep_until", "keep_until IS NOT NULL"),),
)

# The columns are explained at `rows.TopicRow`.
TOPICS = Table(
    "topics",
    {
        "job_seq": "int",
        "topic": "name",
        "base": "int",
        "trimmed": "int",
        "last_number": "int",
        "added_at": "int",
        "reclaim_in": "int",
    },
    ("job_seq", "topic"),
    (Index("dead", "reclaim_in", "reclaim_in IS NOT NULL"),),
)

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
        # `Entry.order`.
        "ordinal": "int",
    },
    ("id", "job_seq", "topic"),
    (Index("journal", "job_seq, topic, number", "number IS NOT NULL"),),
    zeroed=("ordinal",),
)

# Entries and completions that were written in callers' transactions. See `verbs/staged.py`.
STAGED = Table(
    "staged",
    {
        "seq": "serial",
        # Random for an entry that needs no lock.
        "tx_lock": "int",
        # Both are empty for a completion.
        "topic": "name",
        "id": "name",
        # NULL for a completion, which only the end of its attempt looks for.
        "queue_key": "int",
        "job": "name",
        "locked_by": "word",
        "staged_at": "int",
        # The entry, or the result.
        "data": "bytes",
        # The conditions of an `Append`.
        "most": "int",
        "unless_topic": "name",
        "finished_too": "int",
        # From an `Outcome`.
        "keep": "int",
        "waited": "int",
    },
    ("tx_lock", "topic", "id"),
    (Index("unapplied", "queue_key, seq", "queue_key IS NOT NULL"),),
)

OUTBOX = Table(
    "outbox",
    {
        "queue_key": "int",
        # Ids sort by age, and none is ever used again.
        "id": "word",
        "state": "word",
        "job": "name",
        "error": "bytes",
        "callback": "bytes",
        "result": "bytes",
    },
    ("queue_key", "id"),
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

_SUMS = ("completed", "failed", "retried", "ran", "longest", "waited")
# The attempts that ended in a minute: one task's, or the whole queue's if `task` is empty.
STATS = Table(
    "stats",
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

# The highest version is the store's format. Until the migration to it is complete, `stage` and
# `reached` say how far that has come.
FORMAT = Table("format", {"version": "int", "stage": "word", "reached": "int"}, ("version",))

TABLES = (
    *(FORMAT, JOBS, QUEUES, LANES, GROUPS, WORKERS, SCHEDULES, SEQUENCES, TURNS, REVOKED),
    *(RECEIPTS, TOPICS, ENTRIES, STAGED, OUTBOX, REGISTERS, STATS, CHANGES),
)
