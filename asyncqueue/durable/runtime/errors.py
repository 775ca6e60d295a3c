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
    """A replay did not make the calls that its history has. It fails the job, and runs nothing.

    `step` is the number of the recorded call. `recorded` and `made` show the two calls with their
    arguments, and so does `details`, which is stored with the job's error but never logged.
    """

    def __init__(
        self,
        step: int,
        recorded: tuple[str, str],
        made: tuple[str, str] | None,
        newer_code: bool = False,
    ) -> None:
        super().__init__()
        self.step = step
        self.recorded = " ".join(recorded).rstrip()
        self.made = " ".join(made).rstrip() if made else "no such call"
        self.newer_code = newer_code
        """The history has a patch that this code never asked about."""
        self._calls = recorded, made

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.step, *self._calls, self.newer_code)

    def __str__(self) -> str:
        (recorded, _), made = self._calls
        if made is None:
            problem = f"{recorded!r}, which is recorded in step {self.step}, was not called"
        elif made[0] == recorded:
            problem = f"{recorded!r} was not called as it is recorded in step {self.step}"
        else:
            problem = f"{made[0]!r} was called where step {self.step} has {recorded!r}"
        return (
            f"{problem}. Put the change behind patched(), or take clocks, randomness and I/O out "
            f"of the workflow's own code, and retry the job; or retry it from step {self.step}"
        )

    @property
    def details(self) -> str:
        return f"recorded: {self.recorded}\nnow:      {self.made}"


class WorkflowTooLarge(AsyncQueueError):
    """The history, or one `gather`, is past its limit. It fails the job."""


class MailboxFull(AsyncQueueError):
    """The job has as many signals of this name as it can take."""
