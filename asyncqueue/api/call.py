"""A job that is ready to be enqueued."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from asyncqueue.api.options import JobOptions as JobOptions
from asyncqueue.api.options import Options as Options
from asyncqueue.errors import ConfigurationError
from asyncqueue.stores.contract.records import Key, NewJob
from asyncqueue.values import meta

R_co = TypeVar("R_co", covariant=True)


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
        if options.headers:
            facts["headers"] = {**facts.get("headers", {}), **options.headers}
        if options.workflow:
            facts["workflow"] = True
        job = NewJob(
            options.id or meta.new_id(),
            self.task,
            self.payload,
            meta.dump(facts),
            options.priority,
            options.group,
            options.delay,
            options.at,
        )
        if options.needs_upgrade:
            job.expires_in, job.expires_at = options.expires_in, options.expires_at
            if options.key is not None:
                job.key = Key(options.key, options.debounce, options.max_wait, options.throttle)
        return job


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
