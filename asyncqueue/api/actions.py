"""Deleting and skipping jobs. Cancel and retry depend on a job's history, if it has one, and so
are in `durable.control.actions`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from asyncqueue.client import Client
from asyncqueue.durable.control import access, outbox
from asyncqueue.errors import StoreError
from asyncqueue.values.model import State


async def change(
    client: Client,
    queue: str,
    action: Literal["delete", "skip"],
    ids: Sequence[str],
    *,
    only: State | None = None,
    before: int | None = None,
    task: str | None = None,
) -> int:
    changed = await access.change(client, queue, action, ids, only=only, before=before, task=task)
    if changed and action == "delete":
        with suppress(StoreError):  # the change is made, and a worker delivers whatever is left
            await outbox.deliver(client, queue)
    return changed
