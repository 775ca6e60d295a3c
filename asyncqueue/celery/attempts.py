"""A Celery task as a job's handler: what each attempt does, in the process that runs it."""

from __future__ import annotations

import os
import socket
from datetime import UTC, datetime
from typing import Any

from asyncqueue import JobContext, JobInfo, Snooze, current_job, run_sync
from asyncqueue.celery import jobs, signals, states
from asyncqueue.celery.exceptions import Reject, Retry, WorkerLostError
from asyncqueue.celery.execution import execute, report_failure
from asyncqueue.celery.outcomes import LOCK_EXPIRED, Outcome, annotate, last_retry, note_of
from asyncqueue.celery.request import Context, Run
from asyncqueue.celery.sending import moment, uuid
from asyncqueue.celery.serialization import unpack
from asyncqueue.celery.task import Task

HOSTNAME = f"celery@{socket.gethostname()}"


class Retrying(Exception):
    """Ends an attempt whose task called `retry()`. It is the only error that is retried."""

    delay: float = 0


def make_request(task: str, id: str, queue: str, message: dict[str, Any]) -> Context:
    fields = unpack(message.get("request") or {})
    delivery = {"exchange": "", "routing_key": queue, "priority": fields.pop("priority", 0)}
    request = Context(fields.get("headers"), **fields)
    request.id = request.correlation_id = id
    request.task, request.root_id = task, request.root_id or id
    request.args, request.kwargs = unpack(message.get("args")), unpack(message.get("kwargs"))
    request.delivery_info, request.hostname, request.called_directly = delivery, HOSTNAME, False
    return request


def attempt(task: Task[..., Any], message: dict[str, Any]) -> Any:
    """Returns the job's result, or raises its error."""
    job = current_job()
    request = make_request(task.name, job.id, job.queue, message)
    request.timelimit = [task.time_limit, task.soft_time_limit]
    hidden = request.ignore_result = request.ignore_result or task.ignore_result
    if job.attempt > 1:
        crashed = _resume(task, job, request)
        if crashed and not task.acks_late:
            lost = WorkerLostError("the worker died, and this task has no acks_late")
            report_failure(task, request, lost)
            annotate(lost, lost, hidden=hidden)
            raise lost
    if reason := _revocation(task, job, request):
        expired = reason == "expired"
        signals.task_revoked.send(
            task, request=request, terminated=False, signum=None, expired=expired
        )
        return Outcome.revoked(reason).as_result()
    run = Run(task, request)
    if task.track_started and not hidden:
        run.reported = Outcome(states.STARTED, {"pid": os.getpid(), "hostname": HOSTNAME})
        run.reported.report()
    state, value = execute(run)
    if run.retry is not None:
        raise _retrying(run, run.retry, job, message) from run.retry.exc
    if state == states.SUCCESS:
        return Outcome(state, value, hidden=hidden).as_result()
    if isinstance(value, Reject) and not value.requeue:
        state = states.FAILURE
        report_failure(task, request, value)
    if state == states.FAILURE:
        annotate(value, value, hidden=hidden)
        raise value
    if isinstance(value, Reject) and task.acks_late:
        raise Snooze(0)
    # A canvas goes no further, even if the task has reported SUCCESS.
    return (run.reported or Outcome()).as_result(stopped=True)


def _resume(task: Task[..., Any], job: JobContext, request: Context) -> bool:
    """Take up what the last `retry()` left. True if a worker has died with the job since."""
    queue = task.app.asyncqueue.queue(job.queue)
    errors = run_sync(queue.job(job.id).info()).errors
    retry = last_retry(errors, job.attempt - 1)
    since = errors[errors.index(retry) :] if retry else errors
    note = (retry and note_of(retry)) or {"retries": request.retries, "arguments": None}
    request.retries = note["retries"]
    if note["arguments"]:
        stored = run_sync(queue.job(note["arguments"]).info()).arguments or {}
        request.args, request.kwargs = unpack(stored["arguments"])
    return any(error.type == LOCK_EXPIRED for error in since)


def _revocation(task: Task[..., Any], job: JobContext, request: Context) -> str | None:
    if request.expires and moment(request.expires) < datetime.now(UTC):
        return "expired"
    if job.attempt > 1:
        native = task.app.asyncqueue
        if run_sync(jobs.find_in(native, jobs.revocation_id(job.id), job.queue)):
            return "revoked"
    return None


def _retrying(run: Run, retry: Retry, job: JobContext, message: dict[str, Any]) -> Retrying:
    error, when, request = Retrying(str(retry)), retry.when or 0, run.request
    if isinstance(when, datetime):
        when = (moment(when) - datetime.now(UTC)).total_seconds()
    error.delay = max(0, when)
    note_id, arguments = None, run.retry_arguments
    if arguments != [message["args"], message["kwargs"]]:
        # Errors are logged, so arguments go in a note, which is kept for longer than the delay.
        native, note_id = run.task.app.asyncqueue, uuid()
        note = jobs.note(native, note_id, job.queue, delay=error.delay, arguments=arguments)
        native.enqueue_many_sync([note])
    facts = {"retries": request.retries + 1, "arguments": note_id}
    annotate(error, retry.exc or retry, hidden=request.ignore_result, **facts)
    return error


def report_death(task: Task[..., Any], job: JobInfo) -> None:
    """Tell the hooks of a failure that the task's own process could not: it died, or was killed."""
    if job.error is None or note_of(job.error) is None:
        request = make_request(task.name, job.id, job.queue, job.arguments or {})
        report_failure(task, request, Outcome.of_error(job.error).value)
