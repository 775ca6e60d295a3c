from opentelemetry.trace import StatusCode

from asyncqueue import Retry, current_job
from asyncqueue.workflows import gather, sleep, step
from tests.telemetry.test_tracing import Traces


async def test_each_attempt_at_a_step_is_a_span_in_the_jobs_trace(local, harness):
    traces = Traces()
    traces.follow(local)

    @step(name="charge", retry=Retry(attempts=2))
    async def charge() -> None:
        assert current_job().last_attempt

    @local.task(queue="children")
    async def child() -> None: ...

    @local.workflow
    async def flow() -> None:
        await charge()
        await sleep(60)
        await gather([child.call()])

    await flow.enqueue()
    await harness.drain()

    failed, completed = traces.named("step charge")
    runs = traces.named("process default")
    assert [each.status.status_code for each in (failed, completed)] == [
        StatusCode.ERROR,
        StatusCode.UNSET,
    ]
    assert [each.parent.span_id for each in (failed, completed)] == [
        run.context.span_id for run in runs[:2]
    ]
    assert {run.status.status_code for run in runs} == {StatusCode.UNSET}
    assert len(traces.named("send children")) == len(traces.named("process children")) == 1
    assert len({span.context.trace_id for span in traces.exporter.get_finished_spans()}) == 1
