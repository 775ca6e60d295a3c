"""Snapshots of what a store holds, as users see them. Times are aware, in UTC."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, get_args

State = Literal["scheduled", "waiting", "active", "completed", "failed", "cancelled"]
STATES: tuple[State, ...] = get_args(State)
FINISHED: frozenset[State] = frozenset({"completed", "failed", "cancelled"})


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
class Finding:
    """One result of checking a store's set-up."""

    check: str
    level: Literal["ok", "warning", "error"]
    message: str
