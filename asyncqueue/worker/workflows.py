"""Where the worker meets workflows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from asyncqueue.api.definition import TaskDefinition

if TYPE_CHECKING:
    from asyncqueue.worker.attempt import Attempt
    from asyncqueue.worker.context import WorkerContext


async def run_workflow(
    attempt: Attempt, task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    raise NotImplementedError


async def deliver_outbox(context: WorkerContext, queue: str) -> None:
    raise NotImplementedError
