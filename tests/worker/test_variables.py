"""Nothing passes from one job to the next, or from one item of a batch to the others."""

import asyncio
from contextvars import ContextVar

import pytest
import sentry_sdk

from asyncqueue import Retry, current_job
from asyncqueue.workflows import step
from tests.support.jobs import ONCE, drain, recorder

pytestmark = pytest.mark.stores("memory")

language = ContextVar("language", default="none")


def swap_language() -> str:
    seen = language.get()
    language.set("fr")
    return seen


async def swap_language_async() -> str:
    return swap_language()


@pytest.mark.parametrize("function", [swap_language, swap_language_async])
async def test_no_job_or_step_sees_the_context_variables_of_the_last(app, function):
    task, as_step = app.task(function), step(function)

    @app.workflow
    async def twice() -> list[str]:
        return [await as_step(), await as_step(), language.get()]

    jobs = [await task.enqueue(), await task.enqueue(), await twice.enqueue()]
    await drain(app)
    assert [await job.result() for job in jobs] == ["none", "none", ["none"] * 3]


@pytest.fixture
def reports():
    events = []
    client = sentry_sdk.Client(
        default_integrations=False, before_send=lambda e, _: events.append(e)
    )
    sentry_sdk.get_global_scope().set_client(client)
    yield events
    sentry_sdk.get_global_scope().set_client(None)


def identify() -> None:
    sentry_sdk.set_user({"id": "ann"})
    sentry_sdk.set_tag("tenant", "ann")
    sentry_sdk.add_breadcrumb(message="ann")
    sentry_sdk.get_current_scope().set_extra("who", "ann")


async def identify_async() -> None:
    identify()


@pytest.mark.parametrize("function", [identify, identify_async])
async def test_a_report_to_sentry_has_nothing_of_an_earlier_job(app, reports, function):
    @app.task(retry=ONCE)
    async def fail() -> None:
        sentry_sdk.set_user({"email": "bob@example.com"})
        raise OSError

    with sentry_sdk.isolation_scope() as scope, sentry_sdk.new_scope():
        scope.set_tag("region", "eu")
        await app.task(function).enqueue()
        await fail.enqueue()
        await drain(app)

    [report] = reports
    assert (report["tags"]["region"], report["user"]) == ("eu", {"email": "bob@example.com"})
    assert "'ann'" not in repr(report)


async def test_a_batch_passes_on_only_the_headers_that_all_its_items_share(app):
    record, _ = recorder(app)

    @app.batch(size=2)
    async def fan_out(tenants: list[str]) -> list[str]:
        assert current_job().headers == {"region": "eu"}
        return [(await record.enqueue(tenant)).id for tenant in tenants]

    items = [
        await fan_out.options(headers={"tenant": tenant, "region": "eu"}).enqueue(tenant)
        for tenant in "ab"
    ]
    await drain(app)
    for item in items:
        assert (await record.job(await item.result(0)).info()).headers == {"region": "eu"}


async def test_one_items_timeout_does_not_cut_its_batch_short(app):
    @app.batch(size=2, retry=ONCE)
    async def slow(numbers: list[int]) -> None:
        await asyncio.sleep(0.05)

    items = [await slow.options(timeout=0.001).enqueue(1), await slow.enqueue(2)]
    await drain(app)
    assert (await items[1].info()).state == "completed"


async def test_batches_of_different_items_have_different_idempotency_keys(app):
    keys = {}

    @app.batch(size=2, retry=Retry(attempts=2, base=0))
    async def charge(numbers: list[int]) -> None:
        keys[*numbers] = current_job().step_key
        raise OSError

    await app.enqueue_many(charge.call(number) for number in range(2))
    await drain(app)
    assert len(set(keys.values())) == len(keys) == 3
