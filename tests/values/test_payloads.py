"""Values arrive as they were sent, or are refused."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import pytest
from pydantic import BaseModel

from asyncqueue import (
    InvalidArguments,
    JobFailed,
    PayloadTooLarge,
    Requeue,
    Retry,
    Worker,
    current_job,
)
from tests.support.jobs import WAIT, counts, crash_with, drain, reaches

VALUES = [
    *(2**63 - 1, -(2**63), 10**30, 0.1 + 0.2, 1.0, 1e300, -0.0, True, None),
    *([], {}, [None], [[], {}], {"b": 1, "a": 2, "": None}, "", "é😀\0\\\"'\n/", "null"),
]


class Order(BaseModel):
    id: UUID
    total: Decimal
    placed: datetime
    tags: set[str]


@pytest.mark.parametrize("policy", [Retry(base=0.01), Requeue()], ids=["retry", "requeue"])
async def test_values_survive_delay_reclaim_retry_and_replay(app, policy):
    seen = []

    @app.task(retry=policy)
    async def echo(value: Any) -> Any:
        seen.append(value)
        assert current_job().attempt == 1, "only the replay may succeed"
        return value

    job = await echo.options(delay=0.001).enqueue(VALUES)
    await asyncio.sleep(0.005)
    await crash_with(app, job)
    async with Worker(app):
        await reaches(job, "failed")
        await job.retry()
        result = await job.result(WAIT)

    info = await job.info()
    assert len(seen) == policy.attempts
    # Equality would take 1 for 1.0 or True.
    copies = [*seen, result, info.result, info.arguments["value"]]
    assert {repr(copy) for copy in copies} == {repr(VALUES)}


async def test_annotated_types_make_the_trip_both_ways(app):
    order = Order(id=UUID(int=7), total=Decimal("0.10"), placed=datetime.now(UTC), tags={"a", "b"})

    @app.task
    async def pack(order: Order, *, label: bytes) -> tuple[Order, bytes]:
        return order, label

    job = await pack.enqueue(order, label=b"\xff\0")
    await drain(app)
    assert await job.result(0) == (order, b"\xff\0")


@pytest.mark.stores("memory")
async def test_what_would_arrive_changed_is_refused_by_name_and_nothing_is_stored(app):
    @app.task
    async def echo(cargo: Any) -> None: ...

    for value in [object(), (1, 2), {1: 2}, {1, 2}, datetime.now(UTC)]:
        with pytest.raises(InvalidArguments, match="cargo"):
            await app.enqueue_many(echo.call(each) for each in ["fine", value])
    assert await app.queue().counts() == counts()


@pytest.mark.parametrize("kind", ["object", "cycle"])
async def test_a_result_that_cannot_be_encoded_fails_the_job_without_a_second_run(app, kind):
    runs = []

    @app.task(retry=Retry(base=0))
    async def odd():
        runs.append(runs if kind == "cycle" else object())
        return runs

    job = await odd.enqueue()
    async with Worker(app):
        with pytest.raises(JobFailed, match="InvalidResult"):
            await job.result(WAIT)
    assert len(runs) == 1


@pytest.mark.slow
async def test_a_payload_and_a_result_at_the_size_limit_arrive_whole(make_app):
    app = make_app(store_timeout=2 * WAIT)

    @app.task
    async def echo(text: str) -> str:
        return text

    text = "'" * ((16 << 20) - len('{"text":""}'))
    with pytest.raises(PayloadTooLarge, match="16,777,216"):
        await echo.enqueue(text + "x")
    job = await echo.enqueue(text)
    await drain(app, lease=2 * WAIT)
    arrived = await job.result(0) == text
    await job.delete()
    assert arrived


async def test_an_oversized_result_fails_the_job_without_a_second_run(make_app):
    app = make_app(max_payload=100)

    @app.task(retry=Retry(base=0))
    async def verbose() -> str:
        return "x" * 200

    job = await verbose.enqueue()
    await drain(app)
    assert "100" in (await reaches(job, "failed", attempts=1)).error.message


async def test_a_huge_or_unprintable_error_is_cleaned_and_capped(app):
    @app.task(retry=Retry(attempts=2, base=0))
    async def noisy() -> None:
        raise ValueError("start\0\ud800" + "😀" * 1_000_000)

    job = await noisy.enqueue()
    await drain(app)
    for error in (await reaches(job, "failed", attempts=2)).errors:
        assert error.message.startswith("start")
        assert len(error.message) + len(error.traceback) < 100_000
