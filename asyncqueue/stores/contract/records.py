"""The values that cross the store contract.

Times are whole milliseconds on the store's clock, and durations are whole milliseconds. Fields of
type `bytes` are opaque to a store: UTF-8 JSON or empty, returned exactly as given. The classes on
the per-job path aren't frozen, because a frozen dataclass takes three times as long to build.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from asyncqueue.values.limits import Limits
from asyncqueue.values.model import AttemptError, State


@dataclass(frozen=True, slots=True)
class Key:
    """Merges the pending jobs of one task and group that share `name`. See `Store.add`."""

    name: str
    debounce: int | None = None
    max_wait: int | None = None
    throttle: int | None = None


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
    key: Key | None = None
    expires_in: int | None = None
    """From the enqueue, how long the job has to start its first attempt."""
    expires_at: int | None = None
    """The same as a time. At most one of the two is given."""
    callback: bytes = b""
    """As if by `Store.add_callbacks`, on this job, or on the one that has its id or that it is
    merged into."""
    sequence: str = ""
    """The name of the sequence that the job joins at the back. It is never given with `key`."""
    owner: str = ""
    """Who alone has asked for the job, in letters and digits. A later add that finds the job's id
    or is merged into it, and has another owner or none, leaves the job with no owner."""


@dataclass(frozen=True, slots=True)
class IdTaken:
    """The id belongs to a job of another task. Nothing was changed."""

    task: str


Added = bool | str | IdTaken
"""Whether a job is the caller's; or the id of the pending job that it was merged into."""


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
    """What the last outcome or amendment left for the next claimant. It outlasts a lock."""
    in_batch: bool = False
    """Taken by a `Fill`: it counts against no limit for as long as this lock is held."""


@dataclass(frozen=True, slots=True)
class Failure:
    """An attempt's error, already cleaned and capped. The store adds the attempt and the time."""

    type: str
    message: str
    traceback: str = ""


@dataclass(frozen=True, slots=True)
class Suspension:
    """What a suspended job waits for."""

    wants: Mapping[str, int]
    """It is due as soon as any of these topics of its journal has this many entries."""
    until: int | None
    """When it is due regardless; None for never."""
    reason: bytes
    """Shown as `StoredJob.waiting_for`."""


Verdict = Literal["complete", "fail", "cancel", "retry", "requeue", "release", "suspend"]


@dataclass(slots=True)
class Outcome:
    """How an attempt ended.

    complete  to `completed`, with `result`, kept for `keep`
    fail      to `failed`, kept for `keep`
    cancel    to `cancelled`, kept for `keep`
    retry     to `scheduled` for `delay`; with no delay, to the back of its lane
    requeue   to `waiting`, behind the first `offset + 1` jobs of its lane; to the back if the
              lane holds no more than that, or if `offset <= 0`
    release   to the front of its lane; several in one exchange end up in the order given
    suspend   to `scheduled`, by `suspension`; to the back of its lane if that is already met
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
    followups: Sequence[NewJob] = ()
    """Plain jobs that are added to the same queue if, and only if, this outcome is applied."""
    hold: Literal["group", "queue"] | None = None
    """With `retry`: for `delay`, nothing starts in the job's group, or in the queue. A hold is
    never shortened. Holding the group of a job that has none holds the jobs that have none."""
    suspension: Suspension | None = None
    still_running: bool = False
    """With `fail` or `cancel`: the attempt's code has not ended, so its lock stays as a revoked
    one. See `Store.change`."""
    resumes: bool = False
    """With `retry` or `requeue`: the next attempt continues this one's work, as a workflow's does,
    so no pending job with the same key supersedes it."""
    unstarted: bool = False
    """With `release` or `retry`: the handler was never called, so the job may still expire."""


@dataclass(frozen=True, slots=True)
class Amendment:
    """Sets those fields that are not None, in a job whose lock `token` holds."""

    id: str
    token: str
    note: str | None = None
    attempts: int | None = None
    payload: bytes | None = None
    spent_callbacks: Sequence[bytes] = ()
    """The job loses these, and they get no ending."""


@dataclass(frozen=True, slots=True)
class Fill:
    """Asks for up to `count` more items for a batch, in their lane's order.

    They are the waiting jobs of this task, with exactly `attempts` so far, among the first
    `FILL_LOOKAHEAD` jobs of the lane. Limits don't apply to them; pauses, holds and expiry do.
    """

    task: str
    priority: int
    group: str
    attempts: int
    count: int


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
    number: int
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
    fills: Sequence[Fill] = ()
    """Served before the claim, and beyond `count`. Their counts add up to `BATCH` at most."""
    wanted: Sequence[str] = ()
    """Ids to claim out of turn and beyond `count`, if they are waiting and the limits allow it."""

    @property
    def token(self) -> str:
        """The token of every lock that this exchange takes."""
        return f"{self.worker}:{self.number}"


@dataclass(slots=True)
class ExchangeResult:
    """The answer to an exchange."""

    now: int
    jobs: list[ClaimedJob] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    """The ids of outcomes whose token no longer held the lock. They changed no job."""
    more: bool = False
    """Another claim right now might get a job. When false, the store owes the worker a signal
    or a `wait` for whatever changes that."""
    backlog: bool = False
    """The queue isn't paused and jobs are waiting, even if limits hold them back."""
    wait: int | None = None
    """Time until a job falls due or expires, a lock expires, a rate frees a start, a hold ends, a
    passed-over job may be taken, or a schedule that isn't due yet falls due; whichever is first.
    It may be too short, never too long."""
    schedules_due: bool = False
    held_back: list[str] = field(default_factory=list)
    """Those of `wanted` that are waiting, and that a concurrency limit kept from starting."""
    outbox: bool = False
    """The queue's outbox has an `Ending` to deliver."""
    contention: int = field(default=0, compare=False)
    """How long the exchange waited for those of other workers, if the store can tell."""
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
    key: str | None = None
    expires_at: int | None = None
    """When it expires unless it has started; None once it has."""
    behind_key: bool = False
    """It is `scheduled` because another job with its key is running."""
    waiting_for: bytes = b""
    """The `reason` of its suspension, while it is suspended. `ready_at` is then `until`, or
    `FAR_FUTURE`."""
    topics: Mapping[str, int] = field(default_factory=dict)
    """While it is suspended, how many entries each topic that it wants has so far."""
    since: int = 0
    """When the job entered its present state in this queue. It is never earlier than the step
    that put it there, whether that was an add, a promotion, a settle, a change or a move."""
    sequence: str | None = None
    """It stays with the job after the job has left the sequence."""
    behind_sequence: bool = False
    """It is `scheduled` because an earlier job of its sequence has the turn."""
    blocks_sequence: bool = False
    """It has failed, and keeps its sequence's turn."""
    owner: str = ""
    superseded_by: str | None = None
    """For a job that was cancelled with `SUPERSEDED`, the id of the job that took its place."""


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
    paused_until: int | None = None
    """The end of a timed pause or a hold on the whole queue. `paused` is true until then."""
    suspended: int = 0
    """How many of the scheduled jobs are suspended."""
    behind_key: int = 0
    """How many of the scheduled jobs wait for another job with their key."""
    behind_sequence: int = 0
    """How many of the scheduled jobs wait for their turn in a sequence."""
    blocked_sequences: int = 0
    """How many sequences are held up by a failed job."""
    oldest_claimable_at: int | None = None
    """Like `oldest_ready_at`, among the lanes that no limit, hold or pause has stopped."""


@dataclass(frozen=True, kw_only=True, slots=True)
class GroupState:
    name: str
    waiting: int
    active: int
    oldest_ready_at: int | None
    held_until: int | None


@dataclass(frozen=True, kw_only=True, slots=True)
class SequenceState:
    name: str
    job: str
    """The id of the job that has the turn."""
    blocked: bool
    """That job has failed."""
    behind: int
    """How many jobs wait for their turn."""


@dataclass(slots=True)
class TaskStats:
    """One task's attempts that ended in one minute."""

    task: str
    minute: int
    """Minutes since the epoch."""
    completed: int = 0
    failed: int = 0
    retried: int = 0
    ran: int = 0
    """Microseconds that they ran, in total."""
    longest: int = 0
    """Microseconds."""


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


class Notification(Enum):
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
    """To a watcher: the named jobs changed state, progress or journal. With none named, any may
    have."""
