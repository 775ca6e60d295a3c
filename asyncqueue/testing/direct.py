"""Calling a handler directly, with no worker and no store."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic_core import from_json

from asyncqueue.api.context import CURRENT, DetachedJob
from asyncqueue.stores.contract.records import ClaimedJob
from asyncqueue.values import checks
from asyncqueue.values.model import Progress


@contextmanager
def as_job(
    *,
    id: str = "test",
    queue: str = "default",
    task: str = "test",
    attempt: int = 1,
    last_attempt: bool = False,
    group: str | None = None,
    headers: Mapping[str, str] | None = None,
    state: Any = None,
) -> Iterator[list[Progress]]:
    """Inside the block, `current_job()` is a job like this. Yields the progress that it reports."""
    reports: list[Progress] = []

    def record(data: bytes) -> bool:
        reports.append(Progress(**from_json(data)))
        return True

    now = int(time.time() * 1000)
    claimed = ClaimedJob(
        id=checks.name("a job's id", id),
        task=checks.name("a task's name", task),
        payload=b"{}",
        meta=b"",
        attempt=checks.integer("attempt", attempt, 1),
        priority=0,
        group=group or "",
        enqueued_at=now,
        ready_at=now,
        note="",
    )
    job = DetachedJob(
        claimed=claimed,
        queue=checks.name("a queue's name", queue),
        meta={"headers": dict(checks.headers(headers or {}))},
        state=state,
        last_attempt=last_attempt,
        on_progress=record,
    )
    outside = CURRENT.set(job)
    try:
        yield reports
    finally:
        CURRENT.reset(outside)
