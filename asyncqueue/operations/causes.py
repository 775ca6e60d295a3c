"""Jobs that went wrong, grouped by the way in which they did."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from asyncqueue.values.model import CRASHED, JobInfo

_VARYING = re.compile(r"\b(?!\d{3}\b)[\w-]*\d[\w-]*|(?<![A-Z]{4} )(?<!status )\b\d{3}\b")
"""Ids and other numbers, which make one error look like many. An HTTP status isn't one."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Cause:
    """Jobs of one task that last failed in the same way."""

    count: int
    example: JobInfo
    """The first of them that was read."""
    type: str
    message: str
    """The first line of the example's error."""

    @property
    def crashed(self) -> bool:
        return self.type == CRASHED

    def __str__(self) -> str:
        return f"{self.type}: {self.message}".removesuffix(": ")


def group_by_cause(jobs: Iterable[JobInfo]) -> list[Cause]:
    """The commonest error of the task with the most jobs, and then the others by their counts.

    A task whose every message differs would otherwise rank below one that fails far less often.
    Jobs without an error are left out.
    """
    alike: dict[tuple[str, str, str], list[Cause]] = {}
    for job in jobs:
        if error := job.error:
            message = error.message.strip().partition("\n")[0][:200]
            key = job.task, error.type, _VARYING.sub("#", message)
            cause = Cause(count=1, example=job, type=error.type, message=message)
            alike.setdefault(key, []).append(cause)
    causes = [replace(each[0], count=len(each)) for each in alike.values()]
    jobs_of: Counter[str] = Counter()
    for cause in causes:
        jobs_of[cause.example.task] += cause.count
    causes.sort(key=lambda cause: -cause.count)
    first = max(causes, key=lambda cause: jobs_of[cause.example.task], default=None)
    return sorted(causes, key=lambda cause: cause is not first)
