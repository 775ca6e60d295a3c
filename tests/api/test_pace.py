"""How many jobs one claim takes."""

from itertools import count

import pytest

from asyncqueue import App, Worker
from asyncqueue.worker import claim_size
from asyncqueue.worker.consumer import QueueConsumer


@pytest.mark.parametrize(
    ("concurrency", "busy_share", "batch"), [(100, 0.5, 50), (100, 0.2, 100), (40, 0.5, 40)]
)
async def test_only_a_busy_worker_with_many_slots_claims_in_halves(
    monkeypatch, concurrency, busy_share, batch
):
    monkeypatch.setattr(claim_size, "monotonic", count().__next__)
    monkeypatch.setattr(claim_size, "thread_time", count(step=busy_share).__next__)
    claims, start = [], QueueConsumer._start

    def counting(fetcher, claim, request):
        claims.append(len(claim.jobs))
        start(fetcher, claim, request)

    monkeypatch.setattr(QueueConsumer, "_start", counting)
    app, ran = App("memory://"), []

    @app.task
    async def note(number: int) -> None:
        ran.append(number)

    await app.enqueue_many(note.call(number) for number in range(1000))
    await Worker(app, concurrency=concurrency, log_jobs=False).run(burst=True)

    assert max(claims) == batch
    assert ran == list(range(1000))
