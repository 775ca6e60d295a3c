"""How a call is recognised from one replay to the next, in any process and after a deploy."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections import deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import Parameter
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, from_json, to_jsonable_python

from asyncqueue.values import checks
from asyncqueue.values.shapes import same

Kind = Literal["step", "sleep", "signal", "child", "gather"]

_PREVIEW = 200
_SCALARS = frozenset({str, int, float, bool, type(None)})
_EMPTY_FACTORIES = (list, dict, set, frozenset, tuple)
_dump = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class CallId(NamedTuple):
    kind: Kind
    name: str
    tag: str
    """The digest of the arguments and the occurrence, or else an id that the author chose."""


def digest(data: object) -> str:
    """Of JSON data, whatever the order of its objects' keys."""
    return _hash(_dump(data))


def step_key(run: str, generation: int, id: CallId) -> str:
    return _hash(f"{run}\n{generation}\n{id.kind}\n{id.name}\n{id.tag}")


def preview(payload: bytes) -> str:
    text = payload[:_PREVIEW].decode(errors="ignore")
    return text if len(payload) <= _PREVIEW else f"{text}..."


def canonical_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], payload: bytes
) -> object:
    """A call's decoded arguments as JSON data, without those that equal their defaults.

    A deploy can then add a parameter or a field with a default, and sets have one order.
    """
    named = checks.signature(function).bind_partial(*args, **kwargs).arguments if args else kwargs
    try:
        return _without_defaults(named, _parameter_defaults(function))
    except PydanticSerializationError:  # a type that only its annotation knows how to encode
        return from_json(payload)


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _canonical(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple | deque):
        return [_canonical(item) for item in value]
    if isinstance(value, Mapping):
        return {_key(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_canonical, value), key=_dump)
    if isinstance(value, BaseModel):
        return _without_defaults(dict(value), _field_defaults(value.__class__))
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _without_defaults(fields, _field_defaults(value.__class__))
    return _canonical(to_jsonable_python(value, bytes_mode="base64"))


def _key(key: Any) -> str:
    data = _canonical(key)
    return data if isinstance(data, str) else _dump(data)


def _without_defaults(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _canonical(value)
        for name, value in values.items()
        if name not in defaults or not same(defaults[name], value)
    }


@lru_cache(maxsize=4096)
def _parameter_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = checks.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not Parameter.empty}


@lru_cache(maxsize=4096)
def _field_defaults(kind: Any) -> dict[str, Any]:
    """Only a factory of an empty container counts: `date.today` has no one default."""
    fields = kind.model_fields if issubclass(kind, BaseModel) else kind.__dataclass_fields__
    return {
        name: field.default_factory()
        if field.default_factory in _EMPTY_FACTORIES
        else field.default
        for name, field in fields.items()
    }
