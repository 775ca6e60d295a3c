"""Gives each job of an attempt its outcome, by how the handler ended. Nothing here does I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.errors import InvalidResult, LockLost
from asyncqueue.stores.contract.records import Outcome
from asyncqueue.worker import outcomes
from asyncqueue.worker.attempt import Attempt, LockedJob


def refusal(attempt: Attempt, job: LockedJob) -> Outcome | None:
    """The outcome of a job that must not be given to the handler."""
    claimed, task = job.claimed, job.task
    if job.outcome:  # its crashes have used up its attempts
        return job.outcome
    if attempt.interruption or job.lost:
        return outcomes.released(claimed, job.token)
    if not claimed.task or not claimed.payload:
        return outcomes.dead(claimed, job.token, task, outcomes.CORRUPT)
    if task is None:
        return outcomes.unknown(claimed, job.token, job.claimed_at)
    if claimed.attempt > task.retry.attempts and attempt.step is None:
        return outcomes.exhausted(claimed, job.token, task)
    return None


def reject(job: LockedJob, error: BaseException) -> None:
    """The arguments or the result don't fit the task, which no other attempt would change."""
    failure = outcomes.describe(error, trace=False)
    job.outcome, job.cause = outcomes.dead(job.claimed, job.token, job.task, failure), error


def returned(job: LockedJob, value: Any) -> None:
    """The handler returned `value` for this job. Here and below, a job that already has an outcome
    keeps it."""
    task = job.task
    if job.outcome is None and task is not None:
        try:
            result = task.codec.encode_result(value, job.context.app.producer.max_payload)
        except BaseException as error:
            reject(job, error)
        else:
            job.outcome = outcomes.completed(job.claimed, job.token, task, job.meta, result)


def returned_batch(attempt: Attempt, task: TaskDefinition, value: Any) -> None:
    items = attempt.items
    try:
        results = outcomes.batch_results(task, value, len(items))
    except InvalidResult as error:
        if len(items) > 1:
            raised(attempt, error)
        elif items[0].outcome is None:
            reject(items[0], error)
        return
    for job, result in zip(items, results, strict=True):
        if isinstance(result, BaseException):
            _fail(job, result, shared=False)
        else:
            returned(job, result)


def raised(attempt: Attempt, error: BaseException) -> None:
    """The handler raised `error`, perhaps only because it was interrupted."""
    items = attempt.items
    if attempt.interruption == "timeout":
        late = TimeoutError(f"the attempt exceeded its timeout of {attempt.timeout:g} s")
        error = late.with_traceback(error.__traceback__)
    elif attempt.interruption:
        for job in items:
            job.outcome = job.outcome or outcomes.released(job.claimed, job.token)
    for job in items:
        _fail(job, error, shared=len(items) > 1)


def committed(attempt: Attempt, results: Mapping[str, bytes]) -> None:
    """These jobs were completed in the handler's own transaction, with these results."""
    for job in attempt.items:
        if job.task and (result := results.get(job.claimed.id)) is not None:
            job.outcome = outcomes.completed(job.claimed, job.token, job.task, job.meta, result)
            job.cause = None


def met_lost_lock(job: LockedJob) -> bool:
    return job.cause is not None and isinstance(outcomes.unwrapped(job.cause), LockLost)


def rolled_back(attempt: Attempt) -> None:
    """A lost lock has rolled the handler's transaction back, which is no other item's fault."""
    for job in attempt.items:
        job.outcome, job.cause = outcomes.released(job.claimed, job.token), None


def _fail(job: LockedJob, error: BaseException, *, shared: bool) -> None:
    if job.outcome is None and job.task is not None:
        job.outcome = outcomes.raised(job.claimed, job.token, job.task, error, shared=shared)
        job.cause = error
