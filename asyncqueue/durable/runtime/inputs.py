"""A workflow's arguments, which must be the same on every replay and after any deploy."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from inspect import Parameter
from typing import Any

from asyncqueue.api.definition import TaskDefinition
from asyncqueue.api.handlers import prepare
from asyncqueue.api.state import AppState
from asyncqueue.durable.history.events import Event
from asyncqueue.durable.history.history import History
from asyncqueue.durable.runtime.host import Arguments
from asyncqueue.errors import AsyncQueueError
from asyncqueue.values.codec import Codec
from asyncqueue.values.data import decode_data
from asyncqueue.values.sets import with_stable_sets
from asyncqueue.values.signatures import VARIADIC, Signature

Body = Callable[[tuple[Any, ...], dict[str, Any]], Awaitable[Any]]

_BODY: ContextVar[Body] = ContextVar("asyncqueue_workflow_body")


def read_input(
    task: TaskDefinition, history: History, payload: bytes
) -> tuple[Arguments, Event, bytes]:
    """The arguments; and an event, with its result, that keeps what only today's code supplied."""
    payload = history.input or payload
    args, kwargs = task.codec.decode(payload)
    event: Event = {}
    whole = b""
    if payload.count(b"{") > 1:  # it may hold a model, which a deploy may have given a new field
        with suppress(AsyncQueueError):
            again = task.codec.encode(args, kwargs)
            if not {*_paths(decode_data(again))} <= {*_paths(decode_data(payload))}:
                event["input"], whole = True, again
    positional = _signature(task.function).parameters[: len(args)]
    given = {*kwargs, *(parameter.name for parameter in positional)}
    for name, (default, codec) in _defaults(task.function).items():
        if name in given:
            continue
        if name in history.defaults:
            kwargs[name] = codec.decode_result(history.defaults[name].encode())
        else:
            kwargs[name] = codec.decode_result(default)
            event.setdefault("defaults", {})[name] = default.decode()
    if b"[" in payload and not any(each.legacy for each in history.records.values()):
        args, kwargs = with_stable_sets((args, kwargs))
    return (args, kwargs), event, whole


def with_dependencies(
    app: AppState, task: TaskDefinition, arguments: Arguments, body: Body
) -> Awaitable[Any]:
    """Call `body` with the arguments and the workflow's dependencies. Those are made here, on the
    worker's event loop, since they may do I/O."""
    if _signature(task.function).dependencies:
        return _inject(app, task, arguments, body)
    return body(*arguments)


async def _inject(app: AppState, task: TaskDefinition, arguments: Arguments, body: Body) -> Any:
    args, kwargs = arguments
    outside = _BODY.set(body)
    try:
        return await prepare(_stand_in(task.function), app.overrides)(*args, **kwargs)
    finally:
        _BODY.reset(outside)


@functools.lru_cache(maxsize=1024)
def _signature(function: Callable[..., Any]) -> Signature:
    return Signature("workflow", function)


@functools.lru_cache(maxsize=1024)
def _stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    async def call_body(*args: Any, **kwargs: Any) -> Any:
        return await _BODY.get()(args, kwargs)

    return call_body


@functools.lru_cache(maxsize=1024)
def _defaults(function: Callable[..., Any]) -> dict[str, tuple[bytes, Codec]]:
    """Each default that can be stored, encoded, with its codec."""
    signature, found = _signature(function), {}
    for parameter in signature.parameters:
        name = parameter.name
        if parameter.default is Parameter.empty or name in signature.dependencies:
            continue
        if parameter.kind in (Parameter.POSITIONAL_ONLY, *VARIADIC):
            continue

        def shape() -> None: ...

        with suppress(AsyncQueueError):
            shape.__annotations__["return"] = signature.hint(name)
            codec = Codec(f"the default of {name}", shape)
            found[name] = codec.encode_result(parameter.default), codec
    return found


def _paths(data: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The keys that lead to each value, whatever the order of lists."""
    if isinstance(data, dict):
        for key, value in data.items():
            yield (*path, key)
            yield from _paths(value, (*path, key))
    elif isinstance(data, list):
        for value in data:
            yield from _paths(value, path)
