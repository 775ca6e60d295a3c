"""What the library raises, and what a handler raises to steer its job."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from asyncqueue.values.model import AttemptError


class AsyncQueueError(Exception):
    """The base of every error that asyncqueue raises."""


class ConfigurationError(AsyncQueueError, ValueError):
    """A URL, an option or a declaration is wrong. Trying again won't help."""


class InvalidArguments(AsyncQueueError, ValueError):
    """A job's arguments don't fit its task, or can't be stored faithfully."""


class PayloadTooLarge(InvalidArguments):
    """A job's arguments encode to more than the app's `max_payload`."""


class InvalidResult(AsyncQueueError, ValueError):
    """A result can't be stored faithfully, or no longer fits its task's return type."""


class StoreError(AsyncQueueError):
    """The store could not do what was asked."""


class StoreUnavailable(StoreError):
    """The store did not answer in time. The request may or may not have taken effect."""


class StoreFull(StoreError):
    """The store has no room. The refused batch left nothing behind."""


class StoreAccessDenied(StoreError):
    """The store refused the credentials, or they lack a right that asyncqueue needs."""


class IncompatibleStore(StoreError):
    """The store's format is one that this release can't use."""


class IdConflict(AsyncQueueError, ValueError):
    """The id of a new job belongs to a job of another task."""


class LockLost(AsyncQueueError):
    """The store refused a write, because this attempt no longer holds its job's lock."""


class StreamFull(AsyncQueueError):
    """A write would take a job's streams past the app's `max_stream`."""


class InvalidCursor(AsyncQueueError, ValueError):
    """The text is no cursor, or it belongs to another stream or another job."""


class StreamTrimmed(AsyncQueueError, LookupError):
    """A stream with `keep_last` has dropped items that the reader has not had."""


class JobNotFound(AsyncQueueError, LookupError):
    """No such job: it never existed, was deleted, or outlived its retention."""


class JobFailed(AsyncQueueError):
    """The awaited job ended in `failed`. `error` is its last attempt's error."""

    def __init__(self, message: str, error: AttemptError | None = None) -> None:
        super().__init__(message)
        self.error = error


class JobCancelled(AsyncQueueError):
    """The awaited job was cancelled."""


class ResultTimeout(AsyncQueueError, TimeoutError):
    """The awaited job did not finish in time. The job itself is not affected."""


class NoCurrentJob(AsyncQueueError, LookupError):
    """`current_job()` was called outside a running job."""


class ProcessDied(AsyncQueueError):
    """The child process that ran an isolated attempt exited or was killed."""


class MemoryLimitExceeded(ProcessDied):
    """An isolated attempt used more than its `max_memory`."""


class Fail(AsyncQueueError):
    """Raise in a handler to dead-letter the job now, whatever attempts remain."""


class Snooze(AsyncQueueError):
    """Raise in a handler to run the job again after `delay`, at no cost in attempts.

    With `scope`, nothing else starts in the job's group, or in its queue, until then.
    """

    scope: Literal["group", "queue"] | None = None

    def __init__(
        self, delay: float | timedelta, *, scope: Literal["group", "queue"] | None = None
    ) -> None:
        if scope not in (None, "group", "queue"):
            raise ConfigurationError(f"a snooze's scope is 'group' or 'queue', got {scope!r}")
        super().__init__(delay)
        self.delay = delay
        self.scope = scope


def missing_extra(feature: str, extra: str) -> ConfigurationError:
    """The error for a feature whose optional dependencies aren't installed."""
    return ConfigurationError(
        f"{feature} needs the '{extra}' extra; "
        f'in a clone of asyncqueue, run: pip install ".[{extra}]"'
    )
