"""What the log says about the end of each attempt."""

from __future__ import annotations

from typing import Any

from asyncqueue.logs import log
from asyncqueue.worker import outcomes
from asyncqueue.worker.attempt import LockedJob

_CRASHED_LAST = "LockExpired: no attempts are left, and the last one never finished"
_EVENTS = {
    "completed": "job completed",
    "cancelled": "job cancelled",
    "snoozed": "job snoozed",
    "suspended": "job suspended",
    "released": "job handed back",
    "retried": "job will retry",
}


def ended(job: LockedJob) -> None:
    outcome, line = job.outcome, job.log_fields()
    assert outcome is not None
    line["duration"] = round(job.took or 0, 4)
    if outcome.verdict == "retry":
        line["delay"] = outcome.delay / 1000
    if outcome.error:
        line.update(_error_fields(job))
    if outcome.verdict == "fail":
        line.setdefault("error", "no attempts are left" if outcome.refund else _CRASHED_LAST)
        log.failure("job failed", job.cause, **line)
    elif outcome.error:
        log.warning(_EVENTS[outcomes.name_of(outcome)], **line)
    elif job.context.settings.log_jobs:
        log.info(_EVENTS[outcomes.name_of(outcome)], **line)


def step_ended(step: LockedJob) -> None:
    """Only a step's failures are logged."""
    if step.outcome and step.outcome.error and step.task:
        event = "step failed" if step.outcome.verdict == "fail" else "step will retry"
        log.warning(event, **step.log_fields(), step=step.task.name, **_error_fields(step))


def _error_fields(job: LockedJob) -> dict[str, Any]:
    assert job.outcome is not None and job.outcome.error is not None
    error = outcomes.loggable(job.outcome.error, job.cause)
    fields = {"error": f"{error.type}: {error.message}"}
    if error.traceback:
        fields["exception"] = error.traceback.rstrip()
    return fields
