"""Sending a workflow a signal that someone has typed as JSON.

The workflow records the type of each signal that it waits for, as a JSON Schema, so a value is
checked even by a process that has none of its code.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from functools import partial
from typing import Any
from uuid import UUID

from pydantic import TypeAdapter

from asyncqueue.api.app import App
from asyncqueue.durable.control.reading import AwaitedSignal, WorkflowInfo
from asyncqueue.durable.runtime.signals import Signal, declared
from asyncqueue.errors import InvalidArguments
from asyncqueue.operations import formats, parsing
from asyncqueue.values import checks
from asyncqueue.values.model import JobInfo

_DEEPEST = 6
_FORMATS = {"date-time": datetime, "date": date, "time": time, "duration": timedelta, "uuid": UUID}
"""Text in these formats is checked as the workflow will read it."""


def find_awaited(workflow: WorkflowInfo | None, name: str) -> AwaitedSignal | None:
    return (
        next((each for each in workflow.awaited if each.name == name), None) if workflow else None
    )


def awaited_since(workflow: WorkflowInfo, name: str, moment: datetime) -> bool:
    """Whether a wait for this signal that had begun by then is still open. An answer to an earlier
    wait must not go to a later one."""
    waits = (step for step in workflow.steps if (step.kind, step.name) == ("signal", name))
    return any(step.state == "waiting" and step.started_at <= moment for step in waits)


async def send_typed(
    app: App, job: JobInfo, name: str, text: str, awaited: AwaitedSignal | None, id: str | None
) -> bool:
    """False if the job takes no more signals. Raises `InvalidArguments` for a wrong value."""
    try:
        value = parsing.json_value(parsing.trim(text))
    except ValueError as error:
        raise InvalidArguments(
            f"a signal's value must be JSON, with quotes around text ({error}): "
            f"{checks.brief(text)}"
        ) from None
    signal = declared(name, awaited)
    if signal is None and awaited and awaited.schema:
        _check(name, value, awaited.schema)
    handle = app.queue(job.queue).job(job.id)
    return await (signal or Signal[Any](name)).send_json(handle, json.dumps(value).encode(), id=id)


def _check(name: str, value: object, schema: Mapping[str, Any]) -> None:
    # Imported here, since they take longer to load than most commands take to run.
    from jsonschema import Draft202012Validator, FormatChecker
    from jsonschema.exceptions import best_match
    from referencing import Registry

    checker = FormatChecker(formats=())
    for format, kind in _FORMATS.items():
        checker.checks(format, raises=ValueError)(partial(_parses_as, kind))
    # With an empty registry, a reference to another document is never fetched.
    validator = Draft202012Validator(schema, registry=Registry(), format_checker=checker)
    if error := best_match(validator.iter_errors(value)):
        place = ".".join(map(str, ["value", *error.absolute_path]))
        problem = formats.clip(error.message, 200)
        raise InvalidArguments(f"the signal {name!r} was not sent: in {place}, {problem}")


def _parses_as(kind: type, value: object) -> bool:
    if isinstance(value, str):
        TypeAdapter(kind).validate_strings(value)
    return True


def choices(schema: Mapping[str, Any] | None) -> list[str]:
    """As JSON, the values of a type that has only a few."""
    schema = schema or {}
    values = [True, False] if schema.get("type") == "boolean" else schema.get("enum", [])
    values = [None] if schema.get("type") == "null" else values
    return [json.dumps(value, ensure_ascii=False) for value in values]


def shape(schema: Any, root: Any = None, depth: int = 0) -> str:
    """A type in brief, such as `{"ok": true | false, "note"?: string}`."""
    if not isinstance(schema, Mapping):
        return "any"
    root = root or schema

    def inner(part: Any) -> str:
        return shape(part, root, depth + 1) if depth < _DEEPEST else "..."

    if "$ref" in schema:
        return inner(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]))
    if "const" in schema:
        return json.dumps(schema["const"], ensure_ascii=False)
    if options := choices(schema) or [*map(inner, schema.get("anyOf") or schema.get("oneOf", ()))]:
        return " | ".join(options)
    if fields := schema.get("properties"):
        required = schema.get("required", ())
        parts = (f'"{key}"{"" if key in required else "?"}: {inner(fields[key])}' for key in fields)
        return f"{{{', '.join(parts)}}}"
    if "items" in schema:
        return f"[{inner(schema['items'])}, ...]"
    return str(schema.get("format") or schema.get("type", "any"))
