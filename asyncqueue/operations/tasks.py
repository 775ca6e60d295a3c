"""Each task's throughput, failure rate and run time, and when its run time changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from asyncqueue.api.queue import Queue
from asyncqueue.operations.lookup import read_each
from asyncqueue.values.model import TaskSample

# Less than any of these is too often chance to be called a change.
_LEAST_ATTEMPTS = 5
_LEAST_FACTOR = 1.5
_LEAST_SECONDS = 0.01


@dataclass(frozen=True, kw_only=True, slots=True)
class Change:
    """A task's mean run time, in seconds, before a minute and from that minute on."""

    at: datetime
    before: float
    after: float

    @property
    def factor(self) -> float:
        return self.after / max(self.before, 1e-6)

    def __str__(self) -> str:
        times = self.factor if self.factor > 1 else self.before / max(self.after, 1e-6)
        return f"{times:,.{1 if times < 10 else 0}f}x {'slower' if self.factor > 1 else 'faster'}"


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
    change: Change | None
    samples: Sequence[TaskSample]


async def task_figures(queue: Queue, task: str, minutes: int, now: datetime) -> TaskFigures:
    samples = await queue.task_history(task, minutes=minutes)
    attempts = sum(map(_attempts, samples))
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
        change=find_change(samples),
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


def find_change(samples: Sequence[TaskSample]) -> Change | None:
    """The minute that best splits the attempts into a faster part and a slower one."""
    attempts, ran = sum(map(_attempts, samples)), sum(sample.ran for sample in samples)
    best, best_weight = None, 0.0
    earlier, ran_earlier = 0, 0.0
    for sample in samples:
        later = attempts - earlier
        if min(earlier, later) >= _LEAST_ATTEMPTS:
            before, after = ran_earlier / earlier, (ran - ran_earlier) / later
            # This is the variance that the split explains, as in a least-squares fit of one step.
            weight = earlier * later * (after - before) ** 2
            if weight > best_weight:
                best, best_weight = Change(at=sample.at, before=before, after=after), weight
        earlier, ran_earlier = earlier + _attempts(sample), ran_earlier + sample.ran
    if best is None or abs(best.after - best.before) < _LEAST_SECONDS:
        return None
    return None if 1 / _LEAST_FACTOR < best.factor < _LEAST_FACTOR else best


def _attempts(sample: TaskSample) -> int:
    return sample.completed + sample.failed + sample.retried
