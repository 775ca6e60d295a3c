"""One order for a set's members, in every process. Python's own depends on the hash seed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

from asyncqueue.values.fields import SCALARS, SEQUENCES, SETS, fields_of, refilled, set_field


def in_order(members: Iterable[Any]) -> list[Any]:
    """Sorted, though the members may be of several types, or of one that has no order."""
    return sorted(members, key=_rank)


def _rank(value: Any) -> tuple[int, Any]:
    if isinstance(value, Enum):
        return _rank(value.value)
    if isinstance(value, int | float) and value == value:  # NaN has no place among numbers
        return 0, value
    if isinstance(value, str):
        return 1, value
    if isinstance(value, SETS):
        return 2, sorted(map(_rank, value))
    if isinstance(value, SEQUENCES):
        return 2, list(map(_rank, value))
    if (fields := fields_of(value)) is not None:
        return 3, (type(value).__name__, list(map(_rank, fields.values())))
    return 4, str(value)


def _stable(kind: Any) -> Any:
    """A subclass of `set` or `frozenset` that iterates in order, as do the sets made from it."""

    def iterate(self: Any) -> Iterator[Any]:
        return iter(in_order(kind.__iter__(self)))

    def show(self: Any) -> str:
        members = "{" + ", ".join(map(repr, self)) + "}" if self else ""
        return members if members and kind is set else f"{kind.__name__}({members})"

    def pop(self: Any) -> Any:
        if not self:
            raise KeyError("pop from an empty set")
        self.remove(first := min(kind.__iter__(self), key=_rank))
        return first

    def deriving(name: str) -> Any:
        def derive(self: Any, *others: Any) -> Any:
            made = getattr(kind, name)(self, *others)
            return made if made is NotImplemented else type(self)(made)

        return derive

    operators = [f"__{side}{name}__" for name in ("or", "and", "sub", "xor") for side in ("", "r")]
    methods = ["copy", "union", "intersection", "difference", "symmetric_difference"]
    namespace = {name: deriving(name) for name in (*operators, *methods)}
    namespace |= {"__iter__": iterate, "__repr__": show, "__slots__": ()}
    if kind is set:
        namespace["pop"] = pop
    return type(f"Stable{kind.__name__.title()}", (kind,), namespace)


StableSet = _stable(set)
StableFrozenset = _stable(frozenset)


def with_stable_sets(value: Any) -> Any:
    """A value that was just decoded, changed so that each set in it iterates in order."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, SETS):
        stable = StableSet if isinstance(value, set) else StableFrozenset
        return stable(map(with_stable_sets, value))
    if isinstance(value, SEQUENCES):
        return refilled(value, list(map(with_stable_sets, value)))
    if isinstance(value, dict):
        items = [(with_stable_sets(key), with_stable_sets(item)) for key, item in value.items()]
        value.clear()
        for key, item in items:
            value[key] = item
        return value
    for name, field in (fields_of(value) or {}).items():
        if (changed := with_stable_sets(field)) is not field:
            set_field(value, name, changed)
    return value
