"""What a value's JSON leaves out, and a direct call would have kept.

These details are stored after the JSON, as a tree of dicts with the shape of the value. A value
that has none is stored as its JSON alone. Each node may have these keys:

    zone, name, fold   of a time: its IANA zone, or the name of its fixed offset; and its fold
    unset, set         of a model: the fields to take out of `model_fields_set`, or to add to it
    enum               the module and class of an enum member that is also a str or a number
    mapping, factory   a Counter, an OrderedDict, or a defaultdict and its factory
    maxlen             of a deque
    in                 the nodes of fields and a dict's values, by name, or of items, by index
    members            the nodes of a set's members, by index in the order of `sets.in_order`
    pairs              for a dict whose keys aren't all text, the node of `list(value.items())`

A detail that no longer fits, because a deploy has changed the value's type, is passed over.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, time, timezone
from enum import Enum
from itertools import chain, repeat
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from asyncqueue.values.fields import SCALARS, SEQUENCES, SETS, fields_of, refilled, set_field
from asyncqueue.values.sets import in_order

SEPARATOR = 0x1E
"""ASCII's record separator, which JSON never holds unescaped."""

Node = dict[str, Any]

_TIMES = (datetime, time)
_TEXT = frozenset({str})
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, defaultdict)}
_FACTORIES = {kind.__name__: kind for kind in (list, set, dict, int, float, str, bool, Counter)}


def attach(json: bytes, sent: Any, back: Any = None) -> bytes:
    """The stored form of `sent`. `back` is what its JSON loads as, if the annotation is known.

    Raises ValueError for a detail that can't be stored.
    """
    node = _describe(sent, back)
    return b"%b%c%b" % (json, SEPARATOR, to_json(node)) if node else json


def json_of(data: bytes) -> bytes:
    """Stored arguments or a stored result, without their details."""
    return data[: data.index(SEPARATOR)] if SEPARATOR in data else data


def restore(value: Any, data: bytes) -> Any:
    """Give the details in `data` back to the value that was loaded from its JSON."""
    try:
        return _restore(value, from_json(data[data.index(SEPARATOR) + 1 :]))
    except (TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"its stored details can't be read ({type(error).__name__})") from None


def _describe(sent: Any, back: Any) -> Node:
    if type(sent) is dict:
        return _describe_mapping(sent, back)
    if isinstance(sent, Enum):
        # JSON has only the member's value, and only an annotation that names the enum converts it.
        if isinstance(sent, str | int | float) and type(back) is not type(sent):
            return {"enum": [type(sent).__module__, type(sent).__qualname__]}
        return {}
    if (fields := fields_of(sent)) is not None:
        node = _by_name(fields, fields_of(back) or {})
        return node | _describe_model(sent, back) if isinstance(sent, BaseModel) else node
    if isinstance(sent, _TIMES):
        return _describe_time(sent, back)
    if isinstance(sent, SEQUENCES):
        node = _by_index("in", sent, back if isinstance(back, SEQUENCES) else ())
        if isinstance(sent, deque) and sent.maxlen is not None:
            node["maxlen"] = sent.maxlen
        return node
    if isinstance(sent, SETS) and not SCALARS.issuperset(map(type, sent)):
        loaded = back if isinstance(back, SETS) else ()
        return _by_index("members", in_order(sent), in_order(loaded))
    return _describe_mapping(sent, back) if isinstance(sent, Mapping) else {}


def _describe_model(sent: BaseModel, back: Any) -> Node:
    given = sent.model_fields_set
    loaded = back.model_fields_set if isinstance(back, BaseModel) else {*type(sent).model_fields}
    if given == loaded:
        return {}
    changes = {"unset": sorted(loaded - given), "set": sorted(given - loaded)}
    return {key: names for key, names in changes.items() if names}


def _describe_time(sent: datetime | time, back: Any) -> Node:
    node: Node = {"fold": 1} if sent.fold else {}
    zone, loaded = sent.tzinfo, isinstance(back, _TIMES)
    if loaded and back.utcoffset() != sent.utcoffset():
        return {}  # the annotation has a validator that converts it to a zone of its own choice
    if isinstance(zone, ZoneInfo) and zone.key:
        node["zone"] = zone.key
    elif zone is not None and zone.utcoffset(None) is None:
        raise ValueError(
            f"its time zone is a {type(zone).__module__.partition('.')[0]} object that can't be "
            "stored; convert it with astimezone(ZoneInfo(name))"
        )
    elif (name := sent.tzname()) and name != (back.tzname() if loaded else "UTC"):
        node["name"] = name
    return node


def _describe_mapping(sent: Mapping[Any, Any], back: Any) -> Node:
    back = back if isinstance(back, dict) else {}
    if _TEXT.issuperset(map(type, sent)):
        node = _by_name(sent, back)
    else:
        # A TypedDict loads in the order of its fields, which may not be the one it was sent in.
        keys = {key: key for key in sent}
        order = [keys[key] for key in back] if keys.keys() == back.keys() else keys
        pairs = _describe([(key, sent[key]) for key in order], list(back.items()))
        node = {"pairs": pairs} if pairs else {}
    if (kind := type(sent)) is dict:
        return node
    if isinstance(sent, defaultdict):
        factory = getattr(sent.default_factory, "__name__", "")
        if _FACTORIES.get(factory) is sent.default_factory:
            node |= {"mapping": "defaultdict", "factory": factory}
    elif kind in _MAPPINGS.values() and type(back) is not kind:
        node["mapping"] = kind.__name__
    return node


def _by_name(sent: Mapping[str, Any], back: Mapping[str, Any]) -> Node:
    nodes = {
        name: node
        for name, part in sent.items()
        if type(part) not in SCALARS and (node := _describe(part, back.get(name)))
    }
    return {"in": nodes} if nodes else {}


def _by_index(key: str, sent: Iterable[Any], back: Iterable[Any]) -> Node:
    nodes = {
        str(index): node
        for index, (part, loaded) in enumerate(zip(sent, chain(back, repeat(None)), strict=False))
        if type(part) not in SCALARS and (node := _describe(part, loaded))
    }
    return {key: nodes} if nodes else {}


def _restore(value: Any, node: Node) -> Any:
    if type(value) in SCALARS:
        return _restore_enum(value, *node["enum"]) if "enum" in node else value
    if isinstance(value, _TIMES):
        return _restore_time(value, node)
    if isinstance(value, SEQUENCES):
        _refuse_misplaced(node.get("members"))
        value = refilled(value, _restore_items(list(value), node.get("in", {})))
        if isinstance(value, deque) and "maxlen" in node:
            return deque(value, node["maxlen"])
        return value
    if isinstance(value, SETS):
        _refuse_misplaced(node.get("in"))
        return type(value)(_restore_items(in_order(value), node.get("members", {})))
    if isinstance(value, dict):
        return _restore_mapping(value, node)
    fields = fields_of(value) or {}
    for name, part in node.get("in", {}).items():
        if (field := name if name in fields else _field_with_alias(value, name)) in fields:
            set_field(value, field, _restore(fields[field], part))
    if isinstance(value, BaseModel):
        value.model_fields_set.difference_update(node.get("unset", ()))
        value.model_fields_set.update(fields.keys() & node.get("set", ()))
    return value


def _refuse_misplaced(nodes: Node | None) -> None:
    """A call by name may give a list for a set, or the reverse, and the indexes then differ."""
    if nodes and any(key in to_json(nodes) for key in (b'"zone":', b'"unset":')):
        raise ValueError(
            "a list in place of a set, or the reverse, would lose its items' time zones or unset "
            "fields; pass the annotated type"
        )


def _restore_items(items: list[Any], nodes: Node) -> list[Any]:
    for index, item in enumerate(items):
        if node := nodes.get(str(index)):
            items[index] = _restore(item, node)
    return items


def _restore_mapping(value: dict[Any, Any], node: Node) -> dict[Any, Any]:
    if "pairs" in node:
        pairs = _restore(list(value.items()), node["pairs"])
        value.clear()
        for key, item in pairs:
            value[key] = item
    for name, part in node.get("in", {}).items():
        if name in value:
            value[name] = _restore(value[name], part)
    if "factory" in node:
        return defaultdict(_FACTORIES.get(node["factory"]), value)
    return _MAPPINGS[node["mapping"]](value) if "mapping" in node else value


def _restore_time(value: datetime | time, node: Node) -> datetime | time:
    value, offset = value.replace(fold=node.get("fold", 0)), value.utcoffset()
    if "name" in node and offset is not None:
        return value.replace(tzinfo=timezone(offset, node["name"]))
    if "zone" not in node:
        return value
    zoned = value.replace(tzinfo=(zone := ZoneInfo(node["zone"])))
    if isinstance(value, datetime) and zoned.utcoffset() != offset:
        return value.astimezone(zone)  # the zone's rules have changed since; the instant stands
    return zoned


def _restore_enum(value: Any, module: str, name: str) -> Any:
    """Stored text never causes an import: the enum is looked for among those that exist."""
    for kind in reversed(list(_subclasses(Enum))):
        # A module is `__main__` in the process that runs it, and has its own name in the others.
        modules = {module, kind.__module__}
        if kind.__qualname__ == name and (len(modules) == 1 or "__main__" in modules):
            with suppress(ValueError):
                return kind(value)
    return value


def _subclasses(kind: type[Enum]) -> Iterator[type[Enum]]:
    for subclass in type.__subclasses__(kind):
        yield subclass
        yield from _subclasses(subclass)


def _field_with_alias(value: Any, alias: str) -> str:
    """A call by name may give a model as a dict, whose keys are then the fields' aliases."""
    fields = type(value).model_fields if isinstance(value, BaseModel) else {}
    return next((name for name, field in fields.items() if field.validation_alias == alias), "")
