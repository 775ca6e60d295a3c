"""Running a task's function once, with Celery's hooks and signals in Celery's order."""

from __future__ import annotations

import inspect
import logging
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from inspect import Parameter
from typing import Any

from asyncqueue.celery import signals, states
from asyncqueue.celery.canvas import signature
from asyncqueue.celery.current import CeleryApp
from asyncqueue.celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded
from asyncqueue.celery.request import RUN, Context, Run
from asyncqueue.celery.serialization import pack

_log = logging.getLogger("celery.app.trace")


class ExceptionInfo:
    """The `einfo` of hooks and signals."""

    def __init__(self, error: BaseException) -> None:
        self.type, self.exception, self.tb = type(error), error, error.__traceback__
        self.exc_info = self.type, error, self.tb

    @property
    def traceback(self) -> str:
        return "".join(traceback.format_exception(self.exception))

    def __str__(self) -> str:
        return self.traceback


def execute(run: Run, *, throw: bool = False) -> tuple[str, Any]:
    """Returns the state, and the value or the exception. A worker's value comes packed."""
    task, request = run.task, run.request
    id, args, kwargs = request.id, request.args or [], request.kwargs or {}
    token = RUN.set(run)
    state: str | None = None
    value = einfo = None
    try:
        signals.task_prerun.send(task, task_id=id, task=task, args=args, kwargs=kwargs)
        try:
            task.before_start(id, args, kwargs)
            limit = None if request.is_eager else task.soft_time_limit
            try:
                with _soft_limit(limit) if limit else nullcontext():
                    value = task(*args, **kwargs)
            finally:
                run.ended = True
            returned = value if request.is_eager else pack(value)
        except (Ignore, Reject) as error:
            state = states.IGNORED if isinstance(error, Ignore) else states.REJECTED
            return state, error
        except Retry as error:
            if throw:
                raise
            state, value, einfo = states.RETRY, error, ExceptionInfo(error)
            with _logged():
                task.on_retry(error.exc, id, args, kwargs, einfo)
                signals.task_retry.send(task, request=request, reason=error, einfo=einfo)
            return state, error
        except Exception as error:
            if throw:
                raise
            state, value, returned, einfo = states.FAILURE, error, error, ExceptionInfo(error)
            report_failure(task, request, error)
        else:
            state = states.SUCCESS
            with _logged():
                task.on_success(value, id, args, kwargs)
                signals.task_success.send(task, result=value)
        with _logged():
            task.after_return(state, value, id, args, kwargs, einfo)
        return state, returned
    finally:
        signals.task_postrun.send(
            task, task_id=id, task=task, args=args, kwargs=kwargs, retval=value, state=state
        )
        RUN.reset(token)


def report_failure(task: Any, request: Context, error: BaseException) -> None:
    einfo, id, args, kwargs = ExceptionInfo(error), request.id, request.args, request.kwargs
    call_errbacks(task.app, request, error)
    with _logged():
        if not isinstance(error, Reject):  # Celery sends the signal for it, and calls no hook
            task.on_failure(error, id, args, kwargs, einfo)
        details = {"args": args, "kwargs": kwargs, "traceback": einfo.tb, "einfo": einfo}
        signals.task_failure.send(task, task_id=id, exception=error, **details)


def call_errbacks(app: CeleryApp, request: Context, error: BaseException) -> None:
    """An unbound errback with several parameters is called here. Any other is sent the id."""
    for each in request.errbacks or ():
        errback = signature(each, app=app)
        task = app.tasks.get(errback.task)
        with _logged():
            if task is not None and _takes_exception(task.function):
                errback(request, error, ExceptionInfo(error).traceback)
            elif request.is_eager:
                errback.apply([request.id])
            else:
                errback.apply_async([request.id])


def signature_of(function: Any) -> inspect.Signature:
    """The outermost decorator's, as in Celery. Its annotations may name what doesn't exist."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING)
    return inspect.signature(function, follow_wrapped=False)


def _takes_exception(function: Any) -> bool:
    parameters = signature_of(function).parameters.values()
    kinds = [each.kind for each in parameters if each.kind <= Parameter.VAR_POSITIONAL]
    return not inspect.ismethod(function) and (Parameter.VAR_POSITIONAL in kinds or len(kinds) > 1)


@contextmanager
def _logged() -> Iterator[None]:
    """A hook's error doesn't change how its task ended."""
    try:
        yield
    except Exception:
        _log.exception("a task's hook or errback failed")


@contextmanager
def _soft_limit(seconds: float) -> Iterator[None]:
    """A signal interrupts even a blocking call. SIGALRM is left to the task's own code."""
    main = threading.main_thread()
    if threading.current_thread() is not main:  # Django's test runner has no child processes
        yield
        return
    armed = True

    def interrupt(*_: object) -> None:
        if armed:
            raise SoftTimeLimitExceeded

    previous = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (main.ident, signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        armed = False
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR1, previous)
