"""A job as Django's `TaskResult`."""

from __future__ import annotations

import builtins
import json
import re
from datetime import datetime
from typing import Any

from django.conf import settings
from django.utils import timezone

from asyncqueue import errors
from asyncqueue.django.framework import TaskError, TaskResult, TaskResultStatus, normalize_json
from asyncqueue.values.model import AttemptError, JobInfo

_STATUSES = {
    "scheduled": TaskResultStatus.READY,
    "waiting": TaskResultStatus.READY,
    "active": TaskResultStatus.RUNNING,
    "completed": TaskResultStatus.SUCCESSFUL,
    "failed": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}


def as_json(value: Any) -> Any:
    """What Django promises of arguments and results: the value after a trip through JSON."""
    return json.loads(json.dumps(normalize_json(value)))


def new_result(task: Any, id: str, args: Any, kwargs: Any, **known: Any) -> Any:
    """A result that is ready and has no history, except for what is `known`."""
    times = dict.fromkeys(["enqueued_at", "started_at", "finished_at", "last_attempted_at"])
    facts = {"status": TaskResultStatus.READY, "errors": [], "worker_ids": [], **times, **known}
    return TaskResult(task=task, id=id, args=args, kwargs=kwargs, backend=task.backend, **facts)


def update(result: Any, **changes: Any) -> None:
    """Results are frozen for their users. Django's own backends change them in this way."""
    for name, value in changes.items():
        object.__setattr__(result, name, value)


def result_of(task: Any, job: JobInfo) -> Any:
    arguments = job.arguments or {}
    failures = [_task_error(error) for error in job.errors]
    if job.state == "cancelled":
        failures.append(TaskError(exception_class_path=path_of(errors.JobCancelled), traceback=""))
    result = new_result(
        task,
        job.id,
        arguments.get("args", []),
        arguments.get("kwargs", {}),
        status=_STATUSES[job.state],
        enqueued_at=local(job.enqueued_at),
        started_at=local(job.started_at),
        last_attempted_at=local(job.started_at),
        finished_at=local(job.finished_at),
        errors=failures,
        worker_ids=worker_ids(job.attempts, job.worker),
    )
    update(result, _return_value=job.result)
    return result


def worker_ids(attempts: int, holder: str | None = None) -> list[str]:
    """Django counts attempts by this list, and a store remembers only an active job's worker."""
    return [""] * (attempts - 1) + [holder or ""] if attempts else []


def local(moment: datetime | None) -> datetime | None:
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _task_error(error: AttemptError) -> Any:
    """Django wants a class that it can import. A store has its bare name, and its traceback."""
    paths = re.findall(
        rf"^(?:  \| )?([\w.<>]+\.{re.escape(error.type)})(?::|$)", error.traceback, re.M
    )
    bare = getattr(builtins, error.type, None) or getattr(errors, error.type, None)
    path = paths[-1] if paths else path_of(bare if isinstance(bare, type) else errors.JobFailed)
    return TaskError(exception_class_path=path, traceback=error.traceback or str(error))
