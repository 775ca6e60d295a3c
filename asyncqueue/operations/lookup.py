"""Finding queues and jobs by what someone typed."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from functools import partial
from operator import methodcaller
from typing import TypeVar

from asyncqueue.api.app import App, state_of
from asyncqueue.api.queue import Queue
from asyncqueue.api.reading import describe
from asyncqueue.client.batching import batches
from asyncqueue.errors import ConfigurationError, JobNotFound
from asyncqueue.operations import parsing
from asyncqueue.values import checks
from asyncqueue.values.model import JobInfo

T = TypeVar("T")
R = TypeVar("R")

_READS_AT_ONCE = 8


class UnknownName(ConfigurationError):
    """No queue or task has the name."""

    def __init__(self, kind: str, name: str, known: Sequence[str]) -> None:
        super().__init__(f"there is no {kind} {name!r}{parsing.suggest(name, known)}")
        self.kind = kind


async def read_each(items: Sequence[T], read: Callable[[T], Awaitable[R]]) -> list[R]:
    """A few at a time, so that a thousand queues don't crowd out the store's other clients."""
    results: list[R] = []
    for start in range(0, len(items), _READS_AT_ONCE):
        results += await asyncio.gather(*map(read, items[start : start + _READS_AT_ONCE]))
    return results


async def choose_queues(app: App, names: Sequence[str]) -> list[Queue]:
    """The named queues, or all. An unknown name is more likely a slip than an empty queue."""
    known = {queue.name: queue for queue in await app.queues()}
    chosen = [name if name in known else parsing.trim(name) for name in names]
    for name in chosen:
        if name not in known:
            raise UnknownName("queue", name, list(known))
    return [known[name] for name in dict.fromkeys(chosen or known)]


async def find_job(queues: Sequence[Queue], id: str) -> list[JobInfo]:
    """The job with this id in each queue that has one. Raises `JobNotFound` if none has."""
    # An id may end in a space, but a pasted one more often does so by accident.
    trimmed = parsing.trim(id) or id
    as_typed = [id] if id != trimmed and id.isprintable() and len(id) <= checks.MAX_NAME else []
    for spelling in [*as_typed, trimmed]:
        if found := [job for job in await read_each(queues, partial(_look, spelling)) if job]:
            return found
    where = f"queue {queues[0].name!r}" if len(queues) == 1 else "any queue"
    raise JobNotFound(f"no job {trimmed!r} in {where}; it may have been deleted or pruned")


async def look_up(app: App, queue: str, ids: Sequence[str]) -> dict[str, JobInfo]:
    """Those of these jobs that exist, as a listing shows them."""
    found: dict[str, JobInfo] = {}
    for some in batches(ids, lambda _: 0):
        jobs = await state_of(app).client.ask(methodcaller("find", queue, some, bodies=False))
        found |= {id: describe(queue, job) for id, job in zip(some, jobs, strict=True) if job}
    return found


async def store_time(app: App) -> datetime:
    """Ages are measured against this, so that this machine's clock can't make a job look late."""
    return (await app.queue().info()).at


def entered(job: JobInfo) -> datetime:
    """When the job entered its present state."""
    return job.since or job.enqueued_at


async def why_unserved(app: App, name: str) -> str | None:
    """A warning about a queue that jobs are about to be sent to; None if a worker serves it."""
    known = [queue.name for queue in await app.queues()]
    if name not in known:
        return f"queue {name!r} is new, and no worker serves it{parsing.suggest(name, known)}"
    return None if (await app.queue(name).info()).workers else f"no worker serves queue {name!r}"


async def _look(id: str, queue: Queue) -> JobInfo | None:
    try:
        return await queue.job(id).info()
    except JobNotFound:
        return None
