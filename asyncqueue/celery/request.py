"""What a running task knows of its call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from asyncqueue.celery.exceptions import Retry, unsupported
from asyncqueue.celery.outcomes import Outcome


def _refuse_canvas(*_: object) -> None:
    raise unsupported("request.chain, chord and callbacks", "raise Ignore to end a chain early")


class Context:
    """`self.request`. The call's headers are attributes too."""

    id: str | None = None
    task: str | None = None
    args: Sequence[Any] | None = None
    kwargs: dict[str, Any] | None = None
    retries = 0
    eta: str | None = None
    expires: str | None = None
    headers: dict[str, Any] | None = None
    root_id: str | None = None
    parent_id: str | None = None
    correlation_id: str | None = None
    group: str | None = None
    group_index: int | None = None
    errbacks: list[dict[str, Any]] | None = None
    delivery_info: dict[str, Any] | None = None
    timelimit: Sequence[float | None] | None = None
    hostname: str | None = None
    ignore_result = False
    is_eager = False
    called_directly = True
    chain = chord = callbacks = property(_refuse_canvas, _refuse_canvas)

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        vars(self).update(fields or {}, **more)

    def __repr__(self) -> str:
        return f"<Context of {self.task}[{self.id}]>"

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)


@dataclass(slots=True)
class Run:
    """One run of a task's function, and what the function has asked for."""

    task: Any
    request: Context
    outer: Run | None = None
    """The run that called this one, in the same thread."""
    entered: bool = False
    """`Task.__call__` has begun, so another such call is a direct one."""
    ended: bool = False
    """The function has returned or raised, and the hooks are running."""
    retry: Retry | None = None
    retry_arguments: Any = None
    """The retry's `[args, kwargs]`, which are packed unless the run is eager."""
    reported: Outcome | None = None
    """The last `update_state`."""


RUN: ContextVar[Run | None] = ContextVar("asyncqueue_celery_run", default=None)


def run_of(task: object) -> Run | None:
    run = RUN.get()
    while run is not None and run.task is not task:
        run = run.outer
    return run


def in_worker() -> Run | None:
    """The innermost run that wasn't called directly."""
    run = RUN.get()
    while run is not None and run.request.called_directly:
        run = run.outer
    return run


class Proxy:
    """Stands for whatever `find` returns at each use."""

    __slots__ = ("_find",)

    def __init__(self, find: Callable[[], Any]) -> None:
        object.__setattr__(self, "_find", find)

    def __getattribute__(self, name: str) -> Any:
        return getattr(_target(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_target(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_target(self), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _target(self)(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(_target(self))

    def __eq__(self, other: object) -> bool:
        return bool(_target(self) == other)

    def __hash__(self) -> int:
        return hash(_target(self))

    def __repr__(self) -> str:
        return repr(_target(self))


def _target(proxy: Proxy) -> Any:
    return object.__getattribute__(proxy, "_find")()


current_task: Any = Proxy(lambda: run.task if (run := RUN.get()) else None)
