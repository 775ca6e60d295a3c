import asyncio

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import messaging_attributes as messaging
from opentelemetry.trace import SpanKind, StatusCode

from asyncqueue import App, ConfigurationError, Retry, Snooze, Worker
from asyncqueue.telemetry import enable_tracing
from asyncqueue.testing import Harness


class Traces:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("user").start_as_current_span

    def follow(self, app):
        for _ in range(2):  # the second changes nothing
            enable_tracing(app, tracer_provider=self.provider)
        return app

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]


@pytest.fixture
def traces():
    return Traces()


@pytest.fixture
def local(traces):
    return traces.follow(App("memory://"))


@pytest.mark.stores(exclude=["memory"])
async def test_one_trace_runs_from_the_request_to_the_handler(make_app, traces):
    web, app = traces.follow(make_app()), traces.follow(make_app())

    @app.task(name="t", queue="mail")
    def task() -> str:
        with traces.span("smtp"):
            return baggage.get_baggage("tenant")

    token = context.attach(baggage.set_baggage("tenant", "7"))
    with traces.span("request"):
        job = await web.enqueue("t", queue="mail", id="j1")
    context.detach(token)
    await Worker(app).run(burst=True)

    assert await job.result(timeout=0) == "7"
    chain = [traces.named(name) for name in ("request", "send mail", "process mail", "smtp")]
    [request], [send], [process], [smtp] = chain
    assert [s.parent.span_id for s in (send, process, smtp)] == [
        s.context.span_id for s in (request, send, process)
    ]
    assert smtp.context.trace_id == request.context.trace_id
    assert [link.context.span_id for link in process.links] == [send.context.span_id]
    assert (send.kind, process.kind) == (SpanKind.PRODUCER, SpanKind.CONSUMER)
    types = messaging.MessagingOperationTypeValues
    for span, operation, more in [
        (send, types.SEND, {}),
        (process, types.PROCESS, {"asyncqueue.attempt": 1}),
    ]:
        assert dict(span.attributes) == {
            messaging.MESSAGING_SYSTEM: "asyncqueue",
            messaging.MESSAGING_OPERATION_NAME: operation.value,
            messaging.MESSAGING_OPERATION_TYPE: operation.value,
            messaging.MESSAGING_DESTINATION_NAME: "mail",
            messaging.MESSAGING_MESSAGE_ID: "j1",
            "asyncqueue.task": "t",
            **more,
        }


async def test_errors_and_timeouts_mark_their_attempt_and_a_snooze_does_not(local, traces):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    errors = [Snooze(5), OSError("down"), Unprintable()]

    @local.task(retry=Retry(attempts=3), timeout=0.2)
    async def task() -> None:
        if errors:
            raise errors.pop(0)
        await asyncio.Event().wait()

    with Harness(local) as harness:
        await task.enqueue()
        [job] = await harness.drain()
    spans = traces.named("process default")
    expected = ["OSError", "Unprintable", "TimeoutError"]
    assert [span.status.status_code for span in spans] == [StatusCode.UNSET] + [
        StatusCode.ERROR
    ] * 3
    assert [span.attributes["error.type"].split(".")[-1] for span in spans[1:]] == expected
    assert [error.type for error in job.errors] == expected
    assert "raise errors.pop" in spans[1].events[0].attributes["exception.stacktrace"]
    assert len({span.context.trace_id for span in spans}) == 1


async def test_a_shutdown_is_not_an_error(local, traces):
    started = asyncio.Event()

    @local.task
    async def task() -> None:
        started.set()
        await asyncio.Event().wait()

    async with Worker(local, grace=0):
        await task.enqueue()
        await started.wait()
    assert traces.named("process default")[0].status.status_code == StatusCode.UNSET


async def test_a_batch_is_one_span_with_what_its_jobs_share(local, traces):
    await local.enqueue_many([])
    await local.enqueue_many([local.call("t", queue="a"), local.call("t", queue="b")])
    [span] = traces.exporter.get_finished_spans()
    assert (span.name, span.attributes[messaging.MESSAGING_BATCH_MESSAGE_COUNT]) == ("send", 2)
    assert messaging.MESSAGING_DESTINATION_NAME not in span.attributes


def test_a_synchronous_enqueue_keeps_its_callers_trace(local, traces):
    with traces.span("view") as view:
        local.enqueue_sync("t")
    assert traces.named("send default")[0].parent.span_id == view.context.span_id


async def test_a_refused_enqueue_marks_its_span(local, traces):
    with pytest.raises(ConfigurationError):
        await local.enqueue("t", tx=object())
    assert traces.named("send default")[0].status.status_code == StatusCode.ERROR


async def test_a_job_without_a_trace_starts_its_own(local, traces):
    local.cron(every=60, name="t")(lambda: None)
    with Harness(local) as harness, traces.span("startup"):
        await harness.advance(60)
    [span] = traces.named("process default")
    assert span.parent is None
    assert not span.links
