"""`on_failure` hooks. The settle that fails a job adds a job for each hook, in the same step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.options import Options
from asyncqueue.api.reading import describe
from asyncqueue.api.spec import JobSpec
from asyncqueue.client.batching import batches
from asyncqueue.errors import InvalidArguments, StoreError, StoreUnavailable
from asyncqueue.stores.contract.records import NewJob, Outcome, StoredJob
from asyncqueue.stores.contract.store import MAX_ERRORS
from asyncqueue.values import checks, meta
from asyncqueue.values.model import AttemptError, JobInfo
from asyncqueue.worker.attempt import LockedJob


def are_due(locked: LockedJob) -> bool:
    """Whether the job's outcome calls any hook."""
    failed = locked.outcome is not None and locked.outcome.verdict == "fail"
    return failed and bool(_hooks_for(locked))


def _hooks_for(locked: LockedJob) -> list[TaskDefinition]:
    """The hooks to call if the job fails: its task's, and then the app's."""
    task = locked.task
    if locked.meta.get("hook") or (task and task.is_hook):
        return []
    own = task.failure_hooks if task else []
    return list(dict.fromkeys([*own, *locked.context.app.failure_hooks]))


async def attach(failed: Sequence[LockedJob]) -> None:
    """Add the hooks' jobs to the outcomes of these jobs, which are all of one queue."""
    for batch in batches(failed, lambda locked: len(locked.claimed.payload)):
        for locked, stored in zip(batch, await _read(batch), strict=True):
            outcome = locked.outcome
            assert outcome is not None
            info = _snapshot(locked, outcome, stored or _as_claimed(locked))
            outcome.followups = [_job_for(hook, info) for hook in _hooks_for(locked)]


async def _read(jobs: Sequence[LockedJob]) -> Sequence[StoredJob | None]:
    """Only the store has a job's earlier errors, and its progress."""
    context, ids = jobs[0].context, [locked.claimed.id for locked in jobs]
    try:
        return await context.store.find(context.queue, ids, bodies=True)
    except StoreUnavailable:
        raise
    except StoreError:  # a record that can't be read must not hold up its queue
        return [None] * len(ids)


def _as_claimed(locked: LockedJob) -> StoredJob:
    job = locked.claimed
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
        started_at=locked.claimed_at,
        finished_at=None,
        worker=None,
        progress=b"",
        errors=(),
        payload=job.payload,
        result=b"",
    )


def _snapshot(locked: LockedJob, outcome: Outcome, stored: StoredJob) -> JobInfo:
    """The job as it will be once the outcome is settled."""
    now, errors = locked.claimed_at + checks.millis(locked.took or 0), stored.errors
    if failure := outcome.error:
        error = AttemptError(
            attempt=locked.claimed.attempt,
            at=checks.to_datetime(now),
            type=failure.type,
            message=failure.message,
            traceback=failure.traceback,
        )
        errors = (*errors, error)[-MAX_ERRORS:]
    attempts = locked.claimed.attempt - outcome.refund
    return describe(
        locked.context.queue,
        replace(
            stored,
            state="failed",
            attempts=attempts,
            finished_at=now,
            since=now,
            worker=None,
            errors=errors,
            blocks_sequence=stored.sequence is not None,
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
