"""Why a store answered no, where the answer itself doesn't say."""

from __future__ import annotations

from typing import Any

from asyncqueue.api.app import App
from asyncqueue.api.job import Job
from asyncqueue.api.queue import Queue
from asyncqueue.operations.formats import plural
from asyncqueue.values.model import JobInfo


async def why_not_retried(job: Job[Any], info: JobInfo) -> str | None:
    """None if the job's state is reason enough."""
    if info.state not in ("failed", "cancelled", "scheduled"):
        return None
    if info.state != "scheduled" and await job.steps():
        return "steps ran after its failure, so choose the step to resume from (--from-step)"
    if info.key is not None:
        return f"another job has its key {info.key!r}"
    return None


async def why_not_removed(app: App, queue: Queue) -> str:
    info = await queue.info()
    contents = {
        **{f"{state} job": count for state, count in info.counts.items()},
        "live worker": len(info.workers),
        "schedule": sum(schedule.queue == queue.name for schedule in await app.schedules()),
    }
    held = ", ".join(plural(count, noun) for noun, count in contents.items() if count)
    return f"queue {queue.name!r} still has {held or 'messages that a worker must deliver'}"
