"""A job as Django's `TaskResult`."""

from __future__ import annotations

import builtins
import json
import re
import secrets
import time
from datetime import datetime
from typing import Any
from uuid import UUID

from django.conf import settings
from django.utils import timezone

from asyncqueue import errors
from asyncqueue.django.framework import TaskError, TaskResult, TaskResultStatus, normalize_json
from asyncqueue.values import checks
from asyncqueue.values.model import AttemptError, JobInfo

_STATUSES = {
    "scheduled": TaskResultStatus.READY,
    "waiting": TaskResultStatus.READY,
    "active": TaskResultStatus.RUNNING,
    "completed": TaskResultStatus.SUCCESSFUL,
    "failed": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}
_UUID7 = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}")


def new_id() -> str:
    """A version 7 UUID, which starts with the time. The result that `enqueue` returns and one that
    is fetched later both read `enqueued_at` from it, so they agree without asking the store."""
    millis, version, variant = time.time_ns() // 1_000_000, 7, 2
    bits = millis << 80 | version << 76 | secrets.randbits(12) << 64 | variant << 62
    return str(UUID(int=bits | secrets.randbits(62)))


def enqueued_at(id: str, stored: datetime) -> datetime:
    """`stored` is the store's own time, for a job with another kind of id."""
    if (match := _UUID7.fullmatch(id)) and (millis := int(match[1] + match[2], 16)) < 2**46:
        return local(checks.to_datetime(millis))
    return local(stored)


def as_json(value: Any) -> Any:
    """What Django promises of arguments and results: the value after a trip through JSON."""
    try:
        return json.loads(json.dumps(normalize_json(value)))
    except ValueError as error:
        if not isinstance(error.__context__, UnicodeDecodeError):
            raise
    raise ValueError("Unsupported value: bytes that aren't UTF-8")  # Django's message shows them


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
    enqueued = enqueued_at(job.id, job.enqueued_at)
    # The producer's clock may be ahead of the store's.
    started, finished = (
        at and max(local(at), enqueued) for at in (job.started_at, job.finished_at)
    )
    result = new_result(
        task,
        job.id,
        arguments.get("args", []),
        arguments.get("kwargs", {}),
        status=_STATUSES[job.state],
        enqueued_at=enqueued,
        started_at=started,
        last_attempted_at=started,
        finished_at=finished,
        errors=errors_of(job),
        worker_ids=worker_ids(job.attempts, job.worker),
    )
    update(result, _return_value=job.result)
    return result


def errors_of(job: JobInfo) -> list[Any]:
    failures = [_task_error(error) for error in job.errors]
    if job.state == "cancelled":
        failures.append(TaskError(exception_class_path=_path_of(errors.JobCancelled), traceback=""))
    return failures


def worker_ids(attempts: int, holder: str | None = None) -> list[str]:
    """Django counts attempts by this list, and a store remembers only an active job's worker."""
    return [""] * (attempts - 1) + [holder or ""] if attempts else []


def local(moment: datetime) -> datetime:
    return moment if settings.USE_TZ else timezone.make_naive(moment)


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _task_error(error: AttemptError) -> Any:
    """Django wants a class that it can import. A store has its bare name, and its traceback."""
    paths = re.findall(
        rf"^(?:  \| )?([\w.<>]+\.{re.escape(error.type)})(?::|$)", error.traceback, re.M
    )
    bare = getattr(builtins, error.type, None) or getattr(errors, error.type, None)
    path = paths[-1] if paths else _path_of(bare if isinstance(bare, type) else errors.JobFailed)
    return TaskError(exception_class_path=path, traceback=error.traceback or str(error))
