"""What a callable's signature says: its annotations, its dependencies, and whether it is async."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from asyncqueue.errors import ConfigurationError
from asyncqueue.values import checks

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True, slots=True, eq=False)
class Dependency:
    """Says that a parameter's value is made for each attempt, and isn't part of the job."""

    source: Any
    shared: bool = True
    """Whether the parameters that name the same source get the same value."""

    def __repr__(self) -> str:
        return f"Depends({label(self.source)})"


class Signature:
    """Annotations are read on first use, once forward references exist."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self._annotated = _annotated(function)
        self.signature = checks.signature(function)
        self.parameters = list(self.signature.parameters.values())

    def hint(self, name: str) -> Any:
        """A parameter's annotation, or with "return" the result's. `Any` if there is none."""
        if self._hints is not None:
            return self._hints.get(name, Any)
        # One annotation that exists only for type checkers must not hide the others.
        parameter = self.signature.parameters.get(name)
        written = parameter.annotation if parameter else self.signature.return_annotation
        if written is Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={name: written})
        namespace = getattr(inspect.unwrap(self._annotated), "__globals__", {})
        return self.hints_of(holder, namespace)[name]

    def hints_of(self, annotated: Any, namespace: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            return get_type_hints(annotated, namespace, include_extras=True)
        except Exception as error:
            raise ConfigurationError(
                f"{self.name}(): cannot read its annotations ({first_line(error)}); "
                "the types must be importable at run time, from the task's module"
            ) from None

    def plain_hint(self, name: str) -> Any:
        """`hint` without what `Annotated` adds. `Any` if it can't be read."""
        return self._split_hint(name)[0]

    @cached_property
    def dependencies(self) -> dict[str, Dependency]:
        found = {}
        for parameter in self.parameters:
            hint, extras = self._split_hint(parameter.name)
            for marker in (*extras, parameter.default):
                if dependency := _dependency(marker, hint):
                    found[parameter.name] = dependency
        return found

    def required(self) -> list[str]:
        """The parameters that a caller must pass."""
        return [
            parameter.name
            for parameter in self.parameters
            if parameter.default is Parameter.empty
            and parameter.kind not in VARIADIC
            and parameter.name not in self.dependencies
        ]

    @cached_property
    def _hints(self) -> dict[str, Any] | None:
        with suppress(ConfigurationError):
            return self.hints_of(self._annotated)
        return None

    def _split_hint(self, name: str) -> tuple[Any, list[Any]]:
        try:
            hint = self.hint(name)
            hint = getattr(hint, "__value__", hint)  # the alias that a `type` statement makes
        except (ConfigurationError, NameError):
            return Any, []
        if get_origin(hint) is not Annotated:
            return hint, []
        hint, *extras = get_args(hint)
        return hint, extras


def is_async(function: Callable[..., Any]) -> bool:
    """Whether a function, a partial or an object with `__call__` is declared `async def`."""
    return any(map(inspect.iscoroutinefunction, (function, _callee(function))))


def yields(function: Callable[..., Any]) -> bool:
    callee = _callee(function)
    return inspect.isgeneratorfunction(callee) or inspect.isasyncgenfunction(callee)


def layers(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The functions that a call passes through, from the outermost decorator's inwards."""
    yield _callee(function)
    if (inner := inspect.unwrap(_callee(function))) is not _callee(function):
        yield from layers(inner)


def named(function: Callable[..., Any]) -> Any:
    """The function or class that a callable is named after."""
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return function if hasattr(function, "__name__") else type(function)


def label(function: Callable[..., Any]) -> str:
    return str(named(function).__name__)


def first_line(error: BaseException) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:200]


def _callee(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    call = getattr(type(function), "__call__", None)  # noqa: B004
    return call if inspect.isfunction(call) and not isinstance(function, type) else function


def _annotated(function: Callable[..., Any]) -> Any:
    """The function whose annotations describe a callable's parameters."""
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, type):
        return function.__init__  # type: ignore[misc]
    if inspect.isfunction(function) or inspect.ismethod(function):
        return function
    inner = inspect.unwrap(function)
    return _callee(function) if inner is function else _annotated(inner)


def _dependency(marker: Any, hint: Any) -> Dependency | None:
    if isinstance(marker, Dependency):
        return marker
    fastapi = sys.modules.get("fastapi.params")
    if fastapi and isinstance(marker, fastapi.Depends):
        source = hint if marker.dependency is None else marker.dependency
        return Dependency(source, shared=marker.use_cache)
    return None
