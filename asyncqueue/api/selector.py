"""The conditions by which listings and bulk actions choose jobs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic_core import to_jsonable_python

from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.values import checks
from asyncqueue.values.codec import Codec
from asyncqueue.values.data import decode_data
from asyncqueue.values.model import CRASHED, STATES, State

_ABSENT = object()


@dataclass(frozen=True, kw_only=True, slots=True)
class Selector:
    """A job is chosen if it meets every condition that is given."""

    states: tuple[State, ...] = STATES
    task: str | None = None
    group: str | None = None
    sequence: str | None = None
    where: Mapping[str, Any] | None = None
    """Arguments and their values. `order.id` names a field of the argument `order`."""
    error: str | None = None
    """Text in the latest error, written as `Type: message`, in any case."""
    skip_crashes: bool = False
    """Leave out the jobs that failed by killing their workers."""
    before: datetime | None = None
    """Only jobs that have been in their present state and queue since then."""

    def __post_init__(self) -> None:
        for state in self.states:
            if state not in STATES:
                raise ConfigurationError(
                    f"unknown state {checks.brief(state)}; there are {', '.join(STATES)}"
                )
        for what in ("task", "group", "sequence"):
            if (name := getattr(self, what)) is not None:
                checks.name(f"a {what}'s name", name)
        # An empty text would match every error, which a destructive caller is unlikely to mean.
        if self.error is not None and not (isinstance(self.error, str) and self.error):
            raise ConfigurationError(f"error= takes some text, got {checks.brief(self.error)}")
        if self.where is not None:
            object.__setattr__(self, "where", _as_json(self.where))

    def admits(self, job: StoredJob) -> bool:
        """Whether the job meets the conditions on its latest error."""
        last = job.errors[-1] if job.errors else None
        if self.skip_crashes and last is not None and last.type == CRASHED:
            return False
        return self.error is None or (
            last is not None and self.error.casefold() in str(last).casefold()
        )

    def matches_arguments(self, job: StoredJob, codec: Codec | None) -> bool:
        """Whether the job meets `where`. Defaults aren't stored, so they come from the task's
        codec; without one, this raises if the answer depends on a default."""
        arguments = (codec and codec.with_defaults(job.payload)) or decode_data(job.payload)
        if not isinstance(arguments, dict):
            return False
        unknown = None
        for path, wanted in (self.where or {}).items():
            name = path if path in arguments else path.partition(".")[0]
            if codec is None and name not in arguments:
                unknown = name
            elif not _same(_look_up(arguments, path), wanted):
                return False
        if unknown is not None:
            raise ConfigurationError(
                f"job {job.id!r} has no argument {unknown!r}, and its default is unknown without "
                f"the code of {job.task}(); use an app that has that task, or filter by task too"
            )
        return True


def _as_json(where: object) -> dict[str, Any]:
    problem = f"where= must map arguments' names to JSON values, got {checks.brief(where)}"
    if not isinstance(where, Mapping) or not all(isinstance(name, str) for name in where):
        raise ConfigurationError(problem)
    try:
        values: dict[str, Any] = to_jsonable_python(
            dict(where), by_alias=False, bytes_mode="base64"
        )
    except (ValueError, TypeError, RecursionError):
        raise ConfigurationError(problem) from None
    return values


def _look_up(data: Any, path: str) -> Any:
    for name in [path] if path in data else path.split("."):
        data = data.get(name, _ABSENT) if isinstance(data, dict) else _ABSENT
    return data


def _same(found: Any, wanted: Any) -> bool:
    """Python calls True equal to 1, and JSON doesn't."""
    return bool(found == wanted) and isinstance(found, bool) == isinstance(wanted, bool)
