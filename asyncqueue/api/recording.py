"""Calls of the library from a workflow's own code, which must answer the same on every replay."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast, get_type_hints

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json, to_jsonable_python

from asyncqueue import errors
from asyncqueue.durable.control.current import DURABLE
from asyncqueue.errors import ConfigurationError, JobNotFound

Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])

_RECORDED_ERRORS = (ConfigurationError, errors.IdConflict, JobNotFound)
"""These depend on what the store holds, so a replay must raise them again too."""


def recorded(method: Method) -> Method:
    """In a workflow's own code, run a handle's method once and keep its outcome in the history.

    The method's return annotation says how the outcome is stored.
    """

    @functools.wraps(method)
    async def call(handle: object, /, *args: Any, **kwargs: Any) -> Any:
        workflow = DURABLE.get()
        if workflow is None:
            return await method(handle, *args, **kwargs)
        returned = _return_type(method)

        async def run() -> bytes:
            try:
                # On a copy, since what a handle learns from the store wouldn't be there on replay.
                value = await method(copy.copy(handle), *args, **kwargs)
            except _RECORDED_ERRORS as error:
                kind = next(each for each in _RECORDED_ERRORS if isinstance(error, each))
                return to_json({"error": kind.__name__, "message": str(error)})
            return b'{"value":%b}' % returned.dump_json(value)

        # A job's queue is left out, so that a deploy may change a child's queue.
        target = getattr(handle, "id", None) or getattr(handle, "name", None)
        arguments = to_jsonable_python([target, args, kwargs], fallback=_stable_text)
        name = method.__qualname__.lower().replace("._", ".")
        outcome = from_json(await workflow.record(name, arguments, run))
        if "error" in outcome:
            raise getattr(errors, outcome["error"])(outcome["message"])
        return returned.validate_python(outcome["value"])

    return cast(Method, call)


@functools.cache
def _return_type(method: Callable[..., Any]) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(method, include_extras=True)["return"])


def _stable_text(value: object) -> str:
    """An object's default `repr` holds its address, which differs in each process."""
    return type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)
