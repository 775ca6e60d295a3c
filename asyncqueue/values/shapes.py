"""One type's way to JSON and back, and the test that a value made the trip unchanged."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, time
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter
from typing_extensions import TypeAliasType

from asyncqueue.values import details
from asyncqueue.values.details import SEPARATOR
from asyncqueue.values.fields import COLLECTIONS, SCALARS, SEQUENCES, SETS, fields_of
from asyncqueue.values.sets import in_order
from asyncqueue.values.sizes import TooLarge

_CONFIG = ConfigDict(
    ser_json_bytes="base64",
    val_json_bytes="base64",
    ser_json_inf_nan="constants",
    validate_by_name=True,
)
_OTHER_FORMS = (
    # A model may read only its aliases: one has another field's name, or a validator or an
    # `__init__` of its own looks them up.
    {"by_alias": True},
    # A model may refuse its own defaults, as with `size: int = None`, or check what is set.
    {"exclude_unset": True},
    {"by_alias": True, "exclude_unset": True},
)
_alias: Callable[[str, Any], Any] = TypeAliasType


class Changed(Exception):
    """A value came back from JSON as another, `back`."""

    def __init__(self, back: Any) -> None:
        super().__init__()
        self.back = back


class Shape:
    def __init__(self, hint: Any) -> None:
        # Behind an alias, since pydantic refuses a configuration for a bare model or dataclass.
        adapter: TypeAdapter[Any] = TypeAdapter(_alias("Shape", hint), config=_CONFIG)
        adapter.rebuild(raise_errors=True)
        self.schema = adapter.core_schema
        self._validator, self._serializer = adapter.validator, adapter.serializer
        self.dump_plain: Callable[[Any], bytes] = self._serializer.to_json
        """`dump` for a plain value that fits, to which none of the options makes a difference."""

    def dump(self, value: Any, by_alias: bool = False, exclude_unset: bool = False) -> bytes:
        return self._serializer.to_json(
            value, by_alias=by_alias, exclude_unset=exclude_unset, round_trip=True, warnings=False
        )

    def load(self, data: bytes) -> Any:
        if SEPARATOR in data:
            return details.restore(self.load(details.json_of(data)), data)
        return self._validator.validate_json(data, by_name=True)

    def encode(self, value: Any, limit: int, *, plain: bool, partial: bool = False) -> bytes:
        """Data that loads as `value`. Raises `Changed`, `TooLarge`, or what pydantic raises.

        `plain` is the answer of `sizes.survey`. With `partial`, the value is a dict that may load
        with more keys: the defaults that annotations supply.
        """
        try:
            return self._checked(value, self.dump(value), limit, plain, partial)
        except TooLarge:
            raise
        except Exception:
            for form in () if plain else _OTHER_FORMS:
                with suppress(Exception):
                    data = self._checked(value, self.dump(value, **form), limit, plain, partial)
                    if "exclude_unset" not in form or not _uses_factory(value):
                        return data
            raise

    def _checked(self, value: Any, json: bytes, limit: int, plain: bool, partial: bool) -> bytes:
        if len(json) > limit:  # before loading it, which takes many times its size in memory
            raise TooLarge(len(json))
        back = self._validator.validate_json(json, by_name=True)
        if plain and value == back:
            return json
        if partial and len(back) > len(value):
            back = {key: back[key] for key in back if key in value}
        if not same(value, back):
            raise Changed(back)
        return details.attach(json, value, back)


def same(sent: Any, back: Any) -> bool:
    """Equality, except that NaN equals NaN, a time equals itself in any zone with its offset, and
    models and dataclasses compare by all their fields, whatever their `__eq__` looks at."""
    if type(sent) in SCALARS and type(back) in SCALARS:
        return bool(sent == back) or (isinstance(sent, float) and _both_nan(sent, back))
    if isinstance(sent, dict) and isinstance(back, dict):
        if sent.keys() != back.keys():
            return same(list(sent.items()), list(back.items()))
        if SCALARS.issuperset(map(type, sent.values())) and sent == back:
            return True
        return all(map(same, sent.values(), map(back.__getitem__, sent)))
    if (fields := fields_of(sent)) is not None:
        same_class = type(sent) is type(back) or _class_of(sent) is _class_of(back)
        return same_class and same(fields, fields_of(back))
    if isinstance(sent, COLLECTIONS) and isinstance(back, COLLECTIONS):
        if SCALARS.issuperset(map(type, sent)) and sent == back:
            return True
        if isinstance(sent, SETS) and isinstance(back, SETS):
            return same(in_order(sent), in_order(back))
        same_kind = any(isinstance(sent, kind) and isinstance(back, kind) for kind in SEQUENCES)
        return same_kind and len(sent) == len(back) and all(map(same, sent, back))
    try:
        if sent == back:
            return True
    except Exception:
        return False
    # Around a change of the clocks, Python calls a time unequal to all those of other zones.
    both_times = isinstance(sent, datetime | time) and isinstance(back, datetime | time)
    return both_times and sent.isoformat() == back.isoformat()


def _both_nan(sent: float, back: Any) -> bool:
    return math.isnan(sent) and isinstance(back, float) and math.isnan(back)


def _class_of(record: Any) -> type:
    """`Box(item=1)` loads as a `Box[int]`, which is the same class to its users."""
    generic = record.__pydantic_generic_metadata__ if isinstance(record, BaseModel) else None
    return (generic and generic["origin"]) or type(record)


def _uses_factory(value: Any) -> bool:
    """Whether a model in the value has an unset field that a factory filled. Left out of the JSON,
    such a field as `date.today` would be made again by the worker, and differently."""
    if isinstance(value, BaseModel) and any(
        field.default_factory not in (None, list, dict, set, frozenset, tuple)
        for name, field in type(value).model_fields.items()
        if name not in value.model_fields_set
    ):
        return True
    if isinstance(value, COLLECTIONS):
        return any(map(_uses_factory, value))
    parts = value if isinstance(value, Mapping) else fields_of(value) or {}
    return any(map(_uses_factory, parts.values()))
