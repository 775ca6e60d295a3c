"""Annotations so simple that a plain value which fits them certainly loads unchanged.

Such a value skips the trip back from JSON, which costs more than writing it. `sizes.survey` says
whether a value is plain.
"""

from __future__ import annotations

from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from asyncqueue.values.fields import SCALARS

Accepted = dict[type, frozenset[type] | None]
"""The types that an annotation takes. Each maps to the types of its items, or None for any."""


def accepted(hint: Any) -> Accepted:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return dict.fromkeys((*SCALARS, list, dict))
    if hint in (None, NoneType):
        return {NoneType: None}
    if hint in (str, int, float, bool, list, dict):
        return {hint: None}
    if origin in (Union, UnionType):
        options = list(map(accepted, arguments))
        merged = {kind: items for option in options for kind, items in option.items()}
        return merged if all(options) and len(merged) == sum(map(len, options)) else {}
    if arguments and (origin is list or (origin is dict and arguments[0] is str)):
        if arguments[-1] is Any:
            return {origin: None}
        items = accepted(arguments[-1])
        if kinds := frozenset(kind for kind, inner in items.items() if inner is None):
            return {origin: kinds}
    return {}


def fits(value: Any, types: Accepted) -> bool:
    kind = type(value)
    if kind not in types:
        return False
    items = types[kind]
    return items is None or items.issuperset(map(type, value.values() if kind is dict else value))
