"""A look through values before they are encoded, so that those far over the limit never are.

A value can be small in memory and huge as JSON, when it holds the same part many times.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from asyncqueue.values.fields import COLLECTIONS, fields_of

LARGEST = 256 << 20
"""The highest `max_payload` that an app can have."""

_DEEPEST = 255
"""pydantic writes nothing that is nested more deeply."""
# Within these two bounds, the JSON reader takes whatever the writer gives it.
_SAFE_DEPTH = 100
_SAFE_INT = 10**100
_LONG = 32
_WORTH_REMEMBERING = 1000
_NOT_PLAIN = 0
"""A key in the walk's record of sizes, which is otherwise keyed by `id`."""


class TooLarge(Exception):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        """The fewest bytes that the JSON can take."""


def survey(values: Collection[Any], limit: int) -> bool:
    """Whether the values are plain: made of JSON's own types alone, and of no subclass of them.

    Raises `TooLarge` if their JSON can't fit in `limit` bytes, and ValueError if it has no end.
    """
    seen: dict[int, int] = {}
    _size(values, limit, seen, 0)
    return _NOT_PLAIN not in seen


def _size(values: Collection[Any], limit: int, seen: dict[int, int], depth: int) -> int:
    """The fewest bytes that these values take. Every job's arguments pass through this loop."""
    if depth > _SAFE_DEPTH:
        seen[_NOT_PLAIN] = 0
        if depth > _DEEPEST:
            raise ValueError("it contains itself, or is nested too deeply")
    size = len(values)
    if size > _LONG:  # a long list of one type is measured without a step in Python for each item
        kinds = set(map(type, values))
        if kinds == {str}:
            size, values = size + sum(map(len, values)), ()
        elif kinds == {float} or (kinds == {int} and max(map(abs, values)) < _SAFE_INT):
            values = ()
    for value in values:
        kind = type(value)
        if kind is str:
            size += len(value) + 1
        elif kind is int:
            if abs(value) > _SAFE_INT:
                seen[_NOT_PLAIN] = 0
                size += value.bit_length() // 4
        elif kind is float or kind is bool or value is None:
            size += 2
        else:
            if seen and id(value) in seen:
                size += seen[id(value)]
            else:
                if kind is dict:
                    own = _size(value.values(), limit, seen, depth + 1)
                    for key in value:
                        if type(key) is str:
                            own += len(key) + 4
                        else:
                            seen[_NOT_PLAIN] = 0
                elif kind is list:
                    own = _size(value, limit, seen, depth + 1)
                else:
                    seen[_NOT_PLAIN] = 0
                    own = _size_of_other(value, limit, seen, depth + 1)
                if own > _WORTH_REMEMBERING:
                    seen[id(value)] = own
                size += own
            if size > limit:
                break
    if size > limit:
        raise TooLarge(size)
    return size


def _size_of_other(value: Any, limit: int, seen: dict[int, int], depth: int) -> int:
    if (fields := fields_of(value)) is not None:
        return _size(fields.values(), limit, seen, depth)
    if isinstance(value, (str, bytes, bytearray)):
        return len(value)
    if isinstance(value, COLLECTIONS):
        return _size(value, limit, seen, depth)
    if isinstance(value, Mapping):
        return _size([*value, *value.values()], limit, seen, depth)
    if isinstance(value, Iterator):  # encoding would use it up, and it may have no end
        raise ValueError(f"a {type(value).__name__} can be read only once; make a list of it")
    return 0
