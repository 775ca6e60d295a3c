"""The values that cross the store contract.

Times are whole milliseconds on the store's clock, and durations are whole milliseconds. Fields of
type `bytes` are opaque to a store: UTF-8 JSON or empty, returned exactly as given. The classes on
the per-job path aren't frozen, because a frozen dataclass takes three times as long to build.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from asyncqueue.values.limits import Limits
from asyncqueue.values.model import AttemptError, State


@dataclass(slots=True)
class NewJob:
    id: str
    task: str
    payload: bytes
    meta: bytes = b""
    priority: int = 0
    group: str = ""
    """Empty for a job in no group, to which no group limit applies."""
    delay: int = 0
    at: int | None = None
    """When the job falls due; it overrides `delay`. A past time counts as now."""


@dataclass(slots=True)
class ClaimedJob:
    """A job just locked. One whose record is lost or unreadable has an empty task or payload."""

    id: str
    task: str
    payload: bytes
    meta: bytes
    attempt: int
    priority: int
    group: str
    enqueued_at: int
    ready_at: int
    note: str
    """What the last outcome left for the next claimant."""


@dataclass(frozen=True, slots=True)
class Failure:
    """An attempt's error, already cleaned and capped. The store adds the attempt and the time."""

    type: str
    message: str
    traceback: str = ""


Verdict = Literal["complete", "fail", "retry", "requeue", "release"]


@dataclass(slots=True)
class Outcome:
    """How an attempt ended.

    complete  to `completed`, with `result`, kept for `keep`
    fail      to `failed`, kept for `keep`
    retry     to `scheduled` for `delay`; with no delay, to the back of its lane
    requeue   to `waiting`, behind the first `offset + 1` jobs of its lane; to the back if the
              lane holds no more than that, or if `offset <= 0`
    release   to the front of its lane; several in one exchange end up in the order given
    """

    id: str
    token: str
    verdict: Verdict
    result: bytes = b""
    keep: int | None = None
    """None keeps the job until someone deletes it."""
    waited: int = 0
    """How long the attempt waited for a worker, for the queue's history."""
    error: Failure | None = None
    """Appended to the job's errors, under the attempt's number before any refund."""
    delay: int = 0
    offset: int = 0
    refund: bool = False
    """Gives the attempt back."""
    note: str = ""
    """Short printable ASCII that replaces the job's note."""


@dataclass(frozen=True, slots=True)
class Presence:
    """A worker's heartbeat: it counts as live on the queue for `ttl`."""

    info: bytes
    ttl: int


@dataclass(slots=True)
class Exchange:
    """One round trip of a worker on one queue: outcomes to settle, and slots to fill."""

    worker: str
    """Letters and digits, at most 32."""
    sequence: int
    """Grows with each new exchange of this worker on this queue. One is in flight at a time."""
    outcomes: Sequence[Outcome] = ()
    """At most one for each job."""
    count: int = 0
    lease: int = 15_000
    presence: Presence | None = None
    leaving: bool = False
    """The worker's last exchange: it is no longer live, and others must cover for it."""
    replay: bool = False
    """This exchange was sent before and may have taken effect. Its `count` may have shrunk."""

    @property
    def token(self) -> str:
        """The token of every lock that this exchange takes."""
        return f"{self.worker}:{self.sequence}"


@dataclass(slots=True)
class ExchangeResult:
    """The answer to an exchange."""

    now: int
    jobs: list[ClaimedJob] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    """The ids of outcomes whose token no longer held the lock. They changed nothing."""
    more: bool = False
    """Another claim right now might get a job. When false, the store owes the worker a signal
    or a `wait` for whatever changes that."""
    backlog: bool = False
    """The queue isn't paused and jobs are waiting, even if limits hold them back."""
    wait: int | None = None
    """Time until a job falls due, a lock expires, a rate frees a start, a passed-over job may be
    taken, or a schedule that isn't due yet falls due; whichever is first."""
    schedules_due: bool = False
    # The rest is filled in only when the exchange carried a presence.
    prunable: bool = False
    """Some job has outlived its retention."""
    peers: int = 0
    """Live workers on the queue, this one included."""
    joined: bool = False
    """The worker was not live on the queue before this exchange."""


@dataclass(frozen=True, kw_only=True, slots=True)
class StoredJob:
    """A job as read back. Without `bodies`: no payload or result, and only the last error."""

    id: str
    task: str
    state: State
    meta: bytes
    priority: int
    group: str
    attempts: int
    enqueued_at: int
    ready_at: int
    """When the job last became due, or will."""
    started_at: int | None
    finished_at: int | None
    worker: str | None
    """The holder of the lock, while the job is active."""
    progress: bytes
    errors: tuple[AttemptError, ...]
    payload: bytes
    result: bytes


@dataclass(frozen=True, slots=True)
class StoredWorker:
    id: str
    info: bytes
    seen_at: int


@dataclass(frozen=True, kw_only=True, slots=True)
class QueueState:
    now: int
    counts: dict[State, int]
    """Every state, always."""
    oldest_ready_at: int | None
    """The earliest `ready_at` among the jobs at the front of the lanes. With more than 100 lanes
    a store may look at only some."""
    paused: bool
    declared: Limits | None
    override: Limits | None
    workers: list[StoredWorker]
    """The live ones."""


@dataclass(frozen=True, slots=True)
class StoredSchedule:
    id: str
    revision: str
    """Letters and digits, at most 32; new with every write."""
    due_at: int
    data: bytes


@dataclass(frozen=True, slots=True)
class ScheduleWrite:
    """Replace or remove a schedule and add `jobs`, if its revision is still `expect`."""

    id: str
    expect: str | None
    """None expects that there is no such schedule."""
    schedule: StoredSchedule | None
    """None removes it."""
    jobs: Sequence[NewJob] = ()


class Signal(Enum):
    """A hint from a store to a listener. Any may be lost, repeated or spurious."""

    RESET = "reset"
    """The subscription is now live, or can't be: whatever came before may have been missed."""
    ADDED = "added"
    """To a worker: claim now."""
    STANDBY = "standby"
    """To a worker: another was told to claim; look shortly, in case that one is stuck."""
    REVOKED = "revoked"
    """To a worker: one of its locks may be gone."""
    CHANGED = "changed"
    """To a watcher: the jobs named changed state or progress; with none named, any may have."""
