"""pydantic-ai's waits for an outside answer, each of which is a signal with a name of its own."""

from __future__ import annotations

import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

from pydantic import JsonValue, TypeAdapter
from pydantic_ai.external_events import ExternalEventError, ExternalEventWaiter
from pydantic_core import to_json, to_jsonable_python

from asyncqueue.api.app import App
from asyncqueue.api.context import current_job
from asyncqueue.durable.runtime.signals import Signal
from asyncqueue.errors import ConfigurationError
from asyncqueue.pydantic_ai.steps import StepConfig, run_as_step

_TOKEN = TypeAdapter(tuple[str, str, str])
"""The queue, the job and the key of the wait."""


@dataclass(frozen=True, slots=True)
class Answer:
    payload: Any = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class SignalWaiter(ExternalEventWaiter):
    agent: str

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        async def make_secret() -> object:
            return secrets.token_hex(16)

        async def hand_out_token() -> object:
            job = current_job()
            key = f"{secret}-{job.step_key}"  # after retry(from_step=), old answers don't count
            token = urlsafe_b64encode(to_json([job.queue, job.id, key])).decode().rstrip("=")
            return [key, await ask(token)]

        # The secret has a step of its own, so that every attempt to ask hands out the same token.
        secret = await run_as_step(f"{self.agent}__external_event_token", StepConfig(), make_secret)
        step = f"{self.agent}__external_event.{name}"
        asked: tuple[str, JsonValue] = await run_as_step(step, StepConfig(), hand_out_token)
        key, payload = asked
        if payload is not None:
            return payload
        try:
            answer = await _signal(key).wait(timeout)
        except TimeoutError:
            raise ExternalEventError(f"no answer came in {timeout}") from None
        if answer.error is not None:
            raise ExternalEventError(answer.error)
        return cast(JsonValue, answer.payload)


async def resolve_external_event(app: App, token: str, payload: object) -> bool:
    """End the wait that handed out `token`, from any process. Only the first answer counts.

    False if the job has ended. Raises `JobNotFound`.
    """
    return await _send(app, token, Answer(payload=to_jsonable_python(payload, by_alias=True)))


async def fail_external_event(app: App, token: str, reason: str) -> bool:
    """`resolve_external_event`, but the wait raises `ExternalEventError` with this reason."""
    return await _send(app, token, Answer(error=reason))


async def _send(app: App, token: str, answer: Answer) -> bool:
    try:
        queue, job, key = _TOKEN.validate_json(urlsafe_b64decode(f"{token}=="))
    except ValueError:
        raise ConfigurationError(
            "that is not the token of an agent's wait; pass the one that its handler was given"
        ) from None
    return await _signal(key).send(app.queue(queue).job(job), answer, id="answer")


def _signal(key: str) -> Signal[Answer]:
    """A token comes from outside, and the prefix keeps it from naming any other signal."""
    return Signal[Answer](f"agent's answer {key}")
