"""A function whose result a workflow records."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, cast, overload

from asyncqueue.api.context import STEP_KEY
from asyncqueue.api.declaring import TaskOptions, define_task
from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.dependencies import inject
from asyncqueue.durable.control.current import DURABLE, STEP_OVERRIDES
from asyncqueue.durable.history import identity
from asyncqueue.durable.history.history import Event, attempt_error
from asyncqueue.durable.runtime.calls import Call, Conclusion
from asyncqueue.durable.runtime.errors import StepFailed
from asyncqueue.durable.runtime.workflow import Workflow, current_workflow
from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.values.retry import Retry

P = ParamSpec("P")
R = TypeVar("R")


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

    def __init__(self, definition: TaskDefinition, id: str | None = None) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        if sys.version_info >= (3, 12):
            inspect.markcoroutinefunction(self)
        self.name = definition.name
        self._definition = definition
        self._id = id

    def __repr__(self) -> str:
        return f"<Step {self.name!r}>"

    def options(self, *, id: str) -> Step[P, R]:
        """The same step, known by this id rather than by its arguments and its occurrence."""
        return Step(self._definition, checks.name("a step's id", id))

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        workflow = current_workflow()
        result: R = await (
            _call_directly(self._definition, args, kwargs)
            if workflow is None
            else _call_durably(workflow, self._definition, self._id, args, kwargs)
        )
        return result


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
    return Step(define_task(function, cast(TaskOptions, options)))


async def _call_directly(step: TaskDefinition, args: Any, kwargs: Any) -> Any:
    function = inject(step.function, STEP_OVERRIDES)
    if step.is_async:
        return await function(*args, **kwargs)
    value = await asyncio.to_thread(function, *args, **kwargs)
    return await value if inspect.iscoroutine(value) else value


async def _call_durably(
    workflow: Workflow, step: TaskDefinition, id: str | None, args: Any, kwargs: Any
) -> Any:
    payload = step.codec.encode(args, kwargs)
    digest = ""
    if id is None:
        decoded = step.codec.decode(payload)
        digest = identity.digest(identity.canonical_arguments(step.function, *decoded, payload))
    work = functools.partial(_attempts, workflow, step, payload)
    calls = workflow.calls
    record = await calls.make("step", step.name, digest, identity.preview(payload), work, id)
    if record.state == "failed":
        failure = StepFailed(step.name, attempt_error(record.errors[-1]))
        if failure.error.traceback:
            failure.add_note(f"\nIn the step:\n{failure.error.traceback.rstrip()}")
        raise calls.failure(record, failure)
    return await calls.decode(step.codec.decode_result, record.result)


async def _attempts(
    workflow: Workflow, step: TaskDefinition, payload: bytes, call: Call
) -> Conclusion:
    journal, calls = workflow.journal, workflow.calls
    while True:
        if call.until is not None:
            await calls.wait_until(call, "retry", step.name, call.until)
        attempt = 1 + (call.record.attempts if call.record else 0)
        # Decoded for each attempt: what a step changes in its arguments, a replay wouldn't.
        args, kwargs = step.codec.decode(payload)
        outside, key = DURABLE.set(None), STEP_KEY.set(calls.key_of(call))
        try:
            outcome = await journal.host.try_step(step, attempt, args, kwargs)
        finally:
            STEP_KEY.reset(key)
            DURABLE.reset(outside)
        if outcome.verdict == "complete":
            return {"outcome": "completed"}, outcome.result
        event: Event = {}
        if failure := outcome.error:
            event["error"] = {
                "attempt": attempt,
                "at": journal.now(),
                "type": failure.type,
                "message": failure.message,
                "traceback": failure.traceback,
            }
        if outcome.verdict == "fail":
            event["outcome"] = "failed"
            return event, b""
        event["until"] = await journal.exact_time() + outcome.delay
        calls.note(call, event)
        if outcome.hold:
            workflow.run.hold = outcome.hold, event["until"]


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
