"""How a call is recognised from one replay to the next, in any process and after a deploy."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from inspect import Parameter
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from asyncqueue.values import checks
from asyncqueue.values.data import decode_data, json_of
from asyncqueue.values.shapes import same

Kind = Literal["step", "sleep", "signal", "child", "gather", "limiter", "patch", "cancel"]

_PREVIEW = 200
_SCALARS = frozenset({str, int, float, bool, type(None)})
_EMPTY_FACTORIES = (list, dict, set, frozenset, tuple)
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_dump = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class CallId(NamedTuple):
    kind: Kind
    name: str
    tag: str
    """The digest of the arguments and the occurrence, or else an id that the author chose."""


class Digests(NamedTuple):
    """Two views of a call's arguments. A call is a recorded one if either view is the same."""

    effective: str
    """Without what equals its default. It survives a new parameter or field with a default."""
    given: str
    """What the code passed. It survives a change of a default, and a new field with a factory."""

    @classmethod
    def plain(cls, text: str) -> Digests:
        return cls(text, text)

    @classmethod
    def of(cls, effective: object, given: object) -> Digests:
        first = digest(effective)
        return cls(first, first if given == effective else digest(given))


CANCEL = CallId("cancel", "cancel", "")
TIMER = "asyncio timer"
"""The name in the history of one of asyncio's timers, which is recorded only if it fires."""


def is_timer(id: CallId) -> bool:
    return id.kind == "sleep" and id.name == TIMER


def digest(data: object) -> str:
    """Of JSON data, whatever the order of its objects' keys."""
    return _hash(_dump(data))


def step_key(run: str, generation: int, id: CallId) -> str:
    return _hash(f"{run}\n{generation}\n{id.kind}\n{id.name}\n{id.tag}")


def preview(payload: bytes) -> str:
    data = json_of(payload[: _PREVIEW + 1])
    text = data[:_PREVIEW].decode(errors="ignore")
    return text if len(data) <= _PREVIEW else f"{text}..."


def canonical_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], payload: bytes
) -> tuple[object, object]:
    """A call's decoded arguments as JSON data, in the two views of `Digests`."""
    named = checks.signature(function).bind_partial(*args, **kwargs).arguments if args else kwargs
    defaults = _parameter_defaults(function)
    if _SCALARS.issuperset(map(type, named.values())) and defaults.keys().isdisjoint(named):
        return (data := dict(named)), data
    try:
        effective = _without_defaults(named, defaults, given=False)
        return effective, _without_defaults(named, {}, given=True)
    except PydanticSerializationError:  # a type that only its annotation knows how to encode
        return (stored := decode_data(payload)), stored


def describe_values(values: Mapping[str, object]) -> str:
    """Any objects as text that is the same in every process, as far as they allow."""
    parts = []
    for name, value in values.items():
        try:
            parts.append((name, _canonical(value, given=True)))
        except (PydanticSerializationError, TypeError, ValueError, RecursionError):
            parts.append((name, _ADDRESS.sub("", repr(value))))
    return _dump(parts)


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _canonical(value: Any, given: bool) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple | deque):
        return [_canonical(item, given) for item in value]
    if isinstance(value, Mapping):
        return {_key(key): _canonical(item, given) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted((_canonical(item, given) for item in value), key=_dump)
    if isinstance(value, BaseModel):
        fields = dict(value)
        if given:
            return _without_defaults({n: fields[n] for n in value.model_fields_set}, {}, given)
        return _without_defaults(fields, _field_defaults(value.__class__), given)
    if dataclasses.is_dataclass(value):
        fields = {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if not given or field.default_factory is dataclasses.MISSING
        }
        return _without_defaults(fields, {} if given else _field_defaults(value.__class__), given)
    if isinstance(value, Iterator):  # to read it would use it up
        raise PydanticSerializationError("an iterator")
    return _canonical(to_jsonable_python(value, bytes_mode="base64"), given)


def _key(key: Any) -> str:
    data = _canonical(key, given=False)
    return data if isinstance(data, str) else _dump(data)


def _without_defaults(
    values: Mapping[str, Any], defaults: Mapping[str, Any], given: bool
) -> dict[str, Any]:
    return {
        name: _canonical(value, given)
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
