"""Running one of an agent's operations as a step."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

from pydantic_ai import Agent
from pydantic_core import from_json, to_json

from asyncqueue.durable.runtime.errors import StepFailed
from asyncqueue.durable.runtime.running import current_workflow
from asyncqueue.durable.runtime.steps import Step, step
from asyncqueue.pydantic_ai import failures
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.values.retry import Retry

Body = Callable[[], Awaitable[object]]
"""Returns JSON data."""

_BODY: ContextVar[Body] = ContextVar("asyncqueue_agent_operation")
"""A step has a copy of its caller's context variables, and that is how it gets its code."""
_LIVE_EVENTS = "pydantic_ai.unit_bodies_run_here"


@dataclass(frozen=True, slots=True)
class StepConfig:
    retry: Retry | None = None
    timeout: Duration | None = None


async def run_as_step(name: str, config: StepConfig, body: Body) -> Any:
    """The step has no arguments. It is known by its name and its occurrence, so that neither the
    times in a request's messages nor a deploy that changes a prompt makes a replay diverge."""
    workflow = current_workflow()
    if workflow is None:
        return await body()
    outside = _BODY.set(body)
    try:
        return await _step(name, config)()
    except StepFailed as failure:
        if (error := failures.rebuilt(failure)) is None:
            raise
        # So that it fails the job at once, as the recorded failure that it is.
        raised = workflow.scheduler.failures
        raised[id(error)] = replace(raised[id(failure)], error=error)
        raise error from failure
    finally:
        _BODY.reset(outside)


@lru_cache(1024)
def _step(name: str, config: StepConfig) -> Step[[], Any]:
    retry = failures.AgentRetry(config.retry or Retry())
    name = checks.clean(name, checks.MAX_NAME)
    return step(_run_body, name=name, retry=retry, timeout=config.timeout)


async def _run_body() -> Any:
    _defer_events()
    # Unlike the workflow's own code, a step may use threads. None gives pydantic-ai's own back.
    with Agent.using_thread_executor(cast(Executor, None)):
        try:
            return from_json(to_json(await _BODY.get()()))
        except Exception as error:
            failures.note_fields(error)
            raise


def _defer_events() -> None:
    """Have what a tool emits reach the run with the step's result, as it does in a replay.

    Otherwise pydantic-ai wakes the workflow's code from inside the step. It has no public switch
    for this, so this is the one place that knows a private name of its.
    """
    for variable in copy_context():
        if variable.name == _LIVE_EVENTS:
            variable.set(None)
