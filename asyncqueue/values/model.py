"""Snapshots of what a store holds, as users see them. Times are aware, in UTC."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, get_args

State = Literal["scheduled", "waiting", "active", "completed", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)
FINISHED: frozenset[State] = frozenset({"completed", "failed", "cancelled"})
CRASHED = "WorkerCrashed"
"""The type of the last error of a job that killed its workers."""


@dataclass(frozen=True, kw_only=True, slots=True)
class AttemptError:
    """Why one attempt failed."""

    attempt: int
    at: datetime
    type: str
    message: str
    traceback: str

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@dataclass(frozen=True, kw_only=True, slots=True)
class Progress:
    """What a handler last reported with `current_job().progress()`."""

    fraction: float
    message: str


@dataclass(frozen=True, kw_only=True, slots=True)
class WaitingFor:
    """One thing that a scheduled job waits for, other than its due time."""

    kind: Literal["sleep", "signal", "children", "retry", "limiter", "key", "sequence"]
    """A workflow's sleep, signal, child jobs, step's next attempt or limiter; or an earlier job
    with the same key or sequence."""
    name: str
    """The signal's, step's, child task's, limiter's, key's or sequence's name."""
    until: datetime | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.name}".rstrip()


@dataclass(frozen=True, kw_only=True, slots=True)
class JobRef:
    """Where to find another job."""

    queue: str
    id: str


@dataclass(frozen=True, kw_only=True, slots=True)
class StepInfo:
    """One entry of a workflow's history."""

    number: int
    """From 1; what `job.retry(from_step=)` takes."""
    kind: Literal["step", "sleep", "signal", "child", "gather", "limiter", "patch", "cancel"]
    name: str
    state: Literal["waiting", "running", "completed", "failed", "cancelled"]
    started_at: datetime
    finished_at: datetime | None
    arguments: str
    """A short preview."""
    result: Any
    """Plain JSON data."""
    errors: tuple[AttemptError, ...]
    children: tuple[JobRef, ...] = ()
    """The first hundred."""
    child_count: int = 0
    attempts: int = 0
    """How many attempts of a step have started."""
    attempt_starts: tuple[datetime, ...] = ()
    """When the latest twenty did."""
    until: datetime | None = None
    """The end of a sleep, a timeout or a back-off."""


@dataclass(frozen=True, kw_only=True, slots=True)
class JobInfo:
    """One job at one moment.

    `arguments` and `result` are plain JSON data. Listings leave both as None and carry only the
    last error, so that a page stays small; `Job.info()` has everything.
    """

    id: str
    queue: str
    task: str
    state: State
    priority: int
    group: str | None
    attempts: int
    enqueued_at: datetime
    run_at: datetime
    """When the job became due, or will."""
    started_at: datetime | None
    finished_at: datetime | None
    worker: str | None
    """The id of the worker that holds an active job."""
    progress: Progress | None
    errors: tuple[AttemptError, ...]
    arguments: dict[str, Any] | None
    result: Any
    headers: Mapping[str, str] = field(default_factory=dict, hash=False)
    key: str | None = None
    expires_at: datetime | None = None
    waiting_for: WaitingFor | None = None
    parent: JobRef | None = None
    """The workflow that made this job."""
    since: datetime | None = None
    """When the job entered its present state in this queue."""
    sequence: str | None = None
    blocks_sequence: bool = False
    """The job has failed, and the rest of its sequence waits until it is retried or skipped."""
    superseded_by: str | None = None
    """The id of the newer job with the same key that took the place of this job's retry."""

    @property
    def error(self) -> AttemptError | None:
        """The latest error; None if there was none, or the job completed after all."""
        return self.errors[-1] if self.errors and self.state != "completed" else None

    @property
    def finished(self) -> bool:
        return self.state in FINISHED


@dataclass(frozen=True, kw_only=True, slots=True)
class JobPage:
    """One page of a listing. Pass `cursor` back for the next; it is None after the last."""

    jobs: tuple[JobInfo, ...]
    cursor: str | None


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkerInfo:
    """A live worker. `running` is filled in by `App.workers()` alone."""

    id: str
    host: str
    pid: int
    queues: tuple[str, ...]
    concurrency: int
    started_at: datetime
    seen_at: datetime
    running: tuple[JobInfo, ...] = ()
    stuck_waits: tuple[str, ...] = ()
    """Sentences about handlers that await a job which a limit keeps from starting."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """The attempts that ended in one minute on one queue."""

    at: datetime
    completed: int
    failed: int
    """Attempts that made a dead letter."""
    retried: int
    """Attempts that failed and will be tried again."""
    waited: float
    """Seconds that these attempts waited between falling due and starting, in total."""


@dataclass(frozen=True, kw_only=True, slots=True)
class TaskSample:
    """One task's attempts that ended in one minute on one queue."""

    at: datetime
    completed: int
    failed: int
    retried: int
    ran: float
    """Seconds that these attempts ran, in total."""
    longest: float


@dataclass(frozen=True, kw_only=True, slots=True)
class GroupInfo:
    """One group's backlog in one queue."""

    name: str
    waiting: int
    active: int
    oldest: float | None
    """For how many seconds its longest-waiting job has been due."""
    held_until: datetime | None
    """The end of a hold that `Snooze(scope="group")` put on it."""


@dataclass(frozen=True, kw_only=True, slots=True)
class SequenceInfo:
    """One sequence that has jobs."""

    name: str
    job: str
    """The id of the job that has the turn."""
    blocked: bool
    """That job has failed, and holds up the rest."""
    behind: int
    """How many jobs wait for their turn."""


@dataclass(frozen=True, kw_only=True, slots=True)
class LimiterInfo:
    """A named limiter that is in use, or one group's share of it."""

    name: str
    group: str | None
    holders: int
    """How many are inside `acquire`. They are counted only if the limit has a concurrency."""
    waiters: int
    held_until: datetime | None


@dataclass(frozen=True, kw_only=True, slots=True)
class Finding:
    """One result of checking a store's set-up."""

    check: str
    level: Literal["ok", "warning", "error"]
    message: str
