"""The rows that verbs work with, and the SQL that finds them."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

from asyncqueue.stores.sql.schema.encoding import unpack_limits
from asyncqueue.stores.sql.schema.extras import Extras
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.values.limits import Limits

INBOX = "{jobs@inbox} WHERE state = 'new' AND queue_key = :key"
IN_LANE = (
    "WHERE queue_key = :key AND state = 'waiting' AND tier = :tier AND grp = :grp AND pos >= :head"
)
LANE = f"{{jobs@waiting}} {IN_LANE}"
BY_ID = "{jobs@id} WHERE id IN :ids AND queue_key = :key"
BY_SEQ = "{jobs@seq} WHERE seq IN :seqs"

_NO_LIMITS = Limits()


def columns(row: type[Any], **expressions: str) -> str:
    """What to select to build a `row`: each field's own column, unless it is given here."""
    return ", ".join(expressions.get(each.name, each.name) for each in fields(row) if each.init)


class Watch(IntEnum):
    """Which changes of a job its watchers are told of."""

    END = 1
    EVERY_CHANGE = 2


@dataclass(slots=True)
class QueueRow:
    paused: int = 0
    """1 while the queue is paused with no end in sight."""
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
    # How often each signal was given, for listeners that poll. `changed` serves format 1 alone.
    added: int = 0
    revoked: int = 0
    changed: int = 0
    tally: bytes | None = None
    """The latest minute of history."""
    starts: bytes | None = None
    """The window of the queue's own rate."""
    declared_limits: bytes | None = None
    override_limits: bytes | None = None
    paused_until: int = 0
    held_until: int = 0
    groups_held_until: int = 0
    """No group is held beyond this time."""
    # How many of the active jobs, and of the scheduled ones, are of these kinds.
    riders: int = 0
    suspended: int = 0
    behind_key: int = 0
    followed: int = 0
    """1 once the queue has had a follower."""
    outbox: int = 0
    """1 unless the outbox is known to be empty."""
    lookahead: bytes | None = None
    """How far a backlog of due jobs has been searched for those of a higher priority."""

    @property
    def limits(self) -> Limits:
        return unpack_limits(self.override_limits or self.declared_limits) or _NO_LIMITS

    @property
    def resumes_at(self) -> int:
        """No job starts before this time."""
        return NEVER if self.paused else max(self.paused_until, self.held_until)


QUEUE_ROW = columns(QueueRow)


@dataclass(slots=True, eq=False)
class JobRow:
    """What it takes to move a job."""

    seq: int
    id: str
    task: str
    state: str
    tier: int
    grp: str
    pos: int
    attempts: int
    enqueued_at: int
    ready_at: int
    token: str | None
    rider: int | None
    watched: int | None
    packed_extras: bytes | None
    extras: Extras | None = field(init=False)
    """None for a plain job."""

    def __post_init__(self) -> None:
        self.extras = Extras.unpack(self.packed_extras) if self.packed_extras else None

    def with_extras(self) -> Extras:
        """The job's extras, which a plain job gets now."""
        if self.extras is None:
            self.extras = Extras()
        return self.extras


def job_columns(row: type[JobRow], **expressions: str) -> str:
    return columns(row, packed_extras="extras", **expressions)


JOB = job_columns(JobRow)


@dataclass(slots=True, eq=False)
class Lane:
    tier: int
    grp: str
    size: int = 0
    head: int = 0
    """No job of the lane has a lower position."""
    turn: int = 0
    blocked_until: int | None = None
    """Set while its group is held or at a limit; `NEVER` if only a freed slot can reopen it."""


LANE_ROW = columns(Lane)


@dataclass(slots=True)
class KeyRow:
    name: str
    task: str
    pending: str | None = None
    running: str | None = None
    """The ids of the key's jobs."""
    started_at: int | None = None
    """The last time that one of its jobs started a first attempt."""
    keep_until: int | None = None
    """Set while it has no job, and is kept only for its throttle."""
