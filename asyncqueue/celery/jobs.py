"""Finding, awaiting and revoking the job that has a task's id.

A task of a canvas has its id before it has a job. If it is never to run, a `celery.note` job takes
the id, and its result is the task's state.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from asyncqueue import App, Call, IdConflict, JobCancelled, JobFailed, JobInfo, JobNotFound
from asyncqueue.celery import states
from asyncqueue.celery.exceptions import unsupported
from asyncqueue.celery.outcomes import REPORTS, Outcome

NOTE = "celery.note"
URGENT = 100
"""The priority of the jobs that only coordinate tasks, which must not wait behind them."""
_LONGEST_PAUSE = 0.5


def note(app: App, id: str, queue: str, *, delay: float = 0, **arguments: Any) -> Call[Any]:
    return app.call(NOTE, arguments, id=id, queue=queue, delay=delay, priority=URGENT)


async def find(app: App, id: str, queue: str | None) -> JobInfo | None:
    """Look in `queue` first, and then in every other."""
    if queue and (job := await find_in(app, id, queue)):
        return job
    others = [each.name for each in await app.queues() if each.name != queue]
    found = await asyncio.gather(*(find_in(app, id, other) for other in others))
    return next(filter(None, found), None)


async def find_in(app: App, id: str, queue: str) -> JobInfo | None:
    try:
        return await app.queue(queue).job(id).info()
    except JobNotFound:
        return None


async def read(app: App, id: str, queue: str | None) -> Outcome:
    job = await find(app, id, queue)
    if job is None:
        return Outcome()
    report = None
    if job.attempts and not job.finished:
        with suppress(JobNotFound):
            report = await REPORTS.latest(app.queue(job.queue).job(id))
    outcome = Outcome.of_job(job, report)
    return Outcome() if outcome.hidden else outcome


async def wait(app: App, id: str, queue: str | None) -> Outcome:
    """Wait until the task is ready. Nothing announces a job's creation, so that part polls."""
    pause = 0.005
    while True:
        if queue is not None and (outcome := await _ending(app, id, queue)):
            if outcome.state in states.READY_STATES and not outcome.hidden:
                return outcome
            pause = _LONGEST_PAUSE
        elif (queue is None or pause == _LONGEST_PAUSE) and (job := await find(app, id, None)):
            queue = job.queue
            continue
        await asyncio.sleep(pause)
        pause = min(pause * 1.15, _LONGEST_PAUSE)


async def _ending(app: App, id: str, queue: str) -> Outcome | None:
    try:
        return Outcome.of_result(await app.queue(queue).job(id).result())
    except JobFailed as failure:
        return Outcome.of_error(failure.error)
    except JobCancelled:
        return Outcome.revoked()
    except JobNotFound:
        return None


async def revoke(app: App, id: str, queue: str | None, *, terminate: bool) -> None:
    job = await find(app, id, queue)
    if job is None:
        queues = [queue] if queue else [each.name for each in await app.queues()]
        notes = [note(app, id, name, result=Outcome.revoked().as_result()) for name in queues]
        with suppress(IdConflict):
            await app.enqueue_many(notes)
            return
        job = await find(app, id, queue)  # its canvas has just added it
    if job is None or job.finished:
        return
    running = job.state == "active"
    if running and not terminate:
        await app.enqueue_many([note(app, revocation_id(id), job.queue)])
    elif await app.queue(job.queue).job(id).cancel():
        revoked = {"id": id, "task": job.task, "terminated": running}
        await app.enqueue_many([note(app, f"{id}:cancelled", job.queue, revoked=revoked)])


def revocation_id(id: str) -> str:
    """The note with this id tells a task that was revoked while it ran not to run again."""
    return f"{id}:revoked"


async def forget(app: App, id: str, queue: str | None) -> bool:
    """Delete the job if it has finished. False if it has yet to."""
    job = await find(app, id, queue)
    if job and job.finished:
        for each in (id, revocation_id(id), f"{id}:cancelled"):
            await app.queue(job.queue).job(each).delete()
    return job is None or job.finished


async def free_ids(app: App, ids: list[str]) -> None:
    """Celery runs a task again under an id that was used before, where a store would not."""
    for id in ids:
        if not await forget(app, id, None):
            raise unsupported(
                f"two unfinished tasks with the task_id {id!r}", "give each an id of its own"
            )
