"""Each task's throughput, failure rate and run time, and when its run time changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from asyncqueue.api.queue import Queue
from asyncqueue.operations import trends
from asyncqueue.operations.lookup import read_each
from asyncqueue.values.model import TaskSample


@dataclass(frozen=True, kw_only=True, slots=True)
class TaskFigures:
    """One task on one queue, over a period."""

    queue: str
    task: str
    attempts: int
    per_minute: float
    """Completed jobs, averaged from the period's first attempt."""
    failure_rate: float
    """The share of attempts that failed, whether or not they were retried."""
    mean_seconds: float
    longest_seconds: float
    change: trends.Change | None
    steady: bool
    """With no `change` either, the data is too thin or too uneven for a verdict."""
    samples: Sequence[TaskSample]


async def task_figures(queue: Queue, task: str, minutes: int, now: datetime) -> TaskFigures:
    samples = await queue.task_history(task, minutes=minutes)
    attempts = sum(map(trends.attempts, samples))
    completed = sum(sample.completed for sample in samples)
    elapsed = (now - samples[0].at).total_seconds() / 60 if samples else 0
    return TaskFigures(
        queue=queue.name,
        task=task,
        attempts=attempts,
        per_minute=completed / max(elapsed, 1),
        failure_rate=(attempts - completed) / max(attempts, 1),
        mean_seconds=sum(sample.ran for sample in samples) / max(attempts, 1),
        longest_seconds=max((sample.longest for sample in samples), default=0),
        change=trends.find_change(samples),
        steady=trends.is_steady(samples),
        samples=samples,
    )


async def all_task_figures(
    queues: Sequence[Queue], minutes: int, now: datetime
) -> list[TaskFigures]:
    """The tasks with attempts in the period: those that slowed most first, then by name."""
    names = await read_each(queues, Queue.tasks)
    pairs = [(queue, task) for queue, tasks in zip(queues, names, strict=True) for task in tasks]
    figures = await read_each(pairs, lambda pair: task_figures(*pair, minutes, now))
    return sorted(
        (each for each in figures if each.attempts),
        key=lambda each: (-max(each.change.factor if each.change else 1, 1), each.task, each.queue),
    )
