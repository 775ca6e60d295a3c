"""What a running workflow needs from the worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.state import AppState
from asyncqueue.stores.contract.journal import Append
from asyncqueue.stores.contract.records import ClaimedJob, Outcome, Suspension

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Host(Protocol):
    app: AppState
    task: TaskDefinition
    queue: str
    claimed: ClaimedJob
    token: str
    now: int
    """The store's time at the claim."""
    timeout: float | None

    @property
    def lock_lost(self) -> bool: ...

    def start_step(
        self,
        step: TaskDefinition,
        attempt: int,
        arguments: Arguments,
        completion: Callable[[bytes], Append],
        on_end: Callable[[Outcome | None], None],
    ) -> Callable[[], None]:
        """Start an attempt at a step, in a copy of the current context. Call the result to stop it.

        Given the step's encoded result, `completion` makes the entry that completes the step from
        within its own transaction.

        `on_end` is called later, once the step's code has ended, with the outcome that a job would
        have had; or with None if the step was stopped and did not complete.
        """

    def suspend(self, suspension: Suspension) -> None:
        """Cancel the attempt, and then suspend the job."""

    def cancelled(self) -> None:
        """Cancel the attempt, and then end the job as cancelled."""

    def hand_back(self, error: Exception) -> None:
        """Cancel the attempt, and leave the job to a worker with newer code, as for an unknown
        task. If none takes it in time, this error fails the job."""

    def lose_lock(self) -> None:
        """Cancel the attempt, and settle nothing."""

    def progressed(self) -> None:
        """Something new has been recorded, so earlier crashes no longer count."""

    def make_final(self, error: BaseException) -> None:
        """This error fails the job, whatever attempts are left."""

    def final_error(self, error: BaseException) -> str | None:
        """The type that is stored for this error if it fails the job; None if a retry follows."""
