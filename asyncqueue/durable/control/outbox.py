"""Delivering what the endings of a queue's jobs owe. Anyone may do it, any number of times."""

from __future__ import annotations

from collections.abc import Sequence

from asyncqueue.client import Client
from asyncqueue.durable.control.endings import act_on
from asyncqueue.stores.contract.journal import Ending


async def deliver(client: Client, queue: str) -> int:
    """Empty a queue's outbox, and those that this fills. Returns how many endings there were."""
    total, owing = 0, {queue}
    while owing:
        queue = owing.pop()
        while endings := await _read(client, queue):
            owing |= await act_on(client, queue, endings)
            await _acknowledge(client, queue, endings)
            total += len(endings)
    return total


async def _read(client: Client, queue: str) -> list[Ending]:
    return await client.ask(lambda store: store.endings(queue))


async def _acknowledge(client: Client, queue: str, endings: Sequence[Ending]) -> None:
    receipts = [ending.id for ending in endings]
    await client.ask(lambda store: store.acknowledge(queue, receipts))
