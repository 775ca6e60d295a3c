"""The capability that makes an agent's model requests and tool calls the steps of a workflow."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_ai import Agent, AgentRunResult, RunContext, UserError
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperationId,
    EventStreamHandlerId,
    JournalCallableOperationBackend,
    ModelRequestId,
    RoleBasedOperationConfig,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.messages import (
    AgentStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.toolsets import ToolsetTool

from asyncqueue.api.context import CURRENT, current_job
from asyncqueue.api.stream import Stream
from asyncqueue.durable.runtime.functions import now
from asyncqueue.durable.runtime.loop import INLINE
from asyncqueue.durable.runtime.running import Workflow, current_workflow
from asyncqueue.errors import ConfigurationError
from asyncqueue.pydantic_ai.external_events import SignalWaiter
from asyncqueue.pydantic_ai.steps import Body, StepConfig, run_as_step
from asyncqueue.streams.writers import STEP_WRITER, StreamWriter
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration
from asyncqueue.values.retry import Retry

_runs: WeakKeyDictionary[Workflow, int] = WeakKeyDictionary()
"""How many agent runs each running workflow has begun."""


@dataclass(init=False)
class AsyncQueueDurability(BaseDurabilityCapability[AgentDepsT]):
    """In a workflow, each of the agent's model requests and tool calls is a step. Anywhere else the
    agent runs as it would without this.

    stream                the stream that gets the model's text as it arrives
    event_stream_handler  gets every event, inside a step, and so may write to any stream
    model_retry, model_timeout, tool_retry, tool_timeout
                          as for `@step`. A tool's `metadata={"asyncqueue": {...}}` may give it a
                          `retry` and a `timeout` of its own
    models                other models that a run may be given, by name
    name                  begins the steps' names; by default the agent's
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="asyncqueue",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=JSON_CODEC,
        serialization_failure=lambda error: UserError(f"a step's result must be JSON: {error}"),
        # A workflow's own code can't connect to anything, so each step enters its toolset.
        toolset_lifecycles={
            "function": "enter-outside-durable",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        thread_wakeable_loop=False,
    )

    def __init__(
        self,
        *,
        stream: Stream[str] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        model_retry: Retry | None = None,
        model_timeout: Duration | None = None,
        tool_retry: Retry | None = None,
        tool_timeout: Duration | None = None,
        models: Mapping[str, Model] | None = None,
        name: str | None = None,
    ) -> None:
        if stream is not None and (event_stream_handler or not isinstance(stream, Stream)):
            raise ConfigurationError(
                "stream= takes a Stream[str], in place of an event_stream_handler; a handler can "
                "write to the stream itself"
            )
        handler = event_stream_handler if stream is None else _writing_text_to(stream)
        super().__init__(models=models, event_stream_handler=handler, name=name)
        self._has_own_handler = event_stream_handler is not None
        self._model_steps = _checked("model_", StepConfig(model_retry, model_timeout))
        self._tool_steps = _checked("tool_", StepConfig(tool_retry, tool_timeout))

    @property
    def in_durable_context(self) -> bool:
        return current_workflow() is not None

    def get_durable_operation_backend(self) -> _Backend:
        config = RoleBasedOperationConfig(
            model=self._model_steps,
            event=StepConfig(),
            capability=StepConfig(),
            tool=self._tool_steps,
            resolve_tool=self._config_of_tool,
        )
        backend = _Backend(
            agent_name=self.name, default_model_id=self.default_model_id, config=config
        )
        backend.handles_events = self._has_own_handler
        return backend

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if (workflow := current_workflow()) is None:
            return await super().wrap_run(ctx, handler=handler)

        def is_replaying() -> bool:
            return current_workflow() is workflow and workflow.replaying  # a step never is

        with Agent.using_thread_executor(INLINE), replay_scope(is_replaying=is_replaying):
            return await super().wrap_run(ctx, handler=handler)

    def external_event_waiter(self) -> SignalWaiter:
        return SignalWaiter(self.name)

    def get_default_run_id(self) -> str | None:
        if (workflow := current_workflow()) is None:
            return None
        restart = workflow.scheduler.history.restart
        number = _runs[workflow] = _runs.get(workflow, 0) + 1
        return f"{current_job().step_key}-{restart['count'] if restart else 0}-{number}"

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    def get_run_clock(self) -> Callable[[], datetime] | None:
        return now if self.in_durable_context else None

    def _config_of_tool(self, id: DurableOperationId, tool: object, name: str) -> StepConfig:
        metadata = tool.tool_def.metadata if isinstance(tool, ToolsetTool) else None
        own = (metadata or {}).get("asyncqueue", {})
        if not isinstance(own, Mapping) or own.keys() - {"retry", "timeout"}:
            raise ConfigurationError(
                f"tool {name!r}: its 'asyncqueue' metadata is a dict of retry and timeout, "
                f"got {checks.brief(own)}"
            )
        return _checked(f"tool {name!r}: ", replace(self._tool_steps, **own))


class _Backend(JournalCallableOperationBackend[StepConfig]):
    handles_events = True
    """False if the only handler is the one for `stream`, which wants no event but the model's."""

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Body,
        cache_key: tuple[object, ...],
        config: StepConfig,
    ) -> object:
        if isinstance(operation_id, EventStreamHandlerId) and not self.handles_events:
            return None
        if isinstance(operation_id, ModelRequestId) and current_workflow():
            body = partial(_withdrawn_on_error, body)
        return await run_as_step(name, config, body)

    def execution_attempt(self) -> int:
        running = CURRENT.get(None)
        return running.claimed.attempt if running else 1


async def _withdrawn_on_error(request: Body) -> object:
    """A request that broke off may be followed by another model's, which is another step. So it
    can't leave its half of an answer for a retry to withdraw."""
    try:
        return await request()
    except Exception:
        if StreamWriter in CURRENT.get().writers and (writer := STEP_WRITER.get()):
            await writer.withdraw()
        raise


def _checked(prefix: str, config: StepConfig) -> StepConfig:
    if not isinstance(config.retry, Retry | None):
        raise ConfigurationError(
            f"{prefix}retry takes a Retry, such as Retry(attempts=3), "
            f"got {checks.brief(config.retry)}"
        )
    checks.optional_seconds(f"{prefix}timeout", config.timeout)
    return config


def _writing_text_to(stream: Stream[str]) -> EventStreamHandler[Any]:
    async def write_text(ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
        is_in_job = CURRENT.get(None) is not None
        async for event in events:
            match event:
                case (
                    PartStartEvent(part=TextPart(content=text))
                    | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                ) if text and is_in_job:
                    await stream.write(text)

    return write_text
