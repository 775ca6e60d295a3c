"""Withdraws what a job's earlier attempt wrote to its streams, even if this one writes nothing.

A job's note says whether there may be any such items, so that other jobs' retries read nothing.
A retry by hand, which clears the note, withdraws them itself. So does a workflow.
"""

from __future__ import annotations

import asyncio

from asyncqueue.errors import LockLost
from asyncqueue.streams.output import Output
from asyncqueue.streams.stored import StoredStreams
from asyncqueue.streams.writers import StreamWriter
from asyncqueue.worker import crashes, outcomes
from asyncqueue.worker.attempt import Attempt, LockedJob


def notice(attempt: Attempt) -> bool:
    """Whether any of the jobs may have such items. Call it before their crashes are reviewed."""
    if attempt.step or attempt.task is None or attempt.task.workflow:
        return False
    for job in attempt.jobs:
        claimed = job.claimed
        job.has_old_streams = (
            claimed.note.endswith(crashes.STREAMS)
            or crashes.needs_review(claimed)  # a worker that died left no note
            or outcomes.awaited_other_code(claimed)  # that note has replaced the earlier one
        )
    return any(job.has_old_streams for job in attempt.jobs)


async def withdraw(attempt: Attempt) -> None:
    app, loop = attempt.app, attempt.loop
    jobs = [job for job in attempt.items if job.has_old_streams]
    stores = [StoredStreams(app.client, attempt.queue, job.claimed.id, job.token) for job in jobs]
    # An output begins by withdrawing what it finds.
    outputs = [Output(each, loop, app.max_stream, resumes=False) for each in stores]
    ends = await asyncio.gather(*(output.flush() for output in outputs), return_exceptions=True)
    for job, error in zip(jobs, ends, strict=True):
        if isinstance(error, LockLost):
            job.lose_lock()
        elif error is not None:
            raise error
        job.has_old_streams = False


def noted(note: str, job: LockedJob, attempt: Attempt) -> str:
    """The note for a job that will run again. The worker doesn't see a child process write, nor
    what a thread that is still running will."""
    task = job.task
    may_have_written = (
        StreamWriter in attempt.writers or attempt.leftovers or (task and task.isolate)
    )
    if task and not task.workflow and (job.has_old_streams or may_have_written):
        return note.removesuffix(crashes.STREAMS) + crashes.STREAMS
    return note
