"""Celery's exceptions, and the one that refuses what isn't supported."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from asyncqueue import ConfigurationError, StoreError

OperationalError = StoreError
"""What a call raises when the broker can't be reached."""


class CeleryError(Exception):
    """The base of Celery's errors."""


class ImproperlyConfigured(CeleryError, ConfigurationError):
    """A setting is wrong."""


class Unsupported(ImproperlyConfigured):
    """The program uses a part of Celery that would behave differently here."""


class TaskPredicate(CeleryError):
    """Raised by a task to decide what becomes of it."""


class Retry(TaskPredicate):
    """The task will run again. `when` is a number of seconds, or a time."""

    def __init__(
        self,
        message: str | None = None,
        exc: BaseException | None = None,
        when: float | datetime | None = None,
    ) -> None:
        super().__init__(message, exc, when)
        self.message, self.exc, self.when = message, exc, when

    def __str__(self) -> str:
        when = f"at {self.when}" if isinstance(self.when, datetime) else f"in {self.when}s"
        return self.message or (f"Retry {when}: {self.exc!r}" if self.exc else f"Retry {when}")


class Ignore(TaskPredicate):
    """End the task, and leave its state as it is."""


class Reject(TaskPredicate):
    """Fail the task or, with `requeue` and `acks_late`, run it again."""

    def __init__(self, reason: object = None, requeue: bool = False) -> None:
        super().__init__(reason, requeue)
        self.reason, self.requeue = reason, requeue

    def __repr__(self) -> str:
        return f"reject requeue={self.requeue}: {self.reason}"


class TaskError(CeleryError):
    """Something is wrong with one task."""


class NotRegistered(KeyError, TaskError):
    """No task has this name."""


class TimeoutError(TaskError):
    """`get()` ran out of time."""


class MaxRetriesExceededError(TaskError):
    """`retry()` was called with no retry left, and no exception to raise instead."""


class TaskRevokedError(TaskError):
    """The task was revoked, or it expired."""


class ChordError(TaskError):
    """A task in a chord's header did not succeed."""


class SoftTimeLimitExceeded(Exception):
    """Raised inside a task at its `soft_time_limit`."""


class TimeLimitExceeded(Exception):
    """The task's process was killed at its `time_limit`."""


class WorkerLostError(Exception):
    """The process that ran the task died."""


class EncodeError(Exception):
    """An argument or a result isn't of a type that Celery's JSON has."""


def unsupported(what: str, instead: str) -> Unsupported:
    return Unsupported(f"asyncqueue.celery doesn't support {what}; {instead}")


def refused_member(name: str, instead: str) -> Any:
    """A member of a Celery class that raises `Unsupported` when it is used."""
    return _Refused(name, instead)


class _Refused:
    """Reading the member doesn't raise, since `mock.patch` and `inspect` read every member."""

    def __init__(self, name: str, instead: str) -> None:
        self._name, self._instead = name, instead

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise unsupported(self._name, self._instead)

    __iter__ = __call__

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)
        raise unsupported(f"{self._name}.{name}", self._instead)
