"""The rows that verbs work with, and the SQL that finds them."""

from __future__ import annotations

from dataclasses import dataclass, fields
from enum import IntEnum
from hashlib import sha256
from typing import Any, Literal

from asyncqueue.stores.sql.schema.encoding import unpack_limits
from asyncqueue.stores.sql.schema.tables import NEVER
from asyncqueue.values.limits import Limits
from asyncqueue.values.model import State

INBOX = "{jobs@inbox} WHERE state = 'new' AND queue_key = :key"
IN_LANE = (
    "WHERE queue_key = :key AND state = 'waiting' AND tier = :tier AND grp = :grp AND pos >= :head"
)
LANE = f"{{jobs@waiting}} {IN_LANE}"
BY_ID = "{jobs@id} WHERE id IN :ids AND queue_key = :key"
BY_SEQ = "{jobs@seq} WHERE seq IN :seqs"
FIRST_NEW = f"SELECT seq FROM {INBOX} ORDER BY seq LIMIT 1"
UNAPPLIED = "{staged@unapplied} WHERE queue_key = :key"
FIRST_STAGED = f"SELECT seq FROM {UNAPPLIED} ORDER BY seq LIMIT 1"
VERSION = "(SELECT MAX(version) FROM {format})"

Behind = Literal["key", "sequence", "id"]
"""What a job waits for: its key's running job, its turn in its sequence, or a revoked lock that
has its id. A revoked lock of its key or sequence counts as one of the first two."""

_NO_LIMITS = Limits()


def columns(row: type[Any], **expressions: str) -> str:
    """What to select to build a `row`: each field's own column, unless it is given here."""
    return ", ".join(expressions.get(each.name, each.name) for each in fields(row))


def values_of(row: Any) -> dict[str, Any]:
    """A row's columns, to write it back."""
    return {name: getattr(row, name) for name in row.__slots__}


def sequence_id(*names: str) -> str:
    """The id of a sequence, from its name; or of a key, from its task, group and name.

    Names hold no newline. Three of them would be too long for an index, and a routine on the
    server can compute this digest too.
    """
    return sha256("\n".join(names).encode()).hexdigest()[:32]


def public_state(state: Any, enqueued_at: int, ready_at: int) -> State:
    """Users see a job in the inbox as waiting or scheduled."""
    if state == "new":
        return "scheduled" if ready_at > enqueued_at else "waiting"
    known: State = state
    return known


def since(state: str, enqueued_at: int, entered_at: int | None, state_at: int | None) -> int:
    """`StoredJob.since`. It is derived, so that a claim and a completion needn't write it."""
    started_or_finished = 0 if state == "scheduled" else state_at or 0
    return max(enqueued_at if entered_at is None else entered_at, started_or_finished)


class Watch(IntEnum):
    """Which changes of a job its watchers are told of."""

    END = 1
    EVERY_CHANGE = 2


class Arrival(IntEnum):
    """Why a job in the inbox takes more than a place in a lane to admit."""

    WITH_FEATURES = 1
    """It has a key, a sequence, an expiry or a callback."""
    FROM_CALLER = 2
    """It was added in a caller's transaction, with or without those."""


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
    # How often each notification was sent, for listeners that poll.
    added: int = 0
    revoked: int = 0
    stats: bytes | None = None
    """The latest minute in which attempts ended, as an `encoding.Minute`."""
    starts: bytes | None = None
    """The window of the queue's own rate."""
    declared_limits: bytes | None = None
    override_limits: bytes | None = None
    paused_until: int = 0
    held_until: int = 0
    groups_held_until: int = 0
    """No group is held beyond this time."""
    # How many of the active jobs, and of the scheduled ones, are of these kinds.
    batch_items: int = 0
    suspended: int = 0
    behind_key: int = 0
    behind_sequence: int = 0
    blocked_sequences: int = 0
    revoked_locks: int = 0
    has_callbacks: int = 0
    """1 once a job of the queue has had a callback."""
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
    """What it takes to change a job's state. The columns are explained at `tables.JOBS`."""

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
    watched: int | None = None
    locked_by: str | None = None
    in_batch: int | None = None
    start_by: int | None = None
    key_name: str | None = None
    key_started_at: int | None = None
    throttle: int | None = None
    keep_later: int | None = None
    sequence_name: str | None = None
    turn: int | None = None
    behind: Behind | None = None
    owner: str | None = None
    callbacks: bytes | None = None
    wants: bytes | None = None
    last_order: int | None = None
    tx_lock: int | None = None

    @property
    def sequence_id(self) -> str | None:
        """The id of the job's key or sequence, even if it has left that."""
        if self.key_name is not None:
            return sequence_id(self.task, self.grp, self.key_name)
        return None if self.sequence_name is None else sequence_id(self.sequence_name)

    @property
    def blocks_sequence(self) -> bool:
        return self.state == "failed" and self.turn is not None and self.key_name is None

    def has_expired(self, now: int) -> bool:
        return self.start_by is not None and self.start_by <= now


JOB = columns(JobRow)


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


@dataclass(slots=True, eq=False)
class SequenceRow:
    """A sequence; or a key, which is a sequence that holds at most one job that hasn't started."""

    id: str
    name: str | None = None
    """None for a key."""
    job: str | None = None
    """The id of the job that has the turn."""
    turn: int = 0
    """That job's turn. Those that wait have higher ones."""
    behind: int = 0
    """How many jobs wait."""
    blocked_at: int | None = None
    """When the job that has the turn failed."""
    started_at: int | None = None
    """The first start of the key's last job that has ended."""
    keep_until: int | None = None
    """Set while a key has no job, and is kept only for its throttle."""


SEQUENCE_ROW = columns(SequenceRow)


@dataclass(slots=True, eq=False)
class RevokedLock:
    """The lock of a job that was stopped while its handler may still be running."""

    id: str
    locked_by: str
    grp: str
    sequence_id: str | None
    in_batch: int | None
    locked_until: int


REVOKED_LOCKS = f"SELECT {columns(RevokedLock)} FROM {{revoked}} WHERE queue_key = :key"


@dataclass(slots=True, eq=False)
class TopicRow:
    """A topic of a job's journal. Its entries have the numbers after `trimmed`, to `last_number`.

    Numbers go on rising when the topic is removed and begun again. So trimming or removing a long
    topic changes only this row, and the dead entries can be deleted later.
    """

    job_seq: int
    topic: str
    base: int = 0
    """The number before that of position 0."""
    trimmed: int = 0
    last_number: int = 0
    added_at: int = 0
    """The time of the last entry."""
    reclaim_in: int | None = None
    """While dead entries remain, the key of the queue whose pruning deletes them."""

    @property
    def first(self) -> int:
        return self.trimmed - self.base

    @property
    def total(self) -> int:
        return self.last_number - self.base


TOPIC_ROW = columns(TopicRow)
