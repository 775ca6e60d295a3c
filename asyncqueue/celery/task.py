"""`Task`, the base class of every task."""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Generic, ParamSpec, TypeVar, cast

from asyncqueue.celery import plans, states
from asyncqueue.celery.canvas import Args, Kwargs, Signature, chunks, signature
from asyncqueue.celery.current import CeleryApp
from asyncqueue.celery.exceptions import (
    Ignore,
    MaxRetriesExceededError,
    Retry,
    refused_member,
    unsupported,
)
from asyncqueue.celery.execution import ExceptionInfo, execute, signature_of
from asyncqueue.celery.outcomes import Outcome
from asyncqueue.celery.request import RUN, Context, Run, run_of
from asyncqueue.celery.result import AsyncResult, EagerResult
from asyncqueue.celery.sending import check_options, listed, uuid
from asyncqueue.celery.serialization import pack, pack_exception, unpack

P = ParamSpec("P")
R = TypeVar("R")

_REFUSED: dict[str, tuple[object, str]] = {
    "serializer": ("json", "pass ids and JSON data, since nothing is ever unpickled"),
    "exchange": (None, "use queue="),
    "routing_key": (None, "use queue="),
    "pydantic": (False, "use a native task, which takes models"),
    "Request": (None, "use on_failure, or the signals"),
    "Strategy": (None, "use @app.asyncqueue.batch for batches"),
    "acks_on_failure_or_timeout": (True, "use autoretry_for"),
    "acks_on_failure": (True, "use autoretry_for"),
    "acks_on_timeout": (True, "use autoretry_for"),
    "store_errors_even_if_ignored": (False, "read the failed job, which is always kept"),
    "retry_on_worker_lost": (False, "use acks_late with reject_on_worker_lost"),
}
"""Options of a task, each with the value that changes nothing, and what to do about any other."""


def check_task(name: str, options: Mapping[str, Any], function: object) -> None:
    for option, (harmless, instead) in _REFUSED.items():
        if options.get(option) not in (None, harmless):
            raise unsupported(f"{option}= on the task {name}", instead)
    if inspect.iscoroutinefunction(function):
        raise unsupported(f"the `async def` task {name}", "declare it with @app.asyncqueue.task")


def _check_retry(unknown: Iterable[str]) -> None:
    for name in unknown:
        raise unsupported(f"{name}= in a retry", "it is the same job, so send a new task instead")


class _Setting:
    """An option that is the app's setting, unless the task or its base class gives it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, task: Task[..., Any] | None, owner: type) -> Any:
        return None if task is None else task.app.conf[self._name]


class Task(Generic[P, R]):
    """A task has one instance in each process. Its options are its attributes."""

    name: str
    app: CeleryApp
    run: Callable[P, R]
    function: Callable[..., Any]
    """`run`, without its automatic retries."""

    queue: str | None = None
    expires: float | datetime | None = None
    typing = True
    throws: Sequence[type[BaseException]] = ()
    max_retries: int | None = 3
    default_retry_delay: float = 180
    autoretry_for: Sequence[type[BaseException]] = ()
    dont_autoretry_for: Sequence[type[BaseException]] = ()
    retry_kwargs: Mapping[str, Any] = {}
    retry_backoff: float = False
    retry_backoff_max: float = 600
    retry_jitter = True
    priority: Any = _Setting("task_default_priority")
    acks_late: Any = _Setting("task_acks_late")
    reject_on_worker_lost: Any = _Setting("task_reject_on_worker_lost")
    ignore_result: Any = _Setting("task_ignore_result")
    track_started: Any = _Setting("task_track_started")
    rate_limit: Any = _Setting("task_default_rate_limit")
    time_limit: Any = _Setting("task_time_limit")
    soft_time_limit: Any = _Setting("task_soft_time_limit")

    MaxRetriesExceededError = MaxRetriesExceededError
    chunks = map = starmap = chunks
    replace = add_to_chord = refused_member(
        "replace() and add_to_chord()", "write the canvas as a native workflow"
    )
    send_event = refused_member("send_event()", "use update_state()")
    backend = refused_member("backend", "use AsyncResult")

    def __repr__(self) -> str:
        return f"<@task: {self.name}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        outer = RUN.get()
        if outer is not None and outer.task is self and not outer.entered:
            outer.entered = True
            return cast(R, self.run(*args, **kwargs))
        token = RUN.set(Run(self, Context(args=args, kwargs=kwargs), outer, entered=True))
        try:
            return self.run(*args, **kwargs)
        finally:
            RUN.reset(token)

    def bind(self, app: CeleryApp) -> None:
        self.app, self.function = app, self.run
        check_task(self.name, {name: getattr(self, name, None) for name in _REFUSED}, self.run)
        _check_retry(
            self.retry_kwargs.keys() - {"args", "kwargs", "eta", "countdown", "max_retries"}
        )
        self._parameters = signature_of(self.run)
        if self.autoretry_for:
            self.run = functools.wraps(self.function)(functools.partial(self._run_with_retries))

    @property
    def request(self) -> Context:
        return run.request if (run := run_of(self)) else Context()

    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None: ...

    def on_success(self, retval: Any, task_id: str, args: Any, kwargs: Any) -> None: ...

    def on_retry(self, exc: Any, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None: ...

    def on_failure(self, exc: Any, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None: ...

    def after_return(
        self, status: str, retval: Any, task_id: str, args: Any, kwargs: Any, einfo: Any
    ) -> None: ...

    def s(self, /, *args: Any, **kwargs: Any) -> Signature:
        return Signature(self, args, kwargs)

    def si(self, /, *args: Any, **kwargs: Any) -> Signature:
        return Signature(self, args, kwargs, immutable=True)

    def signature(self, args: Args = None, *more: Any, **options: Any) -> Signature:
        return Signature(self, args, *more, **options)

    subtask = signature

    def delay(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncResult[R]:
        return self.apply_async(args, kwargs)

    def delay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """`delay`, once Django's current transaction commits."""
        self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(self, *args: Any, **options: Any) -> None:
        from django.db import transaction

        transaction.on_commit(functools.partial(self.apply_async, *args, **options))

    def apply_async(
        self, args: Args = None, kwargs: Kwargs = None, task_id: str | None = None, **options: Any
    ) -> AsyncResult[R]:
        if not isinstance(args, list | tuple | None) or not isinstance(kwargs, dict | None):
            raise TypeError(f"{self.name}: args must be a list or a tuple, and kwargs a dict")
        if self.typing:
            try:
                self._parameters.bind(*args or (), **kwargs or {})
            except TypeError as error:
                raise TypeError(f"{self.name}(): {error}") from None
        if self.app.conf.task_always_eager:
            return self.apply(*unpack(pack([args, kwargs])), task_id=task_id, **options)
        call = Signature(self, args, kwargs, options, task_id=task_id)
        return cast(AsyncResult[R], plans.send(self.app, call))

    def apply(
        self,
        args: Args = None,
        kwargs: Kwargs = None,
        *,
        throw: bool | None = None,
        retries: int = 0,
        **options: Any,
    ) -> EagerResult[R]:
        """Run the task here and now, with its hooks, its callbacks and its retries."""
        check_options(options, f"a call of {self.name}")
        id, headers = options.get("task_id") or uuid(), options.get("headers")
        request = Context(id=id, root_id=id, task=self.name, headers=headers)
        request.args, request.kwargs, request.retries = args or (), dict(kwargs or {}), retries
        request.errbacks, request.delivery_info = listed(options.get("link_error")), {}
        request.is_eager, request.called_directly = True, False
        run = Run(self, request, RUN.get())
        state, value = execute(
            run, throw=self.app.conf.task_eager_propagates if throw is None else throw
        )
        if run.retry is not None and isinstance(value, Retry):
            args, kwargs = run.retry_arguments
            options["task_id"] = id
            return self.apply(args, kwargs, throw=throw, retries=retries + 1, **options)
        if state == states.SUCCESS:
            for link in listed(options.get("link")):
                signature(link, app=self.app).apply([value])
        trace = ExceptionInfo(value).traceback if state == states.FAILURE else None
        return EagerResult(id, value, state, trace)

    def retry(
        self,
        args: Args = None,
        kwargs: Kwargs = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: datetime | None = None,
        countdown: float | None = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Retry:
        """Run the task again once this run has ended. With no retry left, raise `exc`."""
        _check_retry(options)
        run, limit = run_of(self), self.max_retries if max_retries is None else max_retries
        if run is None or run.request.called_directly:
            raise exc or Retry("Task can be retried")
        request = run.request
        if limit is not None and request.retries >= limit:
            raise exc or MaxRetriesExceededError(f"Can't retry {self.name}[{request.id}]")
        args = request.args if args is None else args
        kwargs = request.kwargs if kwargs is None else kwargs
        when = countdown or eta or (self.default_retry_delay if countdown is None else 0)
        retry = Retry(exc=exc, when=when)
        if request.is_eager:
            run.retry, run.retry_arguments = retry, [args, kwargs]
        elif run.retry is None and not run.ended:
            run.retry, run.retry_arguments = retry, pack([args, kwargs])
        else:
            self._retry_as_new_task(request, args, kwargs, when)
        if throw:
            raise retry
        return retry

    def update_state(
        self, task_id: str | None = None, state: str | None = None, meta: Any = None
    ) -> None:
        """Show callers this state, until the task ends or reports another."""
        run = run_of(self)
        if task_id is not None and task_id != self.request.id:
            raise unsupported("update_state() for another task", "have that task report its own")
        if run is None or run.request.called_directly or run.request.is_eager:
            return
        if run.ended:
            raise unsupported("update_state() after the task has ended", "call it in the task")
        data = pack_exception(meta) if isinstance(meta, BaseException) else pack(meta)
        run.reported = Outcome(state or states.PENDING, data)
        run.reported.report()

    def AsyncResult(self, task_id: str) -> AsyncResult[R]:
        return AsyncResult(task_id, app=self.app)

    def check_canvas(self) -> None:
        """Celery sends each task of a canvas through `apply_async`. Here a workflow adds them."""
        if type(self).apply_async is not Task.apply_async:
            raise unsupported(
                f"{self.name} in a canvas, since its class overrides apply_async()",
                "give it a base class that doesn't",
            )

    def call_options(self) -> dict[str, Any]:
        """The task's own options that are defaults for its calls."""
        options = {"queue": self.queue, "priority": self.priority, "expires": self.expires}
        options["ignore_result"] = self.ignore_result or None
        return {name: value for name, value in options.items() if value is not None}

    def _retry_as_new_task(
        self, request: Context, args: Args, kwargs: Kwargs, when: float | datetime
    ) -> None:
        """Celery sends a message for each call of `retry()`, but a job has one next attempt."""
        delivery = request.delivery_info or {}
        options = {
            "eta" if isinstance(when, datetime) else "countdown": when,
            "retries": request.retries + 1,
            "queue": delivery["routing_key"],
            "priority": delivery["priority"],
            "headers": request.headers,
            "expires": request.expires,
            "link_error": request.errbacks,
        }
        plans.send(self.app, Signature(self, args, kwargs, options))

    def _run_with_retries(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.function(*args, **kwargs)
        except tuple(self.autoretry_for) as error:
            if isinstance(error, (Ignore, Retry, *self.dont_autoretry_for)):
                raise
            options = dict(self.retry_kwargs)
            if self.retry_backoff:
                wait = int(max(1, self.retry_backoff)) * 2**self.request.retries
                wait = min(wait, int(self.retry_backoff_max))
                options["countdown"] = random.randint(0, wait) if self.retry_jitter else wait
            raise self.retry(exc=error, **options) from error
