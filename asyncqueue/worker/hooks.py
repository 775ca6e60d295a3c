"""`on_failure` hooks. The settle that fails a job adds a job for each hook, in the same step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from asyncqueue.api.call import JobSpec, Options
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.job import describe
from asyncqueue.client.batching import batches
from asyncqueue.errors import InvalidArguments, StoreError, StoreUnavailable
from asyncqueue.stores.contract.records import NewJob, Outcome, StoredJob
from asyncqueue.stores.contract.store import MAX_ERRORS
from asyncqueue.values import checks, meta
from asyncqueue.values.model import AttemptError, JobInfo
from asyncqueue.worker.attempt import Attempt


def hooks_for(attempt: Attempt) -> list[TaskDefinition]:
    """The hooks to call if the job fails: its task's, and then the app's."""
    task = attempt.task
    if attempt.meta.get("hook") or (task and task.is_hook):
        return []
    own = task.failure_hooks if task else []
    return list(dict.fromkeys([*own, *attempt.context.app.failure_hooks]))


async def attach(failed: Sequence[Attempt]) -> None:
    """Add the hooks' jobs to the outcomes of these attempts, which are all of one queue."""
    for batch in batches(failed, lambda attempt: len(attempt.claimed.payload)):
        for attempt, stored in zip(batch, await _read(batch), strict=True):
            outcome = attempt.outcome
            assert outcome is not None
            info = _snapshot(attempt, outcome, stored or _as_claimed(attempt))
            outcome.followups = [_job_for(hook, info) for hook in hooks_for(attempt)]


async def _read(attempts: Sequence[Attempt]) -> Sequence[StoredJob | None]:
    """Only the store has a job's earlier errors, and its progress."""
    context, ids = attempts[0].context, [attempt.claimed.id for attempt in attempts]
    try:
        return await context.store.find(context.queue, ids, bodies=True)
    except StoreUnavailable:
        raise
    except StoreError:  # a record that can't be read must not hold up its queue
        return [None] * len(ids)


def _as_claimed(attempt: Attempt) -> StoredJob:
    job = attempt.claimed
    return StoredJob(
        id=job.id,
        task=job.task,
        state="active",
        meta=job.meta,
        priority=job.priority,
        group=job.group,
        attempts=job.attempt,
        enqueued_at=job.enqueued_at,
        ready_at=job.ready_at,
        started_at=attempt.now,
        finished_at=None,
        worker=None,
        progress=b"",
        errors=(),
        payload=job.payload,
        result=b"",
    )


def _snapshot(attempt: Attempt, outcome: Outcome, stored: StoredJob) -> JobInfo:
    """The job as it will be once the outcome is settled."""
    now, errors = attempt.now + checks.millis(attempt.took), stored.errors
    if failure := outcome.error:
        error = AttemptError(
            attempt=attempt.claimed.attempt,
            at=checks.to_datetime(now),
            type=failure.type,
            message=failure.message,
            traceback=failure.traceback,
        )
        errors = (*errors, error)[-MAX_ERRORS:]
    attempts = attempt.claimed.attempt - outcome.refund
    return describe(
        attempt.queue,
        replace(
            stored, state="failed", attempts=attempts, finished_at=now, worker=None, errors=errors
        ),
    )


def _job_for(hook: TaskDefinition, info: JobInfo) -> NewJob:
    options = Options(queue=info.queue, priority=hook.options.priority, keep=hook.options.keep)
    spec: JobSpec
    try:
        spec = hook.spec((info,), {}, options)
    except InvalidArguments:  # the job's arguments may be just what it failed for
        spec = hook.spec((replace(info, arguments=None),), {}, options)
    facts: meta.Meta = {"hook": True}
    if info.headers:
        facts["headers"] = dict(info.headers)
    return spec.new_job(facts)
