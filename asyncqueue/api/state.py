"""What the library knows of an app. The `App` that users hold wraps one of these."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from asyncqueue.api.context import JobContext, Middleware
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.producer import Producer
from asyncqueue.client import Client
from asyncqueue.durable.control.current import WorkflowSettings
from asyncqueue.errors import ConfigurationError
from asyncqueue.values.cron import Cron
from asyncqueue.values.limits import Limits

Observer = Callable[[JobContext, str, float, float], None]
"""Hears how each attempt ended (completed, retried, failed, snoozed, suspended, released, or lost
with its lock), how many seconds it had waited, and how many it ran."""


@dataclass(kw_only=True, slots=True, eq=False)
class AppState:
    client: Client
    producer: Producer
    max_stream: int
    lifespan: object
    """As it was given to `App`."""
    middleware: list[Middleware]
    tasks: dict[str, TaskDefinition] = field(default_factory=dict)
    """Everything that a worker can run, hooks included."""
    task_defaults: dict[str, Any] = field(default_factory=dict)
    """Values for the options that a task's decorator leaves out, as in Django's settings."""
    crons: dict[str, tuple[Cron, TaskDefinition]] = field(default_factory=dict)
    failure_hooks: list[TaskDefinition] = field(default_factory=list)
    limits: dict[str, Limits] = field(default_factory=dict)
    queues: list[str] = field(default_factory=list)
    """Queues that workers serve by default, though no task or limit names them."""
    worker_loops: list[asyncio.AbstractEventLoop] = field(default_factory=list)
    """The event loop of each worker of this app that is running in this process."""
    observers: list[Observer] = field(default_factory=list)
    overrides: dict[Callable[..., Any], Callable[..., Any]] = field(default_factory=dict)
    """Dependencies that a `Harness` has replaced."""
    workflows: WorkflowSettings = field(default_factory=WorkflowSettings)
    loader: Callable[[], Any] | None = None
    """A picklable function that gives this app in a new process, where no module holds it."""

    def register(self, task: TaskDefinition) -> None:
        self.tasks[task.name] = task
        task.failure_hooks = [self.register_hook(hook) for hook in task.failure_hooks]

    def register_hook(self, hook: TaskDefinition) -> TaskDefinition:
        """Returns the hook's one definition, since a function may be the hook of several tasks."""
        known = self.tasks.setdefault(hook.name, hook)
        if known.function != hook.function:
            raise ConfigurationError(f"two hooks are named {hook.name!r}; rename one function")
        return known

    def queue_names(self) -> list[str]:
        """The queues that a worker serves by default."""
        tasks = (task.queue for task in self.tasks.values() if not task.is_hook)
        return list(dict.fromkeys([*tasks, *self.limits, *self.queues]))


@dataclass(slots=True)
class Membership:
    """The app that a task belongs to. A task and the handles made from it share one of these, since
    a `TaskSet`'s tasks may be used before an app includes them."""

    task: str
    app: AppState | None = None

    def require(self) -> AppState:
        if self.app is None:
            raise ConfigurationError(
                f"task {self.task!r} belongs to no app yet; call app.include() with its TaskSet"
            )
        return self.app
