"""A worker's checked options."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks
from asyncqueue.values.meta import Meta

_MAX_WEIGHT = 1000
_LOG_FIELDS = frozenset(
    {"event", "level", "timestamp", "job_id", "task", "queue", "attempt", "duration", "delay"}
    | {"error", "exception", "exc_info", "reason", "seconds", "advice", "stack"}
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    concurrency: int
    lease: float
    grace: float
    max_stall: float
    max_tasks: int | None
    max_isolated: int
    log_jobs: bool
    log_headers: tuple[str, ...]

    def logged_headers(self, facts: Meta) -> dict[str, str]:
        headers = facts.get("headers", {})
        return {name: headers[name] for name in self.log_headers if name in headers}


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def header_names(names: Iterable[str]) -> tuple[str, ...]:
    """The headers to bind in log lines."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise ConfigurationError(
            f"log_headers takes a list of names, such as ['request_id']; got {checks.brief(names)}"
        )
    checked = tuple(checks.name("a header's name", name) for name in names)
    for name in _LOG_FIELDS.intersection(checked):
        raise ConfigurationError(
            f"log_headers can't include {name!r}, a field of the worker's own lines; "
            "give the header another name"
        )
    return checked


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
