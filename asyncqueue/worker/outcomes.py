"""Policy: what each way of ending means for a job. Nothing here does I/O."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Sequence
from types import TracebackType
from typing import Any

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.errors import Fail, InvalidResult, Snooze
from asyncqueue.stores.contract.records import ClaimedJob, Failure, Outcome, Suspension
from asyncqueue.values import checks, meta
from asyncqueue.values.retry import Requeue, allows_retry, retry_delay

_MAX_TYPE = 200
_MAX_MESSAGE = 2_000
_MAX_TRACEBACK = 12_000
_USUAL_KEEP = meta.retention({})
_UNKNOWN_TASK_PATIENCE = 3_600_000
_UNKNOWN_SINCE = "unknown since "
CORRUPT = Failure("CorruptJob", "the job's stored record is missing or unreadable")
_NAMES = {
    "complete": "completed",
    "cancel": "cancelled",
    "fail": "failed",
    "release": "released",
    "suspend": "suspended",
}


def describe(error: BaseException, *, trace: bool = True) -> Failure:
    """An error as bounded, storable text, however badly it behaves."""
    if isinstance(stored := _attached(error, "stored_failure"), Failure):
        return stored
    try:
        message = str(error)
    except BaseException:
        message = "(its text could not be read)"
    try:
        frames = error.__traceback__
        while frames and _is_ours(frames):
            frames = frames.tb_next  # the library's own frames tell the reader nothing
        text = "".join(traceback.format_exception(type(error), error, frames)) if trace else ""
    except BaseException:
        text = ""
    return Failure(
        checks.clean(type(error).__name__, _MAX_TYPE),
        checks.clean(message, _MAX_MESSAGE),
        checks.clean(text, _MAX_TRACEBACK),
    )


def _is_ours(frames: TracebackType) -> bool:
    return str(frames.tb_frame.f_globals.get("__package__")).startswith("asyncqueue.")


def _attached(error: BaseException, name: str) -> object:
    """What the library has attached to an error. A user's `__getattr__` is never consulted."""
    return inspect.getattr_static(error, name, None)


def loggable(failure: Failure, cause: BaseException | None) -> Failure:
    """An error whose stored text shows a step's arguments has another text for the log."""
    logged = None if cause is None else _attached(unwrapped(cause), "logged_failure")
    return logged if isinstance(logged, Failure) else failure


def is_final(error: BaseException) -> bool:
    """Whether the error rules out another attempt, whatever the retry policy."""
    return isinstance(error, Fail) or (
        _attached(error, "final") is True
        and isinstance(_attached(error, "stored_failure"), Failure)
    )


def batch_results(task: TaskDefinition, value: Any, items: int) -> Sequence[Any]:
    """A result, or an exception, for each item of a batch whose handler gave `value`."""
    if value is None:
        return [None] * items
    if isinstance(value, list | tuple) and len(value) == items:
        return value
    got = len(value) if isinstance(value, list | tuple) else f"a {type(value).__name__}"
    raise InvalidResult(
        f"{task.name}(): a batch handler returns a list with one result for each item, or None; "
        f"it was given {items} and returned {got}"
    )


def completed(
    job: ClaimedJob, token: str, task: TaskDefinition, facts: meta.Meta, result: bytes
) -> Outcome:
    keep = meta.retention(facts, task.keep) if facts or task.keep is not None else _USUAL_KEEP
    return Outcome(job.id, token, "complete", result, keep)


def dead(
    job: ClaimedJob, token: str, task: TaskDefinition | None, error: Failure | None
) -> Outcome:
    keep = None if task is None or task.keep_failed is None else checks.millis(task.keep_failed)
    return Outcome(job.id, token, "fail", keep=keep, error=error)


def released(job: ClaimedJob, token: str) -> Outcome:
    return Outcome(job.id, token, "release", refund=True, note=job.note)


def cancelled(job: ClaimedJob, token: str, task: TaskDefinition, facts: meta.Meta) -> Outcome:
    """A workflow that was asked to cancel has finished cleaning up."""
    return Outcome(job.id, token, "cancel", keep=meta.retention(facts, task.keep))


def suspended(job: ClaimedJob, token: str, suspension: Suspension) -> Outcome:
    return Outcome(job.id, token, "suspend", refund=True, suspension=suspension)


def exhausted(job: ClaimedJob, token: str, task: TaskDefinition) -> Outcome:
    """The job has used more attempts than its task now allows. Its last error is already stored."""
    outcome = dead(job, token, task, None)
    outcome.refund = True
    return outcome


def unwrapped(error: BaseException) -> BaseException:
    """The error inside any groups of one, since a task group wraps what passes through it."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def raised(
    job: ClaimedJob, token: str, task: TaskDefinition, error: BaseException, *, shared: bool = False
) -> Outcome:
    """The handler raised `error`. One that is `shared` by a batch's items may be any item's fault,
    so it rules out no retry."""
    steer = unwrapped(error)
    if isinstance(steer, Snooze):
        try:
            delay = checks.millis(checks.seconds("a snooze", steer.delay))
        except Exception as problem:  # a subclass may not even have a delay
            steer = error = problem
        else:
            return Outcome(job.id, token, "retry", delay=delay, refund=True, hold=steer.scope)
    failure, policy = describe(steer if (final := is_final(steer)) else error), task.retry
    if shared:
        retry = job.attempt < policy.attempts
    else:
        retry = not final and any(
            allows_retry(policy, job.attempt, each) for each in (error, steer)
        )
    if not retry:
        return dead(job, token, task, failure)
    keep = meta.retention(meta.load(job.meta), task.keep)  # in case a newer job supersedes this one
    outcome = Outcome(job.id, token, "retry", keep=keep, error=failure, resumes=bool(task.workflow))
    if isinstance(policy, Requeue):
        outcome.verdict, outcome.offset = "requeue", policy.offset
    else:
        outcome.delay = checks.millis(retry_delay(policy, job.attempt, steer))
    return outcome


def unknown(job: ClaimedJob, token: str, now: int) -> Outcome:
    """This worker lacks the job's task."""
    first = f"this worker has no task named {job.task!r}; waiting for one that does"
    last = f"for an hour, no worker that claimed this job had a task named {job.task!r}"
    return for_other_code(
        job, token, now, None, Failure("UnknownTask", first), Failure("UnknownTask", last)
    )


def for_other_code(
    job: ClaimedJob,
    token: str,
    now: int,
    task: TaskDefinition | None,
    first: Failure,
    last: Failure,
) -> Outcome:
    """This worker's code can't run the job. Another's may, so the job waits for up to an hour.

    The job gets the error `first` when it begins to wait, and `last` if it fails.
    """
    stamp = job.note.removeprefix(_UNKNOWN_SINCE)
    is_new = not stamp.isdecimal()
    since = now if is_new else int(stamp)
    if now - since >= _UNKNOWN_TASK_PATIENCE:
        outcome = dead(job, token, task, last)
    else:
        outcome = Outcome(
            job.id,
            token,
            "retry",
            delay=min(max((now - since) // 10, 1_000), 30_000),
            error=first if is_new else None,
            note=f"{_UNKNOWN_SINCE}{since}",
        )
    outcome.refund = True
    return outcome


def awaits_other_code(outcome: Outcome) -> bool:
    return outcome.note.startswith(_UNKNOWN_SINCE)


def awaited_other_code(job: ClaimedJob) -> bool:
    return job.note.startswith(_UNKNOWN_SINCE)


def name_of(outcome: Outcome) -> str:
    """The word for an outcome in logs and metrics."""
    if outcome.verdict in ("retry", "requeue"):
        return "snoozed" if outcome.refund else "retried"
    return _NAMES[outcome.verdict]
