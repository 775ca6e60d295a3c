"""One type's way to JSON and back, and the test that a value made the trip unchanged."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter
from typing_extensions import TypeAliasType

_CONFIG = ConfigDict(
    ser_json_bytes="base64",
    val_json_bytes="base64",
    ser_json_inf_nan="constants",
    validate_by_name=True,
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
        self._validator, self._serializer = adapter.validator, adapter.serializer

    def dump(self, value: Any, *, by_alias: bool = False) -> bytes:
        return self._serializer.to_json(value, by_alias=by_alias, round_trip=True, warnings=False)

    def load(self, data: bytes) -> Any:
        return self._validator.validate_json(data, by_name=True)

    def encode(self, value: Any, unchanged: Callable[[Any, Any], bool]) -> bytes:
        """JSON that loads as `value`. Raises `Changed`, or whatever dumping or loading raises."""
        try:
            # `dump` and `load`, written out because every job passes through here.
            data = self._serializer.to_json(value, by_alias=False, round_trip=True, warnings=False)
            back = self._validator.validate_json(data, by_name=True)
            if unchanged(value, back):
                return data
            raise Changed(back)
        except Exception:
            # A model may read only its aliases: one has another field's name, or a validator or an
            # `__init__` of its own looks them up.
            with suppress(Exception):
                data = self.dump(value, by_alias=True)
                if unchanged(value, self.load(data)):
                    return data
            raise


def same(sent: Any, back: Any) -> bool:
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
            return same(list(sent.items()), list(back.items()))
        return all(same(sent[key], back[key]) for key in sent)
    if type(sent) is not type(back):
        return False
    if isinstance(sent, float):
        return math.isnan(sent) and math.isnan(back)
    if isinstance(sent, set | frozenset):
        return same(sorted(sent - back, key=str), sorted(back - sent, key=str))
    if isinstance(sent, list | tuple | deque):
        return len(sent) == len(back) and all(map(same, sent, back))
    if isinstance(sent, BaseModel):
        return same(dict(sent), dict(back)) and same(
            sent.__pydantic_private__, back.__pydantic_private__
        )
    if dataclasses.is_dataclass(sent):
        names = [field.name for field in dataclasses.fields(sent)]
        return all(same(getattr(sent, name), getattr(back, name)) for name in names)
    return False
