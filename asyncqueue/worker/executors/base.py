"""What an attempt and an executor need of each other."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any, Protocol

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.errors import InvalidResult
from asyncqueue.stores.contract.records import ClaimedJob


class Caller(Protocol):
    """The attempt that a handler is called for."""

    @property
    def queue(self) -> str: ...

    @property
    def jobs(self) -> Sequence[ClaimedJob]:
        """The jobs whose arguments are being passed: one, or a batch's in the order of its items."""

    async def report_progress(self, progress: bytes, /) -> bool: ...

    def outlived(self, ended: asyncio.Future[Any], /) -> None:
        """The call was cancelled, but its handler runs on until `ended` is done."""


class Executor(Protocol):
    """A place to run a handler: the event loop, a thread or a child process."""

    def call(
        self, caller: Caller, task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        """Return what the handler returns, or raise what it raises. Cancel this to interrupt it."""

    def release(self) -> None:
        """Give the executor back, once, after the attempt's last call."""


class UnstorableResult(InvalidResult):
    """A child process could not encode what its handler returned. No retry would help."""
