"""What the log says about each attempt."""

from __future__ import annotations

from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any

from structlog.contextvars import bind_contextvars

from asyncqueue.logs import log
from asyncqueue.stores.contract.records import Outcome
from asyncqueue.worker import outcomes

if TYPE_CHECKING:
    from asyncqueue.worker.attempt import Attempt

# structlog's own context variables. Setting them directly takes a fifth of bind_contextvars' time.
_ID, _ATTEMPT = (t.var for t in Context().run(bind_contextvars, job_id=0, attempt=0).values())

_CRASHED_LAST = "LockExpired: no attempts are left, and the last one never finished"
_EVENTS = {
    "completed": "job completed",
    "snoozed": "job snoozed",
    "suspended": "job suspended",
    "released": "job handed back",
    "retried": "job will retry",
}


class LogContexts(dict[str, Context]):
    """For each task of one queue, the context variables that its attempts start from.

    Copying a context is cheaper than setting a variable, so these hold what most attempts share.
    """

    def __init__(self, queue: str) -> None:
        self._queue = queue

    def __missing__(self, task: str) -> Context:
        context = self[task] = copy_context()
        context.run(bind_contextvars, task=task, queue=self._queue, attempt=1)
        return context


def bind(attempt: Attempt) -> None:
    """Name the job in every line that is logged in a copy of its task's context."""
    job = attempt.claimed
    _ID.set(job.id)
    if job.attempt != 1:
        _ATTEMPT.set(job.attempt)
    if attempt.context.settings.log_headers:
        bind_contextvars(**_headers(attempt))


def fields(attempt: Attempt) -> dict[str, Any]:
    job, context = attempt.claimed, attempt.context
    named = {"job_id": job.id, "task": job.task, "queue": context.queue, "attempt": job.attempt}
    if context.settings.log_headers:
        named.update(_headers(attempt))
    return named


def ended(attempt: Attempt, outcome: Outcome, cause: BaseException | None) -> None:
    line = fields(attempt)
    line["duration"] = round(attempt.took, 4)
    if outcome.verdict == "retry":
        line["delay"] = outcome.delay / 1000
    if attempt.ruling and outcome.refund:
        line["reason"] = "it was in a crash, and waits until other such jobs have run"
    if error := outcome.error and outcomes.loggable(outcome.error, cause):
        line["error"] = f"{error.type}: {error.message}"
        if error.traceback:
            line["exception"] = error.traceback.rstrip()
    if outcome.verdict == "fail":
        line.setdefault("error", _CRASHED_LAST if attempt.ruling else "no attempts are left")
        log.failure("job failed", cause, **line)
    elif error:
        log.warning(_EVENTS[outcomes.name_of(outcome)], **line)
    elif attempt.context.settings.log_jobs:
        log.info(_EVENTS[outcomes.name_of(outcome)], **line)


def lost(attempt: Attempt) -> None:
    log.warning(
        "lock lost",
        reason="the job was cancelled, deleted or taken over; this attempt's outcome won't count",
        **fields(attempt),
    )


def _headers(attempt: Attempt) -> dict[str, str]:
    headers = attempt.meta.get("headers", {})
    return {name: headers[name] for name in attempt.context.settings.log_headers if name in headers}
