"""What is stuck, and why."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from asyncqueue import JobInfo, QueueInfo
from asyncqueue.operations import formats

_LONG_WAIT = 60
"""Seconds that a served queue's oldest job may wait before the queue is pointed out."""


@dataclass(frozen=True, slots=True)
class Holdup:
    """Why a queue's waiting jobs don't start."""

    label: str
    tone: Literal["bad", "warn"]
    reason: str


@dataclass(frozen=True, slots=True)
class Cause:
    """Dead letters of one task with one type of error."""

    latest: JobInfo
    count: int


def holdup(queue: QueueInfo) -> Holdup | None:
    counts = queue.counts
    if queue.paused:
        return Holdup("Paused", "warn", "The queue is paused.")
    if not queue.workers:
        # With no worker, nothing reclaims an active job or promotes a scheduled one either.
        if counts["waiting"] or counts["active"] or counts["scheduled"]:
            return Holdup("No worker", "bad", "No live worker serves this queue.")
        return None
    if (queue.oldest_age or 0) < _LONG_WAIT:
        return None
    if counts["active"] >= (queue.limit.concurrency or float("inf")):
        return Holdup("At limit", "warn", f"It is at its limit of {formats.limit(queue.limit)}.")
    slots = sum(worker.concurrency for worker in queue.workers)
    if counts["active"] >= slots:
        return Holdup("Behind", "warn", f"Its workers are full, at {formats.plural(slots, 'job')}.")
    limits = [queue.limit.rate] if queue.limit.rate else []
    if per_group := formats.limit(queue.group_limit):
        limits.append(f"{per_group} for each group")
    if limits:
        return Holdup("Limited", "warn", f"It is limited to {' and '.join(limits)}.")
    return Holdup("Behind", "warn", "Its workers aren't keeping up.")


def causes(newest_first: Iterable[JobInfo]) -> list[Cause]:
    """The commonest first. Messages often hold an id, so they don't tell causes apart."""
    groups: dict[tuple[str, str], list[JobInfo]] = {}
    for job in newest_first:
        groups.setdefault((job.task, job.error.type if job.error else ""), []).append(job)
    found = [Cause(jobs[0], len(jobs)) for jobs in groups.values()]
    return sorted(found, key=lambda cause: -cause.count)
