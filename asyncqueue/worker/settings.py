"""A worker's checked options."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks

_MAX_WEIGHT = 1000


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    concurrency: int
    lease: float
    grace: float
    max_stall: float
    max_tasks: int | None
    log_jobs: bool


def weigh(queues: Iterable[str] | Mapping[str, int]) -> dict[str, int]:
    """Queue names, each with its weight."""
    if isinstance(queues, str):
        raise ConfigurationError(f"queues takes a list of names, such as [{queues!r}]")
    given = queues if isinstance(queues, Mapping) else dict.fromkeys(queues, 1)
    if not given:
        raise ConfigurationError(
            "a worker needs at least one queue; name one, or register a task on the app"
        )
    return {
        checks.name("a queue's name", name): checks.integer(
            f"the weight of queue {name!r}", weight, 1, _MAX_WEIGHT
        )
        for name, weight in given.items()
    }
