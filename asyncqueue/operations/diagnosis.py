"""What `status` knows of a queue: its figures, and why it isn't moving if it isn't."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from asyncqueue.api.queue import Queue, QueueInfo
from asyncqueue.cli import text
from asyncqueue.values.model import JobInfo, State

MINUTES = 5
SAMPLE = 500
"""How many jobs of a state are read to find the commonest errors, whatever the queue's size."""
_SLOW = 5.0
"""Seconds of waiting from which a backlog is worth explaining."""
_VARYING = re.compile(r"\b(?!\d{3}\b)[\w-]*\d[\w-]*|(?<![A-Z]{4} )(?<!status )\b\d{3}\b")
"""Ids and other numbers, which make one error look like many. An HTTP status isn't one."""


@dataclass(frozen=True, kw_only=True)
class Cause:
    """Jobs of one task that last failed in the same way."""

    count: int
    task: str
    type: str
    message: str
    example: str
    """The id of the job that `message` comes from."""


@dataclass(frozen=True, kw_only=True)
class Survey:
    info: QueueInfo
    per_minute: dict[str, float]
    problems: list[str]
    failed: list[Cause]
    retrying: list[Cause]


async def survey(queue: Queue) -> Survey:
    info = await queue.info()
    history = await queue.history(minutes=MINUTES)
    # A queue that woke a minute ago isn't averaged over five.
    elapsed = max(1, (info.at - history[0].at).total_seconds() / 60) if history else 1

    async def sample(state: State, reverse: bool = False) -> Sequence[JobInfo]:
        if not info.counts[state]:
            return ()
        return (await queue.page(state, limit=SAMPLE, reverse=reverse)).jobs

    return Survey(
        info=info,
        per_minute={
            outcome: round(sum(getattr(each, outcome) for each in history) / elapsed, 1)
            for outcome in ("completed", "retried", "failed")
        },
        problems=list(_problems(info, await sample("active"))),
        failed=_causes(await sample("failed", reverse=True)),
        retrying=_causes(await sample("scheduled")),
    )


def _causes(jobs: Sequence[JobInfo]) -> list[Cause]:
    alike: dict[tuple[str, str, str], list[tuple[str, str]]] = {}
    for job in jobs:
        if error := job.error:
            message = error.message.strip().partition("\n")[0][:200]
            key = job.task, error.type, _VARYING.sub("#", message)
            alike.setdefault(key, []).append((job.id, message))
    causes = [
        Cause(count=len(found), task=task, type=type, example=found[0][0], message=found[0][1])
        for (task, type, _), found in alike.items()
    ]
    return sorted(causes, key=lambda cause: -cause.count)


def _problems(info: QueueInfo, active: Sequence[JobInfo]) -> Iterator[str]:
    counts = info.counts
    waiting = f"{text.count(counts['waiting'], 'job')} waiting"
    if info.paused:
        yield f"paused, with {waiting}"
    if not info.workers:
        if unfinished := counts["waiting"] + counts["scheduled"] + counts["active"]:
            yield f"no worker serves it, and it has {text.count(unfinished, 'unfinished job')}"
        return
    live = {worker.id for worker in info.workers}
    if orphans := sum(job.worker not in live for job in active):
        yield f"{text.count(orphans, 'job')} held by a worker that is gone, until the lease ends"
    if info.paused or not counts["waiting"] or (info.oldest_age or 0) < _SLOW:
        return
    slots = sum(worker.concurrency for worker in info.workers)
    limit, group_limit = info.limit, info.group_limit
    if limit.concurrency and counts["active"] >= limit.concurrency:
        reason = f"it is at its limit of {limit.concurrency:,} at once"
    elif counts["active"] >= slots:
        reason = (
            f"its workers' {text.count(slots, 'slot')} are busy"
            if slots > 1
            else "its worker's one slot is busy"
        )
    elif limit.rate:
        reason = f"it is limited to {limit.rate}"
    elif group_limit.concurrency or group_limit.rate:
        reason = f"each group is limited to {text.limit(group_limit)}"
    elif any(len(worker.queues) > 1 for worker in info.workers):
        reason = "its workers are shared with other queues"
    else:
        reason = "its workers aren't keeping up"
    yield f"{waiting}, the oldest for {text.duration(info.oldest_age or 0)}: {reason}"
    if active and active[0].started_at:
        ran = (info.at - active[0].started_at).total_seconds()
        if ran >= _SLOW:
            yield f"job {active[0].id} ({active[0].task}) has been running for {text.duration(ran)}"
