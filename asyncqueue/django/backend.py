"""A backend for `django.tasks`, whose tasks and jobs are those of the project's app."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from typing import Any

from django.apps import apps
from django.db import connections
from django.utils import timezone

from asyncqueue import workflows
from asyncqueue.api.app import state_of
from asyncqueue.api.call import spec_of
from asyncqueue.api.task import Enqueuer
from asyncqueue.client import blocking
from asyncqueue.django import project, results
from asyncqueue.django.framework import (
    BaseTaskBackend,
    Task,
    TaskResultDoesNotExist,
    signals,
    task_backends,
)
from asyncqueue.django.handlers import as_enqueued, handler_for, send_failure
from asyncqueue.durable.control.current import DURABLE, refuse_in_workflow
from asyncqueue.errors import ConfigurationError, JobNotFound
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.values.model import JobInfo
from asyncqueue.values.retry import Requeue, Retry

# By name. Django makes a backend for each thread, and they all share the app's tasks.
_tasks: dict[str, Any] = {}
_registering = threading.Lock()


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueTask(Task):
    """What `@task` makes. Its further keywords mean what they do to `@app.task`."""

    retry: Retry | Requeue | None = None
    timeout: Duration | None = None
    keep: Duration | None = None
    keep_failed: Duration | None = None
    isolate: bool | None = None
    max_memory: int | str | None = None


class Backend(BaseTaskBackend):
    """`TASKS = {"default": {"BACKEND": "asyncqueue.django.Backend"}}`"""

    task_class = QueueTask
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def validate_task(self, task: Any) -> None:
        """Django calls this as each task is declared, which is how workers come to know it."""
        super().validate_task(task)
        with _registering:
            if task.module_path not in _tasks:
                self._register(task)

    def register_discovered(self) -> None:
        """Take in the tasks of other backends too, which `using(backend=...)` may send here."""
        for config in apps.get_app_configs():
            module = sys.modules.get(f"{config.name}.tasks")
            for value in list(vars(module).values()) if module else ():
                # `isinstance` would wake lazy objects, such as a module's default storage.
                if issubclass(type(value), Task) and value.module_path not in _tasks:
                    self._register(value)

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if DURABLE.get():
            raise ConfigurationError(
                f"{task.name}.enqueue() in a workflow would add its job again on each replay; "
                f"use `await {task.name}.aenqueue()`, or move it into a step"
            )
        app, result = project.project_app(), self._new_result(task, args, kwargs)
        enqueuer = _enqueuer(task).options(id=result.id)

        def send(tx: object = None) -> None:
            enqueuer.options(tx=tx).enqueue_sync(result.args, result.kwargs)
            results.update(result, enqueued_at=results.enqueued_at(result.id, datetime.now(UTC)))
            signals.task_enqueued.send(type(self), task_result=result)

        transactions = [each for each in connections.all(initialized_only=True) if _is_open(each)]
        if joined := _joinable(transactions):
            send(joined)
        elif awaited := [each for each in transactions if each.in_atomic_block]:
            # Arguments that can't be stored are refused now, while the caller can still roll back.
            state_of(app).producer.check(spec_of(enqueuer.call(result.args, result.kwargs)))
            _after_commits(awaited, send)
        else:
            send()
        return result

    async def aenqueue(self, task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """In a workflow's own code, the job is the workflow's child, and is added only once."""
        if DURABLE.get() is None:
            return await super().aenqueue(task, args, kwargs)
        result = self._new_result(task, args, kwargs)
        job = await _enqueuer(task).enqueue(result.args, result.kwargs)
        results.update(result, id=job.id, enqueued_at=results.local(workflows.now()))
        await _announce(self.alias, job.id)
        return result

    def get_result(self, result_id: str) -> Any:
        refuse_in_workflow("get_result(), unlike `await aget_result()`,")
        return self._result_of(result_id, blocking.run(_find(result_id)))

    async def aget_result(self, result_id: str) -> Any:
        if DURABLE.get() is None:
            return await super().aget_result(result_id)
        return self._result_of(result_id, await _find(result_id))

    def _new_result(self, task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.validate_task(task)
        return results.new_result(task, results.new_id(), *results.as_json([args, kwargs]))

    def _result_of(self, id: str, job: JobInfo | None) -> Any:
        if job is None or job.task not in _tasks:
            raise TaskResultDoesNotExist(id)
        task = as_enqueued(_tasks[job.task], self, job.queue, job.priority)
        if not job.errors and job.run_at > job.enqueued_at:
            task = replace(task, run_after=results.local(job.run_at))
        return results.result_of(task, job)

    def _register(self, task: Any) -> None:
        app = project.project_app()
        own = {field.name: getattr(task, field.name) for field in fields(task)}
        # Every option is given, so that one alias's defaults never reach another's tasks.
        options: dict[str, Any] = {**dict.fromkeys(project.TASK_OPTIONS), "isolate": False}
        for source in (self.options, own):
            options |= {name: source[name] for name in options if source.get(name) is not None}
        if not options["isolate"] and own.get("max_memory") is None:
            options["max_memory"] = None
        handler = handler_for(task, self, app)
        declared = app.task(handler, name=task.module_path, queue=task.queue_name, **options)
        declared.on_failure(task_finished)
        _tasks[task.module_path] = task


@workflows.step(name="django.task_enqueued")
def _announce(alias: str, id: str) -> None:
    """A step, since receivers may have effects and use the ORM, as a workflow's own code can't."""
    backend = task_backends[alias]
    with suppress(TaskResultDoesNotExist):  # it has run and been pruned already
        signals.task_enqueued.send_robust(type(backend), task_result=backend.get_result(id))


def task_finished(job: JobInfo) -> None:
    """The `on_failure` hook of every `django.tasks` task."""
    alias, ours = _tasks[job.task].backend, project.backends()
    backend = task_backends[alias if alias in ours else next(iter(ours))]
    send_failure(backend, backend._result_of(job.id, job), job)


def _enqueuer(task: Any) -> Enqueuer[..., Any]:
    at = task.run_after
    declared = project.project_app().tasks[task.module_path]
    return declared.options(
        queue=task.queue_name,
        priority=int(task.priority),
        at=timezone.make_aware(at) if at and timezone.is_naive(at) else at,
    )


def _is_open(connection: Any) -> bool:
    return connection.in_atomic_block or not (
        connection.connection is None or connection.autocommit
    )


def _joinable(transactions: list[Any]) -> Any:
    """The one open transaction, if it is on the database that holds the jobs."""
    if not transactions:
        return None
    client, alias = state_of(project.project_app()).client, project.store_database()
    testing = sys.modules.get("asyncqueue.testing.clock")
    if testing and isinstance(client.backend, testing.VirtualBackend):
        return transactions[0]  # a TestCase never commits, and a harness takes any connection
    if [each.alias for each in transactions] != [alias]:
        return None
    return transactions[0] if client.target == project.configured_url() else None


def _after_commits(transactions: list[Any], action: Callable[[], None]) -> None:
    """Act once all of them have committed, and so never if one rolls back."""
    waiting = {each.alias for each in transactions}

    def committed(alias: str) -> None:
        waiting.remove(alias)
        if not waiting:
            action()

    for each in transactions:
        each.on_commit(lambda alias=each.alias: committed(alias))


async def _find(id: str) -> JobInfo | None:
    """A result's id doesn't say which queue its job is in, so the likely ones are asked first."""
    try:
        checks.name("a job's id", id)
    except ConfigurationError:
        return None
    app = project.project_app()
    named = state_of(app).queue_names()

    async def look(queues: list[str]) -> JobInfo | None:
        for queue in queues:
            try:
                return await app.queue(queue).job(id).info()
            except JobNotFound:
                continue
        return None

    return await look(named) or await look(
        [queue.name for queue in await app.queues() if queue.name not in named]
    )
