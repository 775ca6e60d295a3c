"""Why a value was refused, in words that hold its name and type but never the value itself.

A handler that enqueues a job or calls a step gets these errors, and a worker logs their text.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from asyncqueue.errors import InvalidArguments, PayloadTooLarge
from asyncqueue.values.checks import brief
from asyncqueue.values.fields import COLLECTIONS, SEQUENCES, fields_of
from asyncqueue.values.shapes import same
from asyncqueue.values.signatures import first_line

ROUND_TRIP_ADVICE = (
    "it must read back from its own JSON, which a secret, an excluded or private field, an alias "
    "or a validator may prevent; pass an id or plain data instead"
)
ENCODING_ERRORS = (ValueError, TypeError, RecursionError)
_SHORTEST_HIDDEN = 3


def kind_of(value: Any) -> str:
    """Such as "a str" or "an Order"."""
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"


def too_large(task: str, size: int, limit: int) -> PayloadTooLarge:
    return PayloadTooLarge(
        f"{task}(): the arguments take at least {size:,} bytes, over the limit of {limit:,}; "
        "pass a reference to the data, or raise App(max_payload=...)"
    )


def unencodable(
    task: str, values: Mapping[str, Any], encode: Callable[[Any], object], error: Exception
) -> InvalidArguments:
    """Names the first of the arguments that `encode` fails for."""
    culprit = "an argument"
    for key, value in values.items():
        try:
            encode({key: value})
        except ENCODING_ERRORS:
            culprit = f"argument {brief(key)}"
            break
    reason = hide(first_line(error), values)
    return InvalidArguments(f"{task}(): {culprit} can't be encoded as JSON ({reason})")


def changed(task: str, values: Mapping[str, Any], back: Mapping[str, Any]) -> InvalidArguments:
    for name in values.keys() - back.keys():  # encoding drops what the signature lacks
        return InvalidArguments(f"{task}(): argument '{name}' is not expected")
    name = next((name for name in values if not same(values[name], back[name])), next(iter(values)))
    sent, loaded = first_change(values[name], back[name])
    if type(sent) is type(loaded):
        how, advice = f"{kind_of(sent)} would change", ROUND_TRIP_ADVICE
    else:
        how = f"{kind_of(sent)} would arrive as {kind_of(loaded)}"
        advice = (
            "pass a value of the annotated type, or annotate the parameter with exactly this one"
        )
    return InvalidArguments(
        f"{task}(): argument '{name}' would not reach the handler unchanged ({how}); {advice}"
    )


def first_change(sent: Any, back: Any) -> tuple[Any, Any]:
    """The innermost part of a list, tuple or dict that differs, as sent and as loaded."""
    if type(sent) is type(back) and isinstance(sent, (dict, *SEQUENCES)):
        parts = (sent.items(), back.items()) if isinstance(sent, dict) else (sent, back)
        for part, loaded in zip(*parts, strict=False):
            if not same(part, loaded):
                return first_change(part, loaded)
    return sent, back


def misfit(task: str, error: ValidationError, schema: Any, data: Any) -> InvalidArguments:
    """`data` is the arguments as plain data, which `schema` refused."""
    detail = error.errors(include_url=False)[0]
    path = _path(detail, schema, data)
    if not path:
        problem = "the arguments are not a JSON object"
    elif detail["type"] == "missing":
        problem = f"argument '{path}' is missing"
    elif detail["type"] == "extra_forbidden":
        problem = f"argument '{path}' is not expected"
    else:
        problem = f"argument '{path}' {complaint(error)}, got {kind_of(detail['input'])}"
    return InvalidArguments(f"{task}(): {problem}")


def complaint(error: ValidationError) -> str:
    detail = error.errors(include_url=False)[0]
    message, context = detail["msg"], detail.get("ctx", {})
    if message.startswith("Input should"):
        message = "must" + message.removeprefix("Input should")
        # What follows the comma is a parser's account, which quotes the input.
        return message.split(", ")[0] if detail["type"].endswith("_parsing") else message
    if not context or context.keys() & {"error", "tag", "value", "reason"}:
        message = hide(message, detail["input"])
    return f"is invalid: {message}"


def hide(text: str, value: Any) -> str:
    """A message from a validator or a serializer, without the parts of the value that it quotes."""
    quoted = {part for part in _texts(value) if len(part) >= _SHORTEST_HIDDEN and part in text}
    for part in sorted(quoted, key=len, reverse=True):
        text = text.replace(part, "...")
    return text


def _texts(value: Any) -> Iterator[str]:
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield from (value, repr(value)[1:-1])
        elif isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 200):
            yield str(value)
        elif id(value) not in seen:
            seen.add(id(value))
            parts = value if isinstance(value, Mapping) else fields_of(value) or {}
            pending += value if isinstance(value, COLLECTIONS) else parts.values()


def _path(detail: ErrorDetails, schema: Any, data: Any) -> str:
    """Such as `order.lines.0.price`. A dict's keys are data too, so each is shown as `*`."""
    declared = set(_field_names(schema))
    steps: list[str] = []
    for step in detail["loc"]:
        if isinstance(data, dict) and step in data:
            steps.append(str(step) if step in declared or not steps else "*")
            data = data[step]
        elif isinstance(data, list) and isinstance(step, int) and step < len(data):
            steps.append(str(step))
            data = data[step]
        elif step in declared or isinstance(step, int):  # any other names a member of a union
            steps.append(str(step))
    return ".".join(steps)


def _field_names(schema: Any) -> Iterator[str]:
    """The names and aliases of all the fields in one of pydantic's core schemas."""
    if isinstance(schema, dict):
        if isinstance(fields := schema.get("fields"), dict):
            yield from fields
        yield from (
            name for key in ("name", "validation_alias") if isinstance(name := schema.get(key), str)
        )
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from _field_names(part)
