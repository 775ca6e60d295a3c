"""Changing jobs of one queue: what a job's handle and a bulk action both do."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from asyncqueue.client import Client
from asyncqueue.durable.control import outbox
from asyncqueue.durable.control.history import prepare_retry
from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.records import StoredJob
from asyncqueue.stores.contract.store import Action
from asyncqueue.values import meta
from asyncqueue.values.model import State


async def cancel(
    client: Client,
    queue: str,
    jobs: Sequence[StoredJob],
    *,
    force: bool,
    only: State | None = None,
    before: int | None = None,
) -> int:
    by_retention: dict[int, list[str]] = defaultdict(list)
    for job in jobs:
        by_retention[meta.retention(meta.load(job.meta))].append(job.id)
    cancelled = 0
    for keep, ids in by_retention.items():
        cancelled += await change(client, queue, "cancel", ids, only=only, before=before, keep=keep)
    return cancelled


async def retry(
    client: Client,
    queue: str,
    jobs: Sequence[StoredJob],
    *,
    from_step: int | None = None,
    only: State | None = None,
    before: int | None = None,
) -> int:
    allowed = await asyncio.gather(*(prepare_retry(client, queue, job, from_step) for job in jobs))
    ids = [job.id for job, ok in zip(jobs, allowed, strict=True) if ok]
    return await change(client, queue, "retry", ids, only=only, before=before)


async def change(
    client: Client,
    queue: str,
    action: Action,
    ids: Sequence[str],
    *,
    only: State | None = None,
    before: int | None = None,
    keep: int | None = None,
) -> int:
    """`Store.change`, as if sent once however often its reply is lost."""
    if not ids:
        return 0
    request = meta.new_id()
    changed = await client.ask(
        lambda store: store.change(
            queue, action, ids, only=only, before=before, keep=keep, request=request
        )
    )
    if changed and action in ("cancel", "delete"):
        with suppress(StoreError):  # the change is made, and a worker delivers whatever is left
            await outbox.deliver(client, queue)
    return changed


def is_workflow(job: StoredJob) -> bool:
    return meta.load(job.meta).get("workflow", False)
