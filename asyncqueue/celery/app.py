"""`Celery`, and the tasks that belong to every app."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, cast, overload
from weakref import WeakSet
from zoneinfo import ZoneInfo

from asyncqueue import App
from asyncqueue.celery import loading, plans
from asyncqueue.celery.canvas import Args, Kwargs, Signature, signature
from asyncqueue.celery.current import Current, app_or_current
from asyncqueue.celery.exceptions import NotRegistered, refused_member, unsupported
from asyncqueue.celery.native import NativeApp
from asyncqueue.celery.request import Proxy, current_task
from asyncqueue.celery.result import AsyncResult, GroupResult
from asyncqueue.celery.sending import check_routes, listed
from asyncqueue.celery.settings import Settings
from asyncqueue.celery.task import Task, check_task

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[..., Any]

_REFUSED_ARGUMENTS = {"loader", "amqp", "events", "log", "control", "fixups", "changes"}
_REFUSED_ARGUMENTS |= {"config_source", "namespace", "strict_typing"}

_shared: list[tuple[Function, dict[str, Any]]] = []
_apps: WeakSet[Celery] = WeakSet()


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class _BindingDecorator(Protocol):
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> Task[P, R]: ...


class _Registry(dict[str, Task[..., Any]]):
    def __missing__(self, name: str) -> Task[..., Any]:
        raise NotRegistered(name)


class _Control:
    inspect = ping = refused_member("remote control", "use `asyncqueue status`, or its workers()")
    purge = refused_member("control.purge()", "use `asyncqueue purge`")
    broadcast = rate_limit = time_limit = shutdown = add_consumer = cancel_consumer = inspect

    def __init__(self, app: Celery) -> None:
        self._app = app

    def revoke(self, task_id: str | list[str], **options: Any) -> None:
        for id in listed(task_id):
            self._app.AsyncResult(id).revoke(**options)


class Celery:
    """A Celery program's app. `asyncqueue` is the `App` underneath, whose store is the broker."""

    start = worker_main = refused_member("starting a worker so", "run `asyncqueue worker`")
    backend = refused_member("app.backend", "use AsyncResult")
    connection = connection_for_write = connection_or_acquire = events = steps = amqp = (
        refused_member("the broker's connections, events and bootsteps", "use app.asyncqueue")
    )
    add_periodic_task = on_after_configure = on_after_finalize = refused_member(
        "add_periodic_task(), on_after_configure and on_after_finalize", "use beat_schedule"
    )
    GroupResult = GroupResult
    current_task = current_task

    def __init__(
        self,
        main: str | None = None,
        *,
        broker: str | None = None,
        backend: str | None = None,
        include: Iterable[str] | None = None,
        task_cls: type[Task[..., Any]] | str = Task,
        set_as_current: bool = True,
        **settings: Any,
    ) -> None:
        self.main, self.control = main, _Control(self)
        self.Task = resolve_name(task_cls) if isinstance(task_cls, str) else task_cls
        self.conf = Settings()
        for name in settings.keys() & _REFUSED_ARGUMENTS:
            raise unsupported(f"Celery({name}=)", "remove it, or use config_from_object()")
        given = {"broker_url": broker, "result_backend": backend, "include": include}
        self.conf.update(settings, **{name: value for name, value in given.items() if value})
        self._tasks = _Registry()
        self._shared: list[Task[..., Any]] = []
        self._discoveries: list[Callable[[], list[ModuleType]]] = []
        self._native: NativeApp | None = None
        self._loaded = False
        self._lock = threading.RLock()
        _apps.add(self)
        if set_as_current:
            self.set_current()

    def __repr__(self) -> str:
        return f"<Celery {self.main}>"

    def set_current(self) -> None:
        Current.app = self

    set_default = set_current

    def config_from_object(
        self, obj: object, *, force: bool = False, namespace: str | None = None
    ) -> None:
        """Read settings from an object or a mapping, or from one named as `module:attribute`."""
        self.conf.read_from(obj, namespace)

    def autodiscover_tasks(
        self,
        packages: loading.Packages = None,
        related_name: str | None = "tasks",
        force: bool = False,
    ) -> None:
        """Have workers import each package's `tasks`; by default, those of Django's apps."""
        self._discoveries.append(partial(loading.discover, packages, related_name))
        if force:
            self._discoveries[-1]()

    @property
    def timezone(self) -> ZoneInfo:
        """That of the schedules. Django's TIME_ZONE counts if the settings come from Django."""
        return ZoneInfo(str(self.conf.timezone or self.conf.get("time_zone") or "UTC"))

    @property
    def asyncqueue(self) -> App:
        return self._native or self._make_native()

    def load_asyncqueue(self) -> App:
        """`asyncqueue`, ready for a worker: with Django set up, the tasks' modules imported, and
        the schedules declared."""
        if not self._loaded:
            loading.set_up_django()
            modules = [*map(import_module, listed(self.conf.imports) + listed(self.conf.include))]
            for discover in self._discoveries:
                modules += discover()
            modules += filter(None, (sys.modules.get(t.__module__) for t in self.tasks.values()))
            for module in dict.fromkeys(modules):
                loading.check_imports(module)
            native = self._make_native()
            for name, entry in self.conf.beat_schedule.items():
                native.declare_schedule(name, entry)
            self._loaded = True
        return self.asyncqueue

    @property
    def tasks(self) -> dict[str, Task[..., Any]]:
        if len(self._shared) < len(_shared):
            with self._lock:
                for function, options in _shared[len(self._shared) :]:
                    self._shared.append(self._make_task(function, **options))
        return self._tasks

    def is_native(self, name: str) -> bool:
        """Whether this name is a task of `asyncqueue`'s own, rather than a Celery task."""
        return name not in self.tasks and name in self.asyncqueue.tasks

    @overload
    def task(self, function: Callable[P, R], /, **options: Any) -> Task[P, R]: ...
    @overload
    def task(self, /, *, bind: Literal[True], **options: Any) -> _BindingDecorator: ...
    @overload
    def task(self, /, **options: Any) -> _Decorator: ...
    def task(self, function: Function | None = None, /, **options: Any) -> Any:
        if function is None:
            return partial(self.task, **options)
        return self._make_task(function, **options)

    def register_task(self, task: Task[P, R] | type[Task[P, R]]) -> Task[P, R]:
        """Add a task that is written as a class with a `run` method."""
        task = task() if isinstance(task, type) else task
        task.name = getattr(task, "name", None) or self._name_of(type(task))
        with self._lock:
            if task.name not in self._tasks:
                task.bind(self)
                if self._native is not None:
                    self._native.declare(task)
                self._tasks[task.name] = task
        return cast("Task[P, R]", self._tasks[task.name])

    def send_task(
        self, name: str, args: Args = None, kwargs: Kwargs = None, **options: Any
    ) -> AsyncResult[Any]:
        """Send a task by its name. This process needn't have its code."""
        return cast(AsyncResult[Any], plans.send(self, Signature(name, args, kwargs, options)))

    def signature(self, *args: Any, **options: Any) -> Signature:
        return signature(*args, app=self, **options)

    def AsyncResult(self, id: str) -> AsyncResult[Any]:
        return AsyncResult(id, app=self)

    def _make_native(self) -> NativeApp:
        with self._lock:
            if self._native is None:
                check_routes(self.conf.task_routes)
                native = NativeApp(self)
                for task in self.tasks.values():
                    native.declare(task)
                self._native = native
            return self._native

    def _make_task(
        self, function: Function, /, *, bind: bool = False, base: Any = None, **options: Any
    ) -> Task[..., Any]:
        members = {
            **options,
            "name": options.get("name") or self._name_of(function),
            "run": function if bind else staticmethod(function),
            "__module__": function.__module__,
            "__doc__": function.__doc__,
        }
        task: Task[..., Any] = type(function.__name__, (base or self.Task,), members)()
        vars(task).update(__name__=function.__name__, __wrapped__=task.run)
        return self.register_task(task)

    def _name_of(self, function: Any) -> str:
        module = function.__module__
        if module in ("__main__", "__mp_main__"):
            module = self.main or "__main__"
        return f"{module}.{function.__name__}"


@overload
def shared_task(function: Callable[P, R], /, **options: Any) -> Task[P, R]: ...
@overload
def shared_task(*, bind: Literal[True], **options: Any) -> _BindingDecorator: ...
@overload
def shared_task(**options: Any) -> _Decorator: ...
def shared_task(function: Function | None = None, /, **options: Any) -> Any:
    """Declare a task of every app. What this returns stands for that of the current app."""
    if function is None:
        return partial(shared_task, **options)
    check_task(function.__name__, options, function)
    index = len(_shared)
    _shared.append((function, options))
    for app in _apps:
        if app._native is not None:
            _ = app.tasks  # a running app takes it up at once

    def find() -> Task[..., Any]:
        app = cast(Celery, app_or_current())
        _ = app.tasks
        return app._shared[index]

    return Proxy(find)


Current.make_default = partial(Celery, "default")
current_app = cast(Celery, Proxy(app_or_current))
