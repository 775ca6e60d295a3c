"""Arguments and results as plain JSON data, where there is no signature to go by.

A date or a UUID becomes its JSON text, which the handler's annotation reads back. A value that JSON
can't carry whole, such as a secret or a model with an excluded field, is refused.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic_core import from_json, to_json

from asyncqueue.errors import InvalidArguments
from asyncqueue.values import details, refusals
from asyncqueue.values.checks import brief
from asyncqueue.values.details import json_of
from asyncqueue.values.fields import COLLECTIONS, SCALARS
from asyncqueue.values.shapes import Shape, same
from asyncqueue.values.sizes import LARGEST, TooLarge, survey

__all__ = ["decode_data", "encode_data", "is_misread", "json_of"]

_shape_of: Callable[[Any], Shape] = lru_cache(maxsize=256)(Shape)


def encode_data(name: str, arguments: Mapping[str, Any], limit: int = LARGEST) -> bytes:
    """Arguments for a task known only by name. The worker validates them."""
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise InvalidArguments(
            f"{name}(): arguments must map parameter names to values, "
            f"got {refusals.kind_of(arguments)}"
        )
    values = dict(arguments)
    try:
        payload, plain = _encode(values, limit)
    except TooLarge as excess:
        raise refusals.too_large(name, excess.size, limit) from None
    except refusals.ENCODING_ERRORS as error:
        raise refusals.unencodable(name, values, partial(_encode, limit=limit), error) from None
    for key, value in () if plain else values.items():
        if not _survives(value, by_alias=True):
            if _survives(values, by_alias=False):  # a model that writes an alias it doesn't read
                return details.attach(_dump(values, by_alias=False), values)
            raise InvalidArguments(
                f"{name}(): argument {brief(key)} would not reach the handler unchanged; "
                + refusals.ROUND_TRIP_ADVICE
            )
    return payload


def decode_data(data: bytes) -> Any:
    """Stored arguments or a result as plain data. None if there is none, or it is damaged."""
    try:
        return from_json(json_of(data)) if data else None
    except ValueError:
        return None


def is_misread(sent: Any, back: Any) -> bool:
    """Whether an annotation read bytes as their base64 text, or a subclass as its parent."""
    if type(sent) in SCALARS:
        return False
    if isinstance(sent, bytes | bytearray):
        return isinstance(back, str)
    if isinstance(sent, BaseModel) or dataclasses.is_dataclass(sent):
        return type(sent) is not type(back) and isinstance(sent, type(back))
    if isinstance(sent, dict) and isinstance(back, dict) and sent.keys() != back.keys():
        return any(map(is_misread, sent.items(), back.items()))
    if isinstance(sent, dict):
        fields = back if isinstance(back, dict) else getattr(back, "__dict__", {})
        return any(is_misread(sent[key], fields[key]) for key in sent.keys() & fields.keys())
    if isinstance(sent, COLLECTIONS) and isinstance(back, COLLECTIONS):
        return any(map(is_misread, sent, back))
    return False


def _encode(values: dict[str, Any], limit: int) -> tuple[bytes, bool]:
    plain = survey(values.values(), limit)
    payload = _dump(values, by_alias=True)
    if not plain and len(payload) <= limit:
        payload = details.attach(payload, values)
    if len(payload) > limit:
        raise TooLarge(len(payload))
    return payload, plain


def _dump(value: Any, *, by_alias: bool) -> bytes:
    return to_json(value, bytes_mode="base64", round_trip=True, by_alias=by_alias)


def _survives(value: Any, *, by_alias: bool) -> bool:
    """Whether the JSON of a value, which can be dumped, holds all that the value does."""
    parts: Iterable[Any] = ()
    if isinstance(value, dict):
        if not SCALARS.issuperset(kinds := set(map(type, value))) or len(kinds) > 1:
            keys = from_json(_dump(dict.fromkeys(value), by_alias=by_alias))
            if len(keys) < len(value):  # such as 1 and "1"
                return False
        parts = value.values()
    elif isinstance(value, COLLECTIONS):
        parts = value
    elif isinstance(value, Secret | SecretStr | SecretBytes):
        return False
    elif isinstance(value, BaseModel) or is_pydantic_dataclass(type(value)):
        try:
            return same(value, _shape_of(type(value)).load(_dump(value, by_alias=by_alias)))
        except Exception:
            return False
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return all(type(part) in SCALARS or _survives(part, by_alias=by_alias) for part in parts)
