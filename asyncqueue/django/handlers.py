"""A `django.tasks` task as a handler that a worker runs, with Django's context and signals.

A handler can't know that its job has failed for good: it may time out, be killed, or never start.
So a failure's `task_finished` is sent by an `on_failure` hook, once the store has the outcome.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from django.utils import timezone

from asyncqueue import logs
from asyncqueue.api.app import App, state_of
from asyncqueue.api.context import current_job, running_job
from asyncqueue.api.dependencies import injector_for
from asyncqueue.api.handlers import prepare
from asyncqueue.client import blocking
from asyncqueue.django import project, results
from asyncqueue.django.framework import TaskContext, TaskResultStatus, signals
from asyncqueue.errors import InvalidResult, JobFailed
from asyncqueue.values.model import JobInfo
from asyncqueue.worker import outcomes

_DJANGOS_LOGGERS = ("django.tasks", "django_tasks")


def handler_for(task: Any, backend: Any, app: App) -> Callable[..., Any]:
    """Its two parameters are a job's payload. Nothing changes their defaults."""

    def plain(args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006
        attempt = _Attempt(task, backend, app, args, kwargs)
        if attempt.shows_errors:
            blocking.run(attempt.read_errors())
        signals.task_started.send(**attempt.signal)
        value = attempt.succeed(attempt.call())
        if not attempt.job.interrupted:  # a thread runs on after a timeout or a cancel
            signals.task_finished.send_robust(**attempt.signal)
        return value

    async def awaited(args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006
        attempt = _Attempt(task, backend, app, args, kwargs)
        if attempt.shows_errors:
            await attempt.read_errors()
        await signals.task_started.asend(**attempt.signal)
        value = attempt.succeed(await attempt.call())
        if running_job(attempt.job).interruption != "lost":
            await signals.task_finished.asend_robust(**attempt.signal)
        return value

    handler = awaited if inspect.iscoroutinefunction(task.func) else plain
    for name in ("__module__", "__name__", "__qualname__"):
        setattr(handler, name, getattr(task.func, name))
    return handler


def send_failure(backend: Any, result: Any, job: JobInfo) -> None:
    """Django's own receiver logs the exception that is being handled, so one is raised for it."""
    failure = JobFailed(str(job.error or "the job failed"), job.error)
    if job.error and job.error.traceback:
        failure.add_note(job.error.traceback.rstrip())
    try:
        raise failure
    except JobFailed:
        logs.drop_variables(failure)
        with logs.reported_already(_DJANGOS_LOGGERS):
            signals.task_finished.send_robust(type(backend), task_result=result)


class _Attempt:
    """The running job's `TaskResult`."""

    def __init__(
        self, task: Any, backend: Any, app: App, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        self._app = app
        self.job = job = current_job()
        enqueued_at = results.enqueued_at(job.id, job.enqueued_at)
        now = max(timezone.now(), enqueued_at)
        self._result = results.new_result(
            as_enqueued(task, backend, job.queue, job.priority),
            job.id,
            args,
            kwargs,
            status=TaskResultStatus.RUNNING,
            enqueued_at=enqueued_at,
            started_at=now,
            last_attempted_at=now,
            worker_ids=results.worker_ids(job.attempt),
        )
        self.signal = {"sender": type(backend), "task_result": self._result}
        self.shows_errors = task.takes_context and job.attempt > 1

    async def read_errors(self) -> None:
        info = await self._app.queue(self.job.queue).job(self.job.id).info()
        results.update(self._result, errors=results.errors_of(info))

    def call(self) -> Any:
        result, task = self._result, self._result.task
        context = [TaskContext(task_result=result)] if task.takes_context else []
        function, overrides = task.func, state_of(self._app).overrides
        if injector_for(function, overrides):  # its dependencies must share the ORM's thread
            function = prepare(function, overrides)
        return function(*context, *result.args, **result.kwargs)

    def succeed(self, returned: Any) -> Any:
        """Refuses now what the worker would refuse later, after the success had been announced."""
        state = state_of(self._app)
        try:
            value = results.as_json(returned)
            state.tasks[self.job.task].codec.encode_result(value, state.producer.max_payload)
        except (TypeError, ValueError, RecursionError) as error:
            raise _UnfitResult(error) from None
        now = max(timezone.now(), self._result.started_at)
        status = TaskResultStatus.SUCCESSFUL
        results.update(self._result, status=status, finished_at=now, _return_value=value)
        return value


class _UnfitResult(InvalidResult):
    """Running the task again would repeat its effects, and return the same. What is stored is the
    error that Django raised, as with its own backends."""

    final = True

    def __init__(self, error: Exception) -> None:
        super().__init__(f"the task's result can't be stored ({error})")
        self.stored_failure = outcomes.describe(error)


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
