"""The options of one job, as users give them and once they are checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, TypedDict

from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration


class JobOptions(TypedDict, total=False):
    """The keywords of `task.options()`. None leaves an option as it was."""

    id: str | None
    """Enqueueing an id that the queue already has, in any state, changes nothing. If the job
    with that id is another task's, the enqueue raises `IdConflict`."""
    queue: str | None
    delay: Duration | None
    at: datetime | None
    priority: int | None
    """From -100 to 100; higher runs first."""
    group: str | None
    timeout: Duration | None
    tx: object
    """A database session or connection, in whose transaction the job is added."""
    key: str | None
    """The job is merged into the pending job of its task and group with this key, if there is one,
    and never runs beside another."""
    sequence: str | None
    """The queue's jobs with this sequence run one at a time, in the order that they were stored."""
    debounce: Duration | None
    """With `key`: run this long after the latest enqueue, with its arguments."""
    max_wait: Duration | None
    """With `debounce`: but no later than this long after the first."""
    throttle: Duration | None
    """With `key`: start at most once in this time, with the latest arguments."""
    expires: Duration | datetime | None
    """A job that hasn't started by then never does."""
    headers: Mapping[str, str] | None
    """Text that travels with the job, and with the jobs that it enqueues."""


def _span(what: str) -> Callable[[Any], int]:
    return lambda value: checks.millis(checks.seconds(what, value, positive=True))


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "id": lambda value: checks.name("a job's id", value),
    "queue": lambda value: checks.name("a queue's name", value),
    "delay": lambda value: checks.millis(checks.seconds("delay", value)),
    "at": lambda value: checks.instant("at", value),
    "priority": checks.priority,
    "group": lambda value: checks.name("a group's name", value),
    "timeout": lambda value: checks.seconds("timeout", value, positive=True),
    "tx": lambda value: value,
    "key": lambda value: checks.name("a job's key", value),
    "sequence": lambda value: checks.name("a sequence's name", value),
    "debounce": _span("debounce"),
    "max_wait": _span("max_wait"),
    "throttle": _span("throttle"),
    "expires": lambda value: value,
    "headers": checks.headers,
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    """Checked options. Times and spans are milliseconds, except `timeout` and `keep`."""

    id: str | None = None
    queue: str = "default"
    delay: int = 0
    at: int | None = None
    priority: int = 0
    group: str = ""
    timeout: float | None = None
    keep: float | None = None
    tx: object = None
    key: str | None = None
    sequence: str = ""
    debounce: int | None = None
    max_wait: int | None = None
    throttle: int | None = None
    expires_in: int | None = None
    expires_at: int | None = None
    headers: Mapping[str, str] | None = None
    workflow: bool = False
    batch: bool = False
    """The job is an item of a batch task."""

    def merge(self, given: JobOptions) -> Options:
        for key in given.keys() - _CHECKS.keys():
            raise ConfigurationError(f"unknown option {key!r}; there are {', '.join(_CHECKS)}")
        changes = {key: _CHECKS[key](value) for key, value in given.items() if value is not None}
        if "delay" in changes:
            if "at" in changes:
                raise ConfigurationError("give either delay= or at=, not both")
            changes["at"] = None
        if "headers" in changes and self.headers:
            changes["headers"] = checks.headers({**self.headers, **changes["headers"]})
        if "expires" in changes:
            changes |= _expiry(changes.pop("expires"))
        merged = replace(self, **changes)
        if contradiction := merged._contradiction():
            raise ConfigurationError(contradiction)
        return merged

    def _contradiction(self) -> str | None:
        if self.max_wait and not self.debounce:
            return "max_wait= bounds how long debounce= postpones a job; give debounce= too"
        if self.key is None and (self.debounce or self.throttle):
            option = "debounce" if self.debounce else "throttle"
            return f"{option}= needs a key=, which says which enqueues belong together"
        if self.key is not None and self.id is not None:
            return "give either id= or key=, not both: a key's jobs each get an id of their own"
        if self.sequence and self.key is not None:
            return "give either sequence= or key=, not both: a key merges jobs that a sequence runs"
        if self.sequence and self.batch:
            return (
                "a batch task can't have sequence=, since its items run together; use a plain task"
            )
        if self.debounce:
            if self.throttle:
                return "give either debounce= or throttle=, not both"
            if self.delay or self.at is not None:
                return "debounce= decides when the job is due, so it can't have delay= or at="
            if self.max_wait and self.max_wait < self.debounce:
                return "max_wait= must be at least as long as debounce="
        wait = self.debounce or (self.delay if self.at is None else 0)
        if (self.expires_in and self.expires_in <= wait) or (
            self.expires_at is not None and self.at is not None and self.expires_at <= self.at
        ):
            return "the job would expire before it is due; make expires= later"
        return None


def _expiry(expires: object) -> dict[str, Any]:
    timed = isinstance(expires, datetime)
    return {
        "expires_at": checks.instant("expires", expires) if timed else None,
        "expires_in": None if timed else _span("expires")(expires),
    }
