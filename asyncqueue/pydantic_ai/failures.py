"""Which of pydantic-ai's errors a step retries, and how they reach the workflow's code.

A replay has only the stored text of a step's error, while pydantic-ai acts on an error's type, as
when it falls back to another model. So the error's fields are stored as a note in its traceback.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from pydantic_ai import exceptions
from pydantic_ai.durable_exec import is_non_retryable, model_error_retry_after
from pydantic_core import from_json, to_json

from asyncqueue.durable.runtime.errors import StepFailed
from asyncqueue.values import checks
from asyncqueue.values.retry import Retry

_CARRIED = (exceptions.AgentRunError, exceptions.UserError)
_HOPELESS = (
    exceptions.ModelRequestRejectedError,
    exceptions.ModelQuotaExceededError,
    exceptions.ModelRequestTimeout,  # the request's own deadline has passed
)
_LABEL = "Fields of the error: "
_NOTE = re.compile(f"^{_LABEL}(.*)\\Z", re.MULTILINE)
_MAX_NOTE = 5000
"""A stored traceback that is too long loses its middle, but keeps more than this of its end."""
_MAX_FIELD = 1000


class AgentRetry(Retry):
    """A policy that also gives up where pydantic-ai says to, and waits as a provider asks."""

    def __init__(self, policy: Retry) -> None:
        vars(self).update(vars(policy))

    def _allows(self, attempt: int, error: BaseException) -> bool:
        is_hopeless = is_non_retryable(error) or isinstance(error, _HOPELESS)
        return not is_hopeless and super()._allows(attempt, error)

    def _wait(self, attempt: int, error: BaseException) -> float:
        asked = model_error_retry_after(error, maximum=self.cap) or 0
        return max(asked, super()._wait(attempt, error))


def note_fields(error: Exception) -> None:
    """A response's headers are left out, since they may hold a cookie."""
    if not isinstance(error, _CARRIED):
        return
    fields = {
        name: None if name == "headers" else _bounded(value)
        for name, value in vars(error).items()
        if not name.startswith("_")
    }
    facts = [_lineage(type(error)), [_bounded(each) for each in error.args], fields]
    if len(note := to_json(facts, fallback=str).decode()) <= _MAX_NOTE:
        error.add_note(_LABEL + note)


def rebuilt(failure: StepFailed) -> Exception | None:
    """The step's own error, if it is one of pydantic-ai's. Nothing is imported or called for it."""
    if match := _NOTE.search(failure.error.traceback.rstrip()):
        with suppress(ValueError, TypeError):
            lineage, args, fields = from_json(match[1])
            for kind in (each for base in _CARRIED for each in _family(base)):
                if _lineage(kind) == lineage:
                    error = kind.__new__(kind, *args)
                    vars(error).update(fields)
                    return error
    return None


def _bounded(value: object) -> object:
    if isinstance(value, str):
        return checks.clean(value, _MAX_FIELD)
    with suppress(ValueError):
        if len(to_json(value, fallback=str)) <= _MAX_FIELD:
            return value
    return None


def _lineage(kind: type) -> list[str]:
    """A name alone is not enough: an HTTP error takes the name of its category."""
    return [kind.__module__, *(each.__qualname__ for each in (kind, *kind.__bases__))]


def _family(base: type[Exception]) -> Iterator[type[Exception]]:
    yield base
    for each in base.__subclasses__():
        yield from _family(each)
