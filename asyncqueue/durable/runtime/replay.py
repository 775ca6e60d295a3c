"""`job.replay()`: run today's code against a stored history, and change nothing."""

from __future__ import annotations

from typing import Any

from asyncqueue.api.context import CURRENT, DetachedJob
from asyncqueue.api.state import AppState
from asyncqueue.durable.control import access
from asyncqueue.durable.control.current import NotDurable
from asyncqueue.durable.history.identity import CallId
from asyncqueue.durable.runtime.inputs import read_input, with_dependencies
from asyncqueue.durable.runtime.running import Workflow
from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import ClaimedJob, StoredJob
from asyncqueue.values import meta


async def replay(app: AppState, queue: str, job: StoredJob) -> None:
    """Raises `Diverged`, or whatever else keeps the code from getting through the history."""
    task = app.tasks.get(job.task)
    if task is None or task.workflow is None:
        raise ConfigurationError(
            f"job {job.id!r} can't be replayed: this app has no workflow named {job.task!r}"
        )
    history = (await access.load(app.client, queue, job.id)).history
    arguments, _, _ = read_input(task, history, job.payload)
    if not history.begun and not history.records:
        return
    if history.stop and history.stop["resumable"]:  # as a retry would
        history.apply({"resume": [CallId(*id) for id in history.stop["causes"]]}, b"", 0)

    async def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        workflow = Workflow(app, task, access.run_of(queue, job), history, replaying=True)
        scheduler = workflow.scheduler
        workflow.start(args, kwargs)
        try:
            await scheduler.advance()
            error = scheduler.error
            # At the end of its history, a workflow may well raise what it did before.
            if error and (scheduler.matcher.unclaimed or isinstance(error, NotDurable)):
                raise error
        finally:
            scheduler.close()

    outside = CURRENT.set(_detached(queue, job))
    try:
        await with_dependencies(app, task, arguments, run)
    finally:
        CURRENT.reset(outside)


def _detached(queue: str, job: StoredJob) -> DetachedJob:
    claimed = ClaimedJob(
        id=job.id,
        task=job.task,
        payload=job.payload,
        meta=job.meta,
        attempt=max(1, job.attempts),
        priority=job.priority,
        group=job.group,
        enqueued_at=job.enqueued_at,
        ready_at=job.ready_at,
        note="",
    )
    return DetachedJob(claimed=claimed, queue=queue, meta=meta.load(job.meta))
