"""Why a store answered no, where the answer itself doesn't say."""

from __future__ import annotations

from asyncqueue.api.app import App
from asyncqueue.api.queue import Queue
from asyncqueue.operations.formats import awaited, plural
from asyncqueue.values.model import JobInfo

NEEDS_A_STEP = "steps ran after it stopped, so choose the step to go back to"


async def why_refused(app: App, verb: str, job: JobInfo) -> str | None:
    """None if the job's state is reason enough."""
    if verb == "skip":
        return "it holds up no sequence"
    if verb != "retry" or job.state not in ("failed", "cancelled", "scheduled"):
        return None
    if job.waiting_for:
        return f"it is waiting for {awaited(job.waiting_for)}"
    if await app.queue(job.queue).job(job.id).steps():
        return NEEDS_A_STEP
    return None if job.key is None else f"another job has its key {job.key!r}"


async def why_not_removed(app: App, queue: Queue) -> str:
    info = await queue.info()
    contents = {
        **{f"{state} job": count for state, count in info.counts.items()},
        "live worker": len(info.workers),
        "schedule": sum(schedule.queue == queue.name for schedule in await app.schedules()),
    }
    listed = ", ".join(plural(count, noun) for noun, count in contents.items() if count)
    return f"queue {queue.name!r} still has {listed or 'messages that a worker must deliver'}"
