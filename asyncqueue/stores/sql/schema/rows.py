"""The rows that verbs work with, and the SQL that finds them."""

from __future__ import annotations

from dataclasses import dataclass, fields

from asyncqueue.stores.sql.schema.tables import NEVER

INBOX = "{jobs@inbox} WHERE state = 'new' AND queue_key = :key"
LANE = (
    "{jobs@waiting} WHERE queue_key = :key AND state = 'waiting' AND tier = :tier AND grp = :grp "
    "AND pos >= :head"
)
JOB = "seq, id, state, tier, grp, attempts, token"


@dataclass(slots=True)
class QueueRow:
    paused: int = 0
    tick: int = 0
    """The last position or turn handed out."""
    # Nothing falls due, expires or reopens before these times. Searches start from them, which
    # spares PostgreSQL a walk over the index entries that await vacuuming.
    next_due: int = NEVER
    next_expiry: int = NEVER
    next_reopening: int = NEVER
    # How many jobs are in each state, apart from the inbox.
    scheduled: int = 0
    waiting: int = 0
    active: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    # How often each signal was given, for listeners that poll.
    added: int = 0
    revoked: int = 0
    changed: int = 0
    tally: bytes | None = None
    """The latest minute of history."""
    starts: bytes | None = None
    """The window of the queue's own rate."""
    declared_limits: bytes | None = None
    override_limits: bytes | None = None


QUEUE_ROW = ", ".join(field.name for field in fields(QueueRow))


@dataclass(slots=True)
class JobRow:
    """What it takes to move a job: the columns in `JOB`."""

    seq: int
    id: str
    state: str
    tier: int
    grp: str
    attempts: int
    token: str | None


@dataclass(slots=True, eq=False)
class Lane:
    tier: int
    grp: str
    size: int = 0
    head: int = 0
    """No job of the lane has a lower position."""
    turn: int = 0
    blocked_until: int | None = None
    """Set while its group is at a limit; `NEVER` if only a freed slot can reopen it."""
