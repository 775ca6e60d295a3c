"""A function whose result a workflow records."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from types import MethodType
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    overload,
)
from weakref import WeakKeyDictionary

from asyncqueue.api.context import CURRENT, STEP_KEY, job_key
from asyncqueue.api.declaring import TaskOptions, define_task, name_of
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.dependencies import inject
from asyncqueue.durable.control.current import STEP_OVERRIDES
from asyncqueue.durable.history import identity
from asyncqueue.durable.history.identity import Digests
from asyncqueue.durable.history.messages import attempt_error
from asyncqueue.durable.runtime.errors import StepFailed
from asyncqueue.durable.runtime.running import Workflow, current_workflow
from asyncqueue.durable.runtime.step_attempts import run_attempts
from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.values.retry import Retry

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")

_direct_calls: WeakKeyDictionary[object, Counter[str]] = WeakKeyDictionary()
"""For each running attempt, how often it has made each direct call of a step."""


class StepOptions(TypedDict, total=False):
    """The keywords of `@step`."""

    name: str | None
    """By default the module and the function. Give the old one when you rename or move a step."""
    retry: Retry | None
    timeout: Duration | None


class Step(Generic[P, R]):
    """In a workflow, a call is retried, recorded, and never run again once it is.

    Anywhere else, and inside another step, it runs once and is not recorded.
    """

    __name__: str

    def __init__(self, function: Callable[..., Any], options: StepOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        if sys.version_info >= (3, 12):
            inspect.markcoroutinefunction(self)
        self._options = options
        self._code = _code_of(function)
        self._id: str | None = None
        self._old_name: str | None = None
        """The name that format 2 gave a bound method, which left out its class."""
        self._by_class: dict[type, TaskDefinition] | None = {} if _is_method(function) else None
        if inspect.ismethod(function) and options.get("name") is None:
            self._old_name = name_of(function)
        # An unbound method is defined with a stand-in for its instance, to check it at once.
        bound = function if self._by_class is None else MethodType(function, self)
        self._definition = _define(bound, options)
        self.name = self._definition.name

    def __repr__(self) -> str:
        return f"<Step {self.name!r}>"

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self: Step[Concatenate[S, Q], R], instance: S, owner: type) -> Step[Q, R]: ...
    @overload
    def __get__(self, instance: object, owner: type) -> Self: ...
    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None or self._by_class is None else self._bind(instance)

    def options(self, *, id: str) -> Step[P, R]:
        """The same step, known by this id rather than by its arguments and its occurrence."""
        other = copy.copy(self)
        other._id = checks.name("a step's id", id)
        return other

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        step, rest = (self, args) if self._by_class is None else (self._bind(args[0]), args[1:])
        workflow = current_workflow()
        result: R = await (
            _call_directly(step._definition, step._id, rest, kwargs)
            if workflow is None
            else step._call_durably(workflow, rest, kwargs)
        )
        return result

    def _bind(self, instance: object) -> Self:
        assert self._by_class is not None
        method = MethodType(cast(MethodType, self._definition.function).__func__, instance)
        kind = instance if isinstance(instance, type) else type(instance)
        if kind not in self._by_class:
            self._by_class[kind] = _define(method, self._options)
        bound = copy.copy(self)
        bound._definition = replace(self._by_class[kind], function=method)
        bound._by_class, bound.name = None, bound._definition.name
        return bound

    async def _call_durably(self, workflow: Workflow, args: Any, kwargs: Any) -> Any:
        step, scheduler = self._definition, workflow.scheduler
        workflow.check_name(step.name, self._code)
        payload = step.codec.encode(args, kwargs)
        # The step gets a copy: what it changes in its arguments, a replay wouldn't.
        args, kwargs = arguments = step.codec.decode(payload)
        known_by = self._id or Digests.of(
            *identity.canonical_arguments(step.function, args, kwargs, payload)
        )
        work = functools.partial(run_attempts, step, payload, arguments)
        record = await scheduler.make(
            "step",
            step.name,
            known_by,
            identity.preview(payload),
            work,
            direct=True,
            old_name=self._old_name,
        )
        if record.state == "failed":
            failure = StepFailed(step.name, attempt_error(record.errors[-1]))
            if failure.error.traceback:
                failure.add_note(f"\nIn the step:\n{failure.error.traceback.rstrip()}")
            raise scheduler.failure(record, failure)
        return scheduler.decode(record, step.codec.decode_result, record.result)


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Step[P, R]: ...  # type: ignore[overload-overlap, unused-ignore]
    @overload
    def __call__(self, function: Callable[P, R], /) -> Step[P, R]: ...


@overload
def step(  # type: ignore[overload-overlap, unused-ignore]
    function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[StepOptions]
) -> Step[P, R]: ...
@overload
def step(function: Callable[P, R], /, **options: Unpack[StepOptions]) -> Step[P, R]: ...
@overload
def step(**options: Unpack[StepOptions]) -> _Decorator: ...
def step(function: Callable[..., Any] | None = None, /, **options: Unpack[StepOptions]) -> Any:
    """Make a step of a function, plain or async: `@step`, or `@step(retry=..., timeout=30)`."""
    known = StepOptions.__annotations__
    for key in options.keys() - known.keys():
        raise ConfigurationError(f"unknown step option {key!r}; there are {', '.join(known)}")
    if not isinstance(retry := options.get("retry"), Retry | None):
        raise ConfigurationError(
            f"a step's retry= takes a Retry, such as Retry(attempts=3), got {checks.brief(retry)}"
        )
    if function is None:
        return lambda function: step(function, **options)
    return Step(function, options)


def _code_of(function: Callable[..., Any]) -> object:
    """What two steps must have in common to share a name."""
    function = inspect.unwrap(function)
    while isinstance(function, functools.partial):
        function = inspect.unwrap(function.func)
    return getattr(function, "__code__", type(function))


def _is_method(function: Callable[..., Any]) -> bool:
    """Whether it is a function in a class's body that takes an instance, or the class."""
    if not inspect.isfunction(function):
        return False
    scope = function.__qualname__.rpartition(".")[0]
    first = next(iter(checks.signature(function).parameters), None)
    return bool(scope) and not scope.endswith("<locals>") and first in ("self", "cls")


def _define(function: Callable[..., Any], options: StepOptions) -> TaskDefinition:
    """A method's name has its object's class, so that two classes' methods are two steps."""
    if inspect.ismethod(function) and options.get("name") is None:
        owner = function.__self__
        kind = owner if isinstance(owner, type) else type(owner)
        label = function.__qualname__.split(".")[-2] if kind is Step else kind.__name__
        module, _, name = name_of(function).rpartition(".")
        options = {**options, "name": f"{module}.{label}.{name}"}
    return define_task(function, cast(TaskOptions, options))


async def _call_directly(step: TaskDefinition, id: str | None, args: Any, kwargs: Any) -> Any:
    """In a task, which gives the call its own copy of the context variables."""
    function = inject(step.function, STEP_OVERRIDES)
    key = _direct_key(step, id, args, kwargs)

    async def call() -> Any:
        if key is not None:
            STEP_KEY.set(key)
        if step.is_async:
            return await function(*args, **kwargs)
        value = await asyncio.to_thread(function, *args, **kwargs)
        return await value if inspect.iscoroutine(value) else value

    return await asyncio.create_task(call())


def _direct_key(step: TaskDefinition, id: str | None, args: Any, kwargs: Any) -> str | None:
    """The same in every attempt of the job or step that makes the call. None outside a job."""
    if (running := CURRENT.get(None)) is None:
        return None
    caller = STEP_KEY.get(None) or job_key(running)
    if id is not None:
        return identity.digest([caller, step.name, id])
    named = checks.signature(step.function).bind_partial(*args, **kwargs).arguments
    call = identity.digest([caller, step.name, identity.describe_values(named)])
    calls = _direct_calls.setdefault(running, Counter())
    calls[call] += 1
    return identity.digest([call, calls[call]])


def steps_of(workflow: TaskDefinition) -> list[TaskDefinition]:
    """The steps that a workflow's code names, itself or through the functions that it names."""
    found: dict[int, TaskDefinition] = {}
    seen: set[int] = set()
    unseen: list[object] = [workflow.function]
    while unseen:
        value = unseen.pop()
        if isinstance(value, Step):
            found[id(value)] = value._definition
        elif inspect.isfunction(value) and id(value) not in seen:
            seen.add(id(value))
            unseen += _named_by(inspect.unwrap(value))
    return list(found.values())


def _named_by(function: Callable[..., Any]) -> list[object]:
    """The globals, the closure's variables and the modules' attributes that a function names."""
    if not inspect.iscoroutinefunction(function) or not inspect.isfunction(function):
        return []
    names: set[str] = set()
    codes = [function.__code__]
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
    modules = [vars(value) for value in values if inspect.ismodule(value)]
    return values + [module.get(name) for module in modules for name in names]
