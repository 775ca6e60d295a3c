"""Durable pydantic-ai agents. It needs the `pydantic-ai` extra."""

from asyncqueue.errors import missing_extra

try:
    import pydantic_ai.durable_exec  # noqa: F401
except ImportError as error:
    raise missing_extra("asyncqueue.pydantic_ai", "pydantic-ai") from error

from asyncqueue.pydantic_ai.durability import AsyncQueueDurability
from asyncqueue.pydantic_ai.external_events import fail_external_event, resolve_external_event

__all__ = ["AsyncQueueDurability", "fail_external_event", "resolve_external_event"]
