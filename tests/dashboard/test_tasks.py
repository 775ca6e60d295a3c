"""The verdicts on the page of tasks."""

import time

import pytest

from asyncqueue.dashboard import create_dashboard
from asyncqueue.stores.contract.records import TaskStats
from tests.dashboard.helpers import anyone, client, text


@pytest.mark.stores("sqlite", "redis")
async def test_only_the_task_that_slowed_is_called_slower(app, store):
    def minute(task, ago, millis):
        ran = 1000 * (millis + ago % 3)
        return TaskStats(
            task, int(time.time()) // 60 - ago, completed=20, ran=20 * ran, longest=ran
        )

    await app.enqueue("t")
    await store.add_task_stats(
        "default",
        [
            *(minute("slowed", ago, 500 if ago < 10 else 100) for ago in range(30, 1, -1)),
            *(minute("even", ago, 100) for ago in range(30, 1, -1)),
            minute("rare", 20, 100),
            minute("rare", 2, 900),
        ],
    )

    page = await client(create_dashboard(app, auth=anyone)).get("tasks")

    slowed, even, rare = page.text.split("<tr data-key=")[1:]
    assert "slowed" in slowed and "slower" in slowed
    assert "even" in even and "Steady" in even and "slower" not in even
    assert "rare" in rare and "Steady" not in rare and "slower" not in rare
    assert "faster" not in text(page)
