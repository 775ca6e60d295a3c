"""Values and exceptions as JSON data, with the types that Celery's JSON keeps."""

from __future__ import annotations

import base64
import json
import math
import sys
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from asyncqueue.celery.exceptions import EncodeError

TAG = "__celery__"
"""The key that marks an object as something other than a dict."""

_AS_THEY_ARE = frozenset({str, int, bool, type(None)})
_WRITERS: list[tuple[type, Callable[[Any], str]]] = [
    (datetime, datetime.isoformat),  # before date, its base class
    (date, date.isoformat),
    (time, time.isoformat),
    (Decimal, str),
    (UUID, str),
    (bytes, lambda value: base64.b64encode(value).decode()),
    (float, float.__repr__),  # JSON has no NaN or infinity
]
_READERS: dict[str, Callable[[Any], Any]] = {
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "Decimal": Decimal,
    "UUID": UUID,
    "bytes": base64.b64decode,
    "float": float,
    "dict": lambda pairs: {key: unpack(value) for key, value in pairs},
}


def pack(value: Any) -> Any:
    """Tuples become lists, and keys become text. Raises `EncodeError`."""
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, list | tuple):
        return [pack(item) for item in value]
    if isinstance(value, dict):
        packed = {_key(key): pack(item) for key, item in value.items()}
        return {TAG: "dict", "value": [*map(list, packed.items())]} if TAG in packed else packed
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value if type(value) is float else json.loads(json.dumps(value))
    if hasattr(value, "__json__"):
        return pack(value.__json__())
    for kind, write in _WRITERS:
        if isinstance(value, kind):
            return {TAG: kind.__name__, "value": write(value)}
    if (lazy := sys.modules.get("django.utils.functional")) and isinstance(value, lazy.Promise):
        return str(value)
    raise EncodeError(f"Object of type {type(value).__name__} is not JSON serializable")


def unpack(data: Any) -> Any:
    if isinstance(data, list):
        return [unpack(item) for item in data]
    if not isinstance(data, dict):
        return data
    if TAG in data:
        return _READERS[data[TAG]](data["value"])
    return {key: unpack(item) for key, item in data.items()}


def _key(key: object) -> str:
    if isinstance(key, str):
        return str.__str__(key)
    if key is None or isinstance(key, int | float):
        return json.dumps(key)
    raise EncodeError(f"keys must be str, int, float, bool or None, not {type(key).__name__}")


def pack_exception(error: BaseException) -> dict[str, Any]:
    def argument(value: object) -> Any:
        try:
            return pack(value)
        except (EncodeError, RecursionError):
            return repr(value)

    kind = type(error)
    arguments = [argument(value) for value in error.args]
    return {"exc_module": kind.__module__, "exc_type": kind.__qualname__, "exc_message": arguments}


def unpack_exception(data: dict[str, Any]) -> BaseException:
    """Nothing is imported, and only an exception class is ever called."""
    module, name = data.get("exc_module", "builtins"), data["exc_type"]
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, part, None)
    if not (isinstance(kind, type) and issubclass(kind, BaseException)):
        kind = type(name, (Exception,), {"__module__": module})
    message = unpack(data.get("exc_message", []))
    try:
        error: BaseException = kind(*message) if isinstance(message, list) else kind(message)
    except Exception:
        error = Exception(f"{kind}({message})")
    return error
