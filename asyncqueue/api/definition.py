"""What the library knows of a task. The `Task` that users hold wraps one of these."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from asyncqueue.api.options import Options
from asyncqueue.api.spec import JobSpec
from asyncqueue.values.codec import Codec
from asyncqueue.values.retry import Requeue, Retry
from asyncqueue.values.sizes import LARGEST


@dataclass(frozen=True, kw_only=True, slots=True)
class BatchPolicy:
    size: int
    wait: float
    """Seconds for which a batch that isn't full waits for more items."""


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkflowPolicy:
    max_history: int
    """Bytes."""


@dataclass(kw_only=True, slots=True, eq=False)
class TaskDefinition:
    name: str
    function: Callable[..., Any]
    is_async: bool
    codec: Codec
    """For a batch task, that of one item and its result."""
    options: Options
    retry: Retry | Requeue
    timeout: float | None = None
    keep: float | None = None
    keep_failed: float | None = None
    isolate: bool = False
    max_memory: int | None = None
    """Bytes."""
    batch: BatchPolicy | None = None
    workflow: WorkflowPolicy | None = None
    given: frozenset[str] = frozenset()
    """The options that its decorator passed. The app's defaults apply to the others."""
    is_hook: bool = False
    """An `on_failure` hook. Its one argument, `job`, is a `JobInfo`; its failure calls no hook."""
    failure_hooks: list[TaskDefinition] = field(default_factory=list)
    """This task's own hooks. The app's apply too."""

    @property
    def queue(self) -> str:
        return self.options.queue

    def spec(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options, limit: int = LARGEST
    ) -> JobSpec:
        payload = self.codec.encode(args, kwargs, limit)
        return JobSpec(self.name, payload, options, self.codec.decode_result)
