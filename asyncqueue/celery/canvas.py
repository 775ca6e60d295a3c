"""Signatures, chains, groups and chords. They are dicts, so they can be a task's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from asyncqueue.celery import plans
from asyncqueue.celery.current import CeleryApp, app_or_current
from asyncqueue.celery.exceptions import refused_member
from asyncqueue.celery.result import GroupResult
from asyncqueue.celery.sending import check_options, listed, uuid

Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None

chunks = xmap = xstarmap = refused_member("chunks, map and starmap", "use a group")


def _field(name: str) -> Any:
    return property(lambda self: self[name], lambda self, value: self.__setitem__(name, value))


class Signature(dict[str, Any]):
    """A call of a task that has not been made yet."""

    task = name = _field("task")
    args = _field("args")
    kwargs = _field("kwargs")
    options = _field("options")
    immutable = _field("immutable")
    stamp = refused_member("stamping", "use headers=")
    freeze = refused_member("freeze()", "choose the id with set(task_id=)")

    def __init__(
        self,
        task: Any = None,
        args: Args = None,
        kwargs: Kwargs = None,
        options: Kwargs = None,
        *,
        immutable: bool = False,
        app: CeleryApp | None = None,
        **more: Any,
    ) -> None:
        self._app = app or getattr(task, "app", None)
        if isinstance(task, dict):
            super().__init__(task)
            return
        super().__init__(
            task=getattr(task, "name", task),
            args=tuple(args or ()),
            kwargs=dict(kwargs or {}),
            options={},
            subtask_type=None,
            immutable=immutable,
        )
        self.set(**{**(options or {}), **more})

    def __repr__(self) -> str:
        return f"<{self['subtask_type'] or 'signature of ' + self.task}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the task's function here and now."""
        call = self.clone(args, kwargs)
        return self.type(*call.args, **call.kwargs)

    def __or__(self, other: Signature) -> Signature:  # type: ignore[override]
        if not isinstance(other, Signature):
            return NotImplemented
        if isinstance(self, group):
            return chord(self, other)
        joined = self.clone() if isinstance(self, chain) else chain(self)
        # Only a chain leaves out an empty group that is added to it.
        added = _as_steps([other]) or ([] if isinstance(self, chain) else [other])
        joined.kwargs["tasks"] = [*joined.kwargs["tasks"], *added]
        return joined

    def __ior__(self, other: Signature) -> Signature:  # type: ignore[override]
        return self | other

    @property
    def app(self) -> CeleryApp:
        return app_or_current(self._app)

    @property
    def type(self) -> Any:
        return self.app.tasks[self.task]

    @property
    def id(self) -> str | None:
        id: str | None = self.options.get("task_id")
        return id

    def set(self, immutable: bool | None = None, **options: Any) -> Self:
        check_options(options, "a signature")
        if immutable is not None:
            self.immutable = immutable
        self.options.update(options)
        return self

    def clone(self, args: Args = None, kwargs: Kwargs = None, **options: Any) -> Self:
        """A copy, with `args` before its own arguments unless it is immutable."""
        other = type(self).__new__(type(self))
        other.update(self, kwargs=dict(self.kwargs), options=dict(self.options))
        other._app = self._app
        if not self.immutable:
            other.args = (*(args or ()), *self.args)
            other.kwargs.update(kwargs or {})
        return other.set(**options)

    def link(self, callback: Signature) -> Signature:
        self.set(link=[*listed(self.options.get("link")), callback])
        return callback

    def link_error(self, errback: Signature) -> Signature:
        self.set(link_error=[*listed(self.options.get("link_error")), errback])
        return errback

    def on_error(self, errback: Signature) -> Self:
        self.link_error(errback)
        return self

    def delay(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.apply_async(args, kwargs)

    def apply_async(self, args: Args = None, kwargs: Kwargs = None, **options: Any) -> Any:
        call = self.clone(args, kwargs, **options)
        if not self["subtask_type"] and self.task in self.app.tasks:
            return self.type.apply_async(call.args, call.kwargs, **call.options)
        if self["subtask_type"] and self.app.conf.task_always_eager:
            return call.apply()
        return plans.send(self.app, call)

    def apply(self, args: Args = None, kwargs: Kwargs = None, **options: Any) -> Any:
        """Run it here and now, and return its result."""
        return self.clone(args, kwargs, **options)._apply()

    def _apply(self) -> Any:
        return self.type.apply(self.args, self.kwargs, **self.options)


class _Compound(Signature):
    """`kwargs` holds the parts, as in Celery, and the keyword arguments for the first tasks."""

    def __init__(self, parts: dict[str, Any], first: list[Signature], options: Kwargs) -> None:
        kind, options = type(self).__name__, dict(options or {})
        app = options.pop("app", None) or (first[0]._app if first else None)
        super().__init__(f"celery.{kind}", (), parts, options, app=app)
        self["subtask_type"] = kind

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.apply_async(args, kwargs)

    @property
    def tasks(self) -> list[Signature]:
        return [signature(each, app=self._app) for each in plans.parts(self)]

    def _apply(self) -> Any:
        """Run the parts one after another, each with the value of the one before."""
        result = None
        for step in (signature(each, app=self._app) for each in plans.steps(self)):
            previous, result = result, step.apply(() if result is None else [result.get()])
            result.parent = previous
        return result


class chain(_Compound):
    """Tasks that run in turn. Each gets the value of the one before as its first argument."""

    def __init__(self, *tasks: Any, **options: Any) -> None:
        parts = _as_steps(_signatures(tasks))
        super().__init__({"tasks": parts}, parts, options)


class group(_Compound):
    """Tasks that run side by side. What follows a group gets the list of their values."""

    skew = refused_member("group.skew()", "give each task its countdown")

    def __init__(self, *tasks: Any, **options: Any) -> None:
        parts = _signatures(tasks)
        super().__init__({"tasks": parts}, parts, options)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self.apply_async(args, **options)

    def _apply(self) -> GroupResult:
        members = plans.members(self)
        return GroupResult(uuid(), [signature(each, app=self._app).apply() for each in members])


class chord(_Compound):
    """A group, and a task that gets its values."""

    def __init__(self, header: Any, body: Signature | None = None, **options: Any) -> None:
        header = header if isinstance(header, group) else group(header)
        super().__init__({"header": header, "body": body}, [header], options)

    def __call__(self, body: Signature | None = None, **options: Any) -> Any:
        return self.apply_async((), {"body": body} if body else {}, **options)

    @property
    def body(self) -> Signature | None:
        return self.kwargs["body"] and signature(self.kwargs["body"], app=self._app)


def _signatures(tasks: Sequence[Any]) -> list[Signature]:
    """The arguments of `chain` or `group`: signatures, or one iterable of them."""
    given: Iterable[Any] = tasks[0] if len(tasks) == 1 and not isinstance(tasks[0], dict) else tasks
    parts = list(given)
    for each in parts:
        if not isinstance(each, dict):
            raise TypeError(f"expected a signature, such as add.s(1), got a {type(each).__name__}")
    return [signature(each) for each in parts]


def _as_steps(parts: list[Signature]) -> list[Signature]:
    """As in Celery, a chain takes a group of one task for that task, and skips an empty group."""
    steps: list[Signature] = []
    for part in parts:
        if isinstance(part, group) and len(part.kwargs["tasks"]) < 2:
            steps += [signature(member) for member in plans.members(part)]
        elif isinstance(part, chain) and not part.options and not part.args:
            steps += part.kwargs["tasks"]
        else:
            steps.append(part.clone())
    return steps


def signature(task: Any, *args: Any, app: CeleryApp | None = None, **options: Any) -> Signature:
    """A signature of a task or a task's name, or the one that a dict was made from."""
    if not isinstance(task, dict):
        return Signature(task, *args, app=app, **options)
    if isinstance(task, Signature):
        return task.clone()
    kind = {"chain": chain, "group": group, "chord": chord}.get(task["subtask_type"], Signature)
    made = kind.__new__(kind)
    Signature.__init__(made, task, app=app)
    return made


subtask = maybe_signature = signature
