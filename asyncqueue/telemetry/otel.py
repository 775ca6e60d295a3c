"""OpenTelemetry spans, named and labelled by the semantic conventions for messaging."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from asyncqueue import App, JobContext, Snooze, current_job
from asyncqueue.api.app import state_of
from asyncqueue.api.context import running_job
from asyncqueue.api.spec import JobSpec
from asyncqueue.errors import missing_extra
from asyncqueue.worker import outcomes

try:
    from opentelemetry import context, propagate, trace
    from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer, TracerProvider
except ImportError:
    raise missing_extra("tracing", "otel") from None


def enable(app: App, provider: TracerProvider | None) -> None:
    tracer = trace.get_tracer("asyncqueue", tracer_provider=provider)
    state = state_of(app)
    for middleware in state.middleware:
        if isinstance(middleware, _Tracing):
            middleware.tracer = tracer
            return
    tracing = _Tracing(tracer)
    state.producer.hooks.append(tracing.send)
    state.middleware.insert(0, tracing)  # outermost, so that the user's own is inside the span
    state.workflows.step_middleware = tracing.step


class _Tracing:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer

    @contextmanager
    def send(self, calls: Sequence[JobSpec], headers: dict[str, str]) -> Iterator[None]:
        if not calls:
            yield
            return
        attributes = {
            "messaging.destination.name": _shared({call.options.queue for call in calls}),
            "messaging.message.id": _shared({call.options.id for call in calls}),
            "messaging.batch.message_count": len(calls) if len(calls) > 1 else None,
            "asyncqueue.task": _shared({call.task for call in calls}),
        }
        with self._span("send", SpanKind.PRODUCER, attributes) as span:
            propagate.inject(headers)
            try:
                yield
            except Exception as error:
                _record(span, error)
                raise

    async def __call__(self, job: JobContext, call_next: Callable[[], Awaitable[Any]]) -> Any:
        attributes = {
            "messaging.destination.name": job.queue,
            "messaging.message.id": job.id,
            "asyncqueue.task": job.task,
            "asyncqueue.attempt": job.attempt,
        }
        # From an empty context: whatever span was current when the worker started is no parent.
        sender = propagate.extract(job.headers, context.Context())
        origin = trace.get_current_span(sender).get_span_context()
        links = [Link(origin)] if origin.is_valid else []
        token = context.attach(sender)
        try:
            with self._span("process", SpanKind.CONSUMER, attributes, links) as span:
                return await _watch(span, job, call_next)
        finally:
            context.detach(token)

    async def step(self, name: str, call_next: Callable[[], Awaitable[Any]]) -> Any:
        """A span for each attempt at a workflow's step. A replay makes none."""
        job = current_job()
        with self.tracer.start_as_current_span(
            f"step {name}",
            attributes={"asyncqueue.step": name, "asyncqueue.attempt": job.attempt},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            return await _watch(span, job, call_next)

    @contextmanager
    def _span(
        self, operation: str, kind: SpanKind, attributes: dict[str, Any], links: Sequence[Link] = ()
    ) -> Iterator[Span]:
        queue = attributes["messaging.destination.name"]
        with self.tracer.start_as_current_span(
            f"{operation} {queue}" if queue else operation,
            kind=kind,
            links=links,
            attributes={
                "messaging.system": "asyncqueue",
                "messaging.operation.name": operation,
                "messaging.operation.type": operation,
                **{key: value for key, value in attributes.items() if value is not None},
            },
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            yield span


def _shared(values: set[Any]) -> Any:
    """A batch's span has only the attributes that hold for each of its jobs."""
    return values.pop() if len(values) == 1 else None


async def _watch(span: Span, job: JobContext, call_next: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await call_next()
    except BaseException as error:
        if failure := _failure(job, error):
            _record(span, failure)
        raise


def _failure(job: JobContext, error: BaseException) -> BaseException | None:
    """A snooze is no failure, nor is being stopped from outside, except by the job's timeout."""
    error = outcomes.unwrapped(error)
    interruption = running_job(job).interruption
    if isinstance(error, asyncio.CancelledError) and interruption:
        late = TimeoutError("the attempt exceeded its timeout").with_traceback(error.__traceback__)
        return late if interruption == "timeout" else None
    return None if isinstance(error, Snooze) else error


def _record(span: Span, error: BaseException) -> None:
    # Not `record_exception`: an error's text may be huge, or raise when it is read.
    failure, kind = outcomes.loggable(outcomes.describe(error), error), type(error)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    span.set_attribute("error.type", name)
    span.set_status(StatusCode.ERROR, failure.message)
    span.add_event(
        "exception",
        {
            "exception.type": name,
            "exception.message": failure.message,
            "exception.stacktrace": failure.traceback,
        },
    )
