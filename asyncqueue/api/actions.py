"""Deleting and skipping jobs. Cancel and retry depend on a job's history, if it has one, and so
are in `durable.control.actions`."""

from __future__ import annotations

from contextlib import suppress

from asyncqueue.client import Client
from asyncqueue.durable.control import access, outbox
from asyncqueue.errors import StoreError
from asyncqueue.stores.contract.changes import Change


async def change(client: Client, queue: str, asked: Change) -> int:
    changed = await access.change(client, queue, asked)
    if changed and asked.action == "delete":
        with suppress(StoreError):  # the change is made, and a worker delivers whatever is left
            await outbox.deliver(client, queue)
    return changed
