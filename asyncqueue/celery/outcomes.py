"""How a Celery task's state is kept in its job, and read back.

A value is the job's result. A failure or a retry is the attempt's error, whose traceback ends with
a line that holds the exception's class and arguments. Any other ending is a tagged result.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncqueue import AttemptError, JobInfo, Stream, current_job
from asyncqueue.celery import states
from asyncqueue.celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError
from asyncqueue.celery.serialization import TAG, pack_exception, unpack, unpack_exception

REPORTS = Stream[list[Any]]("celery.state", keep_last=1)
"""What `update_state` writes: the attempt's number, the state and its data."""
LOCK_EXPIRED = "LockExpired"
"""The type of the error that a job gets when its worker dies."""
_LOST = (LOCK_EXPIRED, "ProcessDied", "WorkerCrashed")
_MARK = "asyncqueue.celery: "
_NOTE = re.compile(rf"^[ |]*{re.escape(_MARK)}(\{{.*\}})\n", re.MULTILINE)
_LONGEST_NOTE = 5000
"""A long traceback loses its middle, and keeps its last 6,000 characters."""


@dataclass(frozen=True, slots=True)
class Outcome:
    state: str = states.PENDING
    data: Any = None
    """The packed value, exception or `meta`."""
    traceback: str | None = None
    hidden: bool = False
    """The task has `ignore_result`, so only its canvas sees this."""
    stopped: bool = False
    """The task raised `Ignore`, so its canvas goes no further, whatever state it reported."""

    @classmethod
    def of_exception(cls, state: str, error: BaseException) -> Outcome:
        return cls(state, pack_exception(error))

    @classmethod
    def revoked(cls, reason: str = "revoked") -> Outcome:
        return cls.of_exception(states.REVOKED, TaskRevokedError(reason))

    @classmethod
    def of_result(cls, result: Any) -> Outcome:
        if isinstance(result, dict) and result.get(TAG) == "state":
            return cls(result["state"], result["data"], None, result["hidden"], result["stopped"])
        return cls(states.SUCCESS, result)

    @classmethod
    def of_error(cls, error: AttemptError | None, state: str = states.FAILURE) -> Outcome:
        if error and (note := note_of(error)):
            return cls(state, note["error"], _NOTE.sub("", error.traceback), note["hidden"])
        if error is None or error.type in _LOST:
            data = pack_exception(WorkerLostError(error and error.message))
        elif limit := re.fullmatch(r"the attempt exceeded its timeout of (.+) s", error.message):
            data = pack_exception(TimeLimitExceeded(json.loads(limit[1])))
        else:  # a native task's
            data = {"exc_type": error.type, "exc_message": error.message}
        return cls(state, data, error.traceback if error else None)

    @classmethod
    def of_job(cls, job: JobInfo, report: list[Any] | None) -> Outcome:
        if job.state == "completed":
            return cls.of_result(job.result)
        if job.state == "failed":
            return cls.of_error(job.error)
        if job.state == "cancelled":
            return cls.revoked()
        retry = last_retry(job.errors, job.attempts)
        if report and report[0] == job.attempts and (retry is None or report[0] > retry.attempt):
            return cls(report[1], report[2])
        return cls.of_error(retry, states.RETRY) if retry else cls()

    @property
    def value(self) -> Any:
        if self.state in states.EXCEPTION_STATES and isinstance(self.data, dict):
            return unpack_exception(self.data) if "exc_type" in self.data else unpack(self.data)
        return unpack(self.data)

    def as_result(self, *, stopped: bool = False) -> Any:
        if self.state == states.SUCCESS and not self.hidden and not stopped:
            return self.data
        flags = {"hidden": self.hidden, "stopped": stopped}
        return {TAG: "state", "state": self.state, "data": self.data, **flags}

    def report(self) -> None:
        """Make this the running task's state."""
        REPORTS.write_sync([current_job().attempt, self.state, self.data])
        REPORTS.flush_sync()


def annotate(raised: BaseException, shown: BaseException, *, hidden: bool, **facts: Any) -> None:
    """Have the stored traceback of `raised` say which exception callers get, and other facts."""
    error = pack_exception(shown)
    if len(json.dumps(error)) > _LONGEST_NOTE:
        error["exc_message"] = [str(shown)[: _LONGEST_NOTE // 12]]  # an escape takes up to 12
    notes = [note for note in getattr(raised, "__notes__", ()) if not note.startswith(_MARK)]
    note = _MARK + json.dumps({"error": error, "hidden": hidden, **facts})
    vars(raised)["__notes__"] = [*notes, note]


def note_of(error: AttemptError) -> dict[str, Any] | None:
    """What `annotate` wrote; None for an error that the task's own code never saw."""
    notes = _NOTE.findall(error.traceback)
    return json.loads(notes[-1]) if notes else None


def last_retry(errors: Sequence[AttemptError], attempts: int) -> AttemptError | None:
    """A job that someone has retried by hand keeps its errors, and counts its attempts afresh."""
    for error in reversed(errors):
        if error.attempt > attempts:
            break
        if note := note_of(error):
            return error if "retries" in note else None
    return None
