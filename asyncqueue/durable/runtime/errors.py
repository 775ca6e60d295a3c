"""What workflows raise."""

from __future__ import annotations

from asyncqueue.errors import AsyncQueueError
from asyncqueue.values.model import AttemptError


class StepFailed(AsyncQueueError):
    """A step has no attempt left. `step` is its name, and `error` its last attempt's error.

    The step's own exception isn't the cause of this one, because a replay wouldn't have it.
    """

    def __init__(self, step: str, error: AttemptError) -> None:
        super().__init__(step, error)
        self.step = step
        self.error = error

    def __str__(self) -> str:
        return f"step {self.step!r} failed: {self.error}"


class Diverged(AsyncQueueError):
    """A replay made a call with other arguments than the recorded one. It fails the job."""

    details = ""
    """Both sets of arguments. They are stored with the job's error, but never logged."""


class WorkflowTooLarge(AsyncQueueError):
    """The history, or one `gather`, is past its limit. It fails the job."""


class MailboxFull(AsyncQueueError):
    """The job has been sent as many signals of this name as it can take."""


class LockLost(Exception):
    """The store refused a write, because this worker no longer holds the job."""
