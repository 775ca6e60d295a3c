"""A job that is ready to be enqueued, and its options."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Generic, TypedDict, TypeVar

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import NewJob
from asyncqueue.values import checks, meta
from asyncqueue.values.checks import Duration

R_co = TypeVar("R_co", covariant=True)


class JobOptions(TypedDict, total=False):
    """The keywords of `task.options()`. None leaves an option as it was."""

    id: str | None
    """Enqueueing an id that the queue already has, in any state, changes nothing."""
    queue: str | None
    delay: Duration | None
    at: datetime | None
    priority: int | None
    """From -100 to 100; higher runs first."""
    group: str | None
    timeout: Duration | None
    tx: object
    """A database session or connection, in whose transaction the job is added."""


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "id": lambda value: checks.name("a job's id", value),
    "queue": lambda value: checks.name("a queue's name", value),
    "delay": lambda value: checks.millis(checks.seconds("delay", value)),
    "at": lambda value: checks.instant("at", value),
    "priority": checks.priority,
    "group": lambda value: checks.name("a group's name", value),
    "timeout": lambda value: checks.seconds("timeout", value, positive=True),
    "tx": lambda value: value,
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    """Checked options."""

    id: str | None = None
    queue: str = "default"
    delay: int = 0
    at: int | None = None
    priority: int = 0
    group: str = ""
    timeout: float | None = None
    keep: float | None = None
    tx: object = None

    def merge(self, given: JobOptions) -> Options:
        for key in given.keys() - _CHECKS.keys():
            raise ConfigurationError(f"unknown option {key!r}; there are {', '.join(_CHECKS)}")
        changes = {key: _CHECKS[key](value) for key, value in given.items() if value is not None}
        if "delay" in changes:
            if "at" in changes:
                raise ConfigurationError("give either delay= or at=, not both")
            changes["at"] = None
        return replace(self, **changes)


@dataclass(slots=True)
class JobSpec:
    """A task's name, encoded arguments and options: all that it takes to make a job."""

    task: str
    payload: bytes
    options: Options
    decode: Callable[[bytes], Any]
    """Turns the stored result into what `job.result()` returns."""

    def new_job(self, extra: meta.Meta) -> NewJob:
        """A job with a new identity, and with `extra` among its metadata."""
        options, facts = self.options, extra.copy()
        if options.id is not None:
            facts["nonce"] = meta.new_id()
        if options.timeout is not None:
            facts["timeout"] = options.timeout
        if options.keep is not None:
            facts["keep"] = options.keep
        return NewJob(
            options.id or meta.new_id(),
            self.task,
            self.payload,
            meta.dump(facts),
            options.priority,
            options.group,
            options.delay,
            options.at,
        )


class Call(Generic[R_co]):
    """A task with checked arguments and options, for `app.enqueue_many` or `app.schedule`."""

    __slots__ = ("_spec",)

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec

    def __repr__(self) -> str:
        return f"<Call of {self._spec.task!r} in {self._spec.options.queue!r}>"


def spec_of(call: Call[Any]) -> JobSpec:
    if not isinstance(call, Call):
        raise ConfigurationError(
            f"expected a call, such as task.call(1, 2), got a {type(call).__name__}"
        )
    return call._spec
