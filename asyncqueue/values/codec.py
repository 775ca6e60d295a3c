"""Arguments and results as JSON, driven by a handler's annotations.

Whatever is encoded is decoded again at once and compared with the original, so a value that would
reach the other side changed is refused while someone is still there to hear of it.
"""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from datetime import datetime
from functools import cached_property
from inspect import Parameter, iscoroutinefunction
from typing import Any, Never, NoReturn, NotRequired, Required, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json
from typing_extensions import TypeAliasType, TypedDict, is_typeddict

from asyncqueue.errors import ConfigurationError, InvalidArguments, InvalidResult
from asyncqueue.values.checks import brief, signature

_CONFIG = ConfigDict(
    ser_json_bytes="base64",
    val_json_bytes="base64",
    ser_json_inf_nan="constants",
    validate_by_name=True,
)
_alias: Callable[[str, Any], Any] = TypeAliasType
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Codec:
    """One task's signature. Annotations are read on first use, once forward references exist."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        try:
            self._signature = signature(function)
        except ValueError:
            raise ConfigurationError(
                f"{name}(): cannot read its signature; wrap it in a function of your own"
            ) from None
        self._parameters = list(self._signature.parameters.values())
        self._positional = [p.name for p in self._parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._plain = all(
            p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in self._parameters
        )

    def check(self) -> None:
        """Raise now if the annotations can't be used."""
        _ = self._arguments, self._result

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        values, shape = self._bind(args, kwargs), self._arguments
        try:
            payload, back = shape.round_trip(values)
        except ValidationError as error:
            if error.errors()[0]["type"] == "json_invalid" and not error.errors()[0]["loc"]:
                raise self._unreadable(values, error) from None
            raise self._misfit(error, show_value=True) from None
        except (ValueError, TypeError, RecursionError) as error:
            raise _unencodable(self._name, values, shape.dump, error) from None
        if not _same(values, back):
            for name in values.keys() - back.keys():  # encoding drops what the signature lacks
                raise InvalidArguments(f"{self._name}(): argument '{name}' is not expected")
            # `back` may have more: the defaults that annotations supply.
            for name in (name for name in values if not _same(values[name], back[name])):
                raise InvalidArguments(
                    f"{self._name}(): argument '{name}' would not reach the handler unchanged "
                    f"({brief(values[name])} would arrive as {brief(back[name])}); pass a value "
                    "of the annotated type, or annotate the parameter with exactly this one"
                )
        return payload

    def validate(self, payload: bytes) -> None:
        """Check arguments that were given as JSON data."""
        try:
            self._arguments.load(payload)
        except ValidationError as error:
            raise self._misfit(error, show_value=True) from None

    def decode(self, payload: bytes) -> tuple[tuple[Any, ...], dict[str, Any]]:
        try:
            values = self._arguments.load(payload)
        except ValidationError as error:
            # A worker logs this message, and payloads stay out of logs.
            raise self._misfit(error, show_value=False) from None
        return ((), values) if self._plain else self._unbind(values)

    def encode_result(self, value: Any) -> bytes:
        if value is None and self._none_fits:
            return b""
        try:
            data, back = self._result.round_trip(value)
        except ValidationError as error:
            problem = f"doesn't fit the return annotation ({_complaint(error)})"
        except (ValueError, TypeError, RecursionError) as error:
            problem = f"can't be encoded as JSON ({_first_line(error)})"
        else:
            if _same(value, back):
                return data
            problem = "would not come back from JSON unchanged; annotate the return type"
        raise InvalidResult(f"{self._name}(): the {type(value).__name__} it returned {problem}")

    def decode_result(self, data: bytes) -> Any:
        try:
            return self._result.load(data) if data else None
        except ValidationError as error:
            raise InvalidResult(
                f"{self._name}(): the stored result doesn't fit the return annotation "
                f"({_complaint(error)})"
            ) from None

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Arguments by name: `*rest` under its own name, and `**more` spread out."""
        if self._plain:  # Signature.bind takes longer than the whole encoding
            values = dict(zip(self._positional, args, strict=False), **kwargs)
            if len(values) == len(args) + len(kwargs):
                return values
        try:
            values = dict(self._signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise InvalidArguments(f"{self._name}(): {error}") from None
        if self._parameters and self._parameters[-1].kind is Parameter.VAR_KEYWORD:
            more = values.pop(self._parameters[-1].name, {})
            for name in more.keys() & {p.name for p in self._parameters[:-1]}:
                raise InvalidArguments(f"{self._name}(): '{name}' can't be passed by keyword")
            values.update(more)
        return values

    def _unbind(self, values: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args: list[Any] = []
        for parameter in self._parameters:
            if parameter.kind is Parameter.VAR_POSITIONAL:
                args.extend(values.pop(parameter.name, ()))
            elif parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD:
                args.append(values.pop(parameter.name, parameter.default))
        return tuple(args), values

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return self._hints_of(self._function)

    def _hints_of(self, annotated: Any) -> dict[str, Any]:
        try:
            return get_type_hints(annotated, include_extras=True)
        except Exception as error:
            raise ConfigurationError(
                f"{self._name}(): cannot read its annotations ({_first_line(error)}); "
                "the types must be importable at run time, from the task's module"
            ) from None

    @cached_property
    def _arguments(self) -> _Shape:
        fields: dict[str, Any] = {}
        rest: dict[str, Any] = {"closed": True}
        for parameter in self._parameters:
            hint = self._hints.get(parameter.name, Any)
            if parameter.kind is Parameter.VAR_KEYWORD:
                if is_typeddict(keywords := _unpacked(hint)):
                    fields.update(self._keys_of(keywords))
                else:
                    rest = {"extra_items": hint}
                continue
            if parameter.kind is Parameter.VAR_POSITIONAL:
                hint = _unpacked(hint) or tuple[hint, ...]  # type: ignore[valid-type]
            required = parameter.default is Parameter.empty and parameter.kind not in _VARIADIC
            fields[parameter.name] = hint if required else NotRequired[hint]
        return self._shape(TypedDict("Arguments", fields, **rest))  # type: ignore[operator]

    def _keys_of(self, keywords: Any) -> dict[str, Any]:
        """The fields of the TypedDict in `**kwargs: Unpack[...]`."""
        fields = self._hints_of(keywords)
        for key in keywords.__optional_keys__:
            if get_origin(fields[key]) not in (Required, NotRequired):
                fields[key] = NotRequired[fields[key]]
        return fields

    @cached_property
    def _result(self) -> _Shape:
        hint = self._hints.get("return", Any)
        if get_origin(hint) in (Awaitable, Coroutine) and not iscoroutinefunction(self._function):
            hint = (Any, *get_args(hint))[-1]  # a worker awaits what a plain function returns
        return self._shape(None if hint in (Never, NoReturn) else hint)

    @cached_property
    def _none_fits(self) -> bool:
        try:
            return self._result.load(b"null") is None
        except ValueError:
            return False

    def _shape(self, hint: Any) -> _Shape:
        try:
            return _Shape(hint)
        except Exception as error:
            if getattr(error, "code", None) == "typed-dict-version":
                raise ConfigurationError(
                    f"{self._name}(): on Python 3.11 pydantic can't read a typing.TypedDict; "
                    "import TypedDict from typing_extensions instead"
                ) from None
            reason = _first_line(error).split(". ")[0]
            raise ConfigurationError(
                f"{self._name}(): its signature has a type that can't travel as JSON ({reason}); "
                "pass an id or plain data instead"
            ) from None

    def _unreadable(self, values: dict[str, Any], error: ValidationError) -> InvalidArguments:
        """The reader has limits that the writer lacks, on nesting and on a number's digits."""
        reason = ValueError(
            error.errors()[0]["msg"].removeprefix("Invalid JSON: ").split(" at ")[0]
        )
        return _unencodable(
            self._name, values, lambda some: from_json(self._arguments.dump(some)), reason
        )

    def _misfit(self, error: ValidationError, *, show_value: bool) -> InvalidArguments:
        detail = error.errors(include_url=False)[0]
        path = ".".join(map(str, detail["loc"]))
        if not path:
            problem = "the arguments are not a JSON object"
        elif detail["type"] == "missing":
            problem = f"argument '{path}' is missing"
        elif detail["type"] == "extra_forbidden":
            problem = f"argument '{path}' is not expected"
        else:
            got = f", got {brief(detail['input'])}" if show_value else ""
            problem = f"argument '{path}' {_complaint(error)}{got}"
        return InvalidArguments(f"{self._name}(): {problem}")


class _Shape:
    """One type's way to JSON and back."""

    def __init__(self, hint: Any) -> None:
        # Behind an alias, since pydantic refuses a configuration for a bare model or dataclass.
        adapter: TypeAdapter[Any] = TypeAdapter(_alias("Shape", hint), config=_CONFIG)
        adapter.rebuild(raise_errors=True)
        self._validator, self._serializer = adapter.validator, adapter.serializer

    def dump(self, value: Any) -> bytes:
        return self._serializer.to_json(value, by_alias=False, round_trip=True, warnings=False)

    def load(self, data: bytes) -> Any:
        return self._validator.validate_json(data, by_name=True)

    def round_trip(self, value: Any) -> tuple[bytes, Any]:
        data = self.dump(value)
        return data, self.load(data)


def encode_data(name: str, arguments: Mapping[str, Any]) -> bytes:
    """Arguments for a task known only by name. The worker validates them."""
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise InvalidArguments(
            f"{name}(): arguments must map parameter names to values, got {brief(arguments)}"
        )

    def dump(values: dict[str, Any]) -> bytes:
        return to_json(values, bytes_mode="base64", round_trip=True)

    try:
        return dump(dict(arguments))
    except (ValueError, TypeError, RecursionError) as error:
        raise _unencodable(name, arguments, dump, error) from None


def decode_data(data: bytes) -> Any:
    """Stored JSON as plain data, for display. None if there is none, or it is damaged."""
    try:
        return from_json(data) if data else None
    except ValueError:
        return None


def _unencodable(
    name: str, values: Mapping[str, Any], dump: Callable[[Any], object], error: Exception
) -> InvalidArguments:
    culprit = "an argument"
    for key, value in values.items():
        try:
            dump({key: value})
        except (ValueError, TypeError, RecursionError):
            culprit = f"argument {brief(key)}"
            break
    return InvalidArguments(f"{name}(): {culprit} can't be encoded as JSON ({_first_line(error)})")


def _unpacked(hint: Any) -> Any:
    """The X of `Unpack[X]` or `*X`; None for any other annotation."""
    if getattr(hint, "__unpacked__", False):  # Python 3.15 leaves `*tuple[...]` as it is
        return get_origin(hint)[get_args(hint)]
    # By name, since typing_extensions has an Unpack of its own on Python 3.11.
    return get_args(hint)[0] if getattr(get_origin(hint), "_name", None) == "Unpack" else None


def _same(sent: Any, back: Any) -> bool:
    """Equality, except that NaN equals NaN, a time equals itself in any zone with its offset, and
    models and dataclasses compare by their fields."""
    try:
        if sent == back:
            return True
    except Exception:
        return False
    if isinstance(sent, datetime) and isinstance(back, datetime):
        # Around a change of the clocks, Python calls a time unequal to all those of other zones.
        return datetime.isoformat(sent) == datetime.isoformat(back)
    if isinstance(sent, dict) and isinstance(back, dict):
        if sent.keys() != back.keys():
            return _same(list(sent.items()), list(back.items()))
        return all(_same(sent[key], back[key]) for key in sent)
    if type(sent) is not type(back):
        return False
    if isinstance(sent, float):
        return math.isnan(sent) and math.isnan(back)
    if isinstance(sent, set | frozenset):
        return _same(sorted(sent - back, key=str), sorted(back - sent, key=str))
    if isinstance(sent, list | tuple | deque):
        return len(sent) == len(back) and all(map(_same, sent, back))
    if isinstance(sent, BaseModel):
        return _same(dict(sent), dict(back)) and _same(
            sent.__pydantic_private__, back.__pydantic_private__
        )
    if dataclasses.is_dataclass(sent):
        names = [field.name for field in dataclasses.fields(sent)]
        return all(_same(getattr(sent, name), getattr(back, name)) for name in names)
    return False


def _complaint(error: ValidationError) -> str:
    message = error.errors(include_url=False)[0]["msg"]
    if message.startswith("Input should"):
        return "must" + message.removeprefix("Input should").split(", unable")[0]
    return f"is invalid: {message}"


def _first_line(error: BaseException) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:200]
