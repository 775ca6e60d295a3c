"""Every way to enqueue passes the app's limit on, so that a refusal comes before the encoding."""

import tracemalloc
from typing import Any

import pytest

from asyncqueue import App, PayloadTooLarge


@pytest.mark.parametrize("way", ["enqueue", "call", "by name"])
async def test_arguments_past_the_limit_are_refused_in_little_memory(way):
    app = App("memory://", max_payload=1 << 16)

    @app.task(name="store")
    async def store(data: Any) -> None: ...

    doubling = ["x" * 100]
    for _ in range(19):  # 50 MB as JSON
        doubling = [doubling, doubling]
    store.call([])
    tracemalloc.start()
    try:
        with pytest.raises(PayloadTooLarge, match="65,536"):
            if way == "by name":
                await app.enqueue("store", {"data": doubling})
            elif way == "call":
                await app.enqueue_many([store.call(doubling)])
            else:
                await store.enqueue(doubling)
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()
