"""The fields of models and dataclasses, read and written in one way for both."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import KeysView
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

SCALARS: frozenset[type] = frozenset({str, int, float, bool, type(None)})
SEQUENCES = (list, tuple, deque)
SETS = (set, frozenset)
COLLECTIONS = (*SEQUENCES, *SETS)


def fields_of(value: Any) -> dict[str, Any] | None:
    """A dataclass's fields, or a model's with its extra and private ones. None for other values."""
    kind: Any = type(value)
    is_model, names = _layout(kind)
    if names is None:
        return None
    if not is_model:
        return {name: getattr(value, name, None) for name in names}
    fields: dict[str, Any] = value.__dict__
    if fields.keys() != names:  # it also holds cached properties
        fields = {name: field for name, field in fields.items() if name in names}
    if value.__pydantic_extra__ or value.__pydantic_private__:
        return fields | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    return fields


@lru_cache(maxsize=1024)
def _layout(kind: Any) -> tuple[bool, KeysView[str] | None]:
    if issubclass(kind, BaseModel):
        return True, kind.model_fields.keys()
    if dataclasses.is_dataclass(kind):
        return False, dict.fromkeys(field.name for field in dataclasses.fields(kind)).keys()
    return False, None


def set_field(record: Any, name: str, value: Any) -> None:
    """Replace a field without validating it or counting it as set, even in a frozen record."""
    if isinstance(record, BaseModel):
        for state in (record.__dict__, record.model_extra, record.__pydantic_private__):
            if state is not None and name in state:
                state[name] = value
    else:
        object.__setattr__(record, name, value)


def refilled(sequence: Any, items: list[Any]) -> Any:
    """The list, deque or tuple with these items in place of its own. Only a tuple is copied."""
    if isinstance(sequence, tuple):
        return tuple.__new__(type(sequence), items)  # a named tuple keeps its class
    sequence.clear()
    sequence.extend(items)
    return sequence
