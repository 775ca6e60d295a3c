"""A handle on a job that is ready to be enqueued."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from asyncqueue.api.spec import JobSpec
from asyncqueue.api.state import AppState, Membership
from asyncqueue.errors import ConfigurationError

R_co = TypeVar("R_co", covariant=True)


class Call(Generic[R_co]):
    """A task with checked arguments and options, for `app.enqueue_many` or `app.schedule`."""

    __slots__ = ("_membership", "_spec")

    def __init__(self, spec: JobSpec, membership: Membership) -> None:
        self._spec = spec
        self._membership = membership

    def __repr__(self) -> str:
        return f"<Call of {self._spec.task!r} in {self._spec.options.queue!r}>"


def spec_of(call: Call[Any]) -> JobSpec:
    if not isinstance(call, Call):
        raise ConfigurationError(
            f"expected a call, such as task.call(1, 2), got a {type(call).__name__}"
        )
    return call._spec


def app_of(call: Call[Any]) -> AppState:
    return call._membership.require()
