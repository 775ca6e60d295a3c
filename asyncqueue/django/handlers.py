"""A `django.tasks` task as a handler that a worker runs, with Django's context and signals."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from django.utils import timezone

from asyncqueue.api.context import CURRENT
from asyncqueue.api.dependencies import Overrides, inject
from asyncqueue.api.state import AppState
from asyncqueue.django import project, results
from asyncqueue.django.framework import TaskContext, TaskError, TaskResultStatus, signals
from asyncqueue.errors import InvalidResult
from asyncqueue.worker import outcomes


def handler_for(task: Any, backend: Any, app: AppState) -> Callable[..., Any]:
    """Its two parameters are a job's payload. Nothing changes their defaults."""

    def plain(args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006
        attempt = _Attempt(task, backend, args, kwargs)
        signals.task_started.send(**attempt.signal)
        try:
            value = attempt.succeed(attempt.call(app.overrides))
        except Exception as error:
            if attempt.fail(error):
                signals.task_finished.send_robust(**attempt.signal)
            raise
        signals.task_finished.send_robust(**attempt.signal)
        return value

    async def awaited(args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006
        attempt = _Attempt(task, backend, args, kwargs)
        await signals.task_started.asend(**attempt.signal)
        try:
            value = attempt.succeed(await attempt.call(app.overrides))
        except Exception as error:
            if attempt.fail(error):
                await signals.task_finished.asend_robust(**attempt.signal)
            raise
        await signals.task_finished.asend_robust(**attempt.signal)
        return value

    handler = awaited if inspect.iscoroutinefunction(task.func) else plain
    for name in ("__module__", "__name__", "__qualname__"):
        setattr(handler, name, getattr(task.func, name))
    return handler


class _Attempt:
    """The running job's `TaskResult`, kept without asking the store."""

    def __init__(self, task: Any, backend: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._running = CURRENT.get()
        job, now = self._running.handle, timezone.now()
        self._result = results.new_result(
            as_enqueued(task, backend, job.queue, job.priority),
            job.id,
            args,
            kwargs,
            status=TaskResultStatus.RUNNING,
            enqueued_at=results.local(job.enqueued_at),
            started_at=now,
            last_attempted_at=now,
            worker_ids=results.worker_ids(job.attempt),
        )
        self.signal = {"sender": type(backend), "task_result": self._result}

    def call(self, overrides: Overrides) -> Any:
        result, task = self._result, self._result.task
        context = [TaskContext(task_result=result)] if task.takes_context else []
        return inject(task.func, overrides)(*context, *result.args, **result.kwargs)

    def succeed(self, returned: Any) -> Any:
        try:
            value = results.as_json(returned)
        except (TypeError, ValueError, RecursionError) as error:
            raise _UnfitResult(self._result.task.module_path, error) from None
        status = TaskResultStatus.SUCCESSFUL
        results.update(self._result, status=status, finished_at=timezone.now(), _return_value=value)
        return value

    def fail(self, error: Exception) -> bool:
        """Returns whether that is the end of the job, and not only of this attempt."""
        job = self._running
        assert job.task is not None
        outcome = outcomes.raised(job.claimed, job.token, job.task, error)
        if outcome.verdict != "fail" or outcome.error is None:
            return False
        path = results.path_of(type(error))
        self._result.errors.append(
            TaskError(exception_class_path=path, traceback=outcome.error.traceback)
        )
        results.update(self._result, status=TaskResultStatus.FAILED, finished_at=timezone.now())
        return True


class _UnfitResult(InvalidResult):
    """Running the task again would repeat its effects, and return the same."""

    final = True

    def __init__(self, task: str, error: Exception) -> None:
        super().__init__(f"{task}(): what it returned can't be encoded as JSON ({error})")
        self.stored_failure = outcomes.describe(InvalidResult(*self.args), trace=False)


def as_enqueued(task: Any, backend: Any, queue: str, priority: int) -> Any:
    """The task with one job's options."""
    if task.backend not in project.backends():
        task = replace(task, backend=backend.alias, queue_name=_allowed(backend, queue))
    if (queue, priority) == (task.queue_name, task.priority):
        return task
    return replace(task, queue_name=_allowed(task.get_backend(), queue), priority=priority)


def _allowed(backend: Any, queue: str) -> str:
    """A job may have been moved to a queue that TASKS doesn't list, and a task can't name one."""
    return queue if not backend.queues or queue in backend.queues else min(backend.queues)
