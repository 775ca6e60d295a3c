"""Delivering what the endings of a queue's jobs owe. Anyone may do it, any number of times."""

from __future__ import annotations

from collections.abc import Sequence

from asyncqueue.api.moving import finish_moves
from asyncqueue.client import Client
from asyncqueue.stores.contract.journal import Ending


async def deliver(client: Client, queue: str) -> int:
    """Empty a queue's outbox, and return how many endings there were."""
    total = 0
    while endings := await client.ask(lambda store: store.endings(queue)):
        await finish_moves(client, queue, [each for each in endings if each.state == "moved"])
        await _acknowledge(client, queue, endings)
        total += len(endings)
    return total


async def _acknowledge(client: Client, queue: str, endings: Sequence[Ending]) -> None:
    receipts = [ending.receipt for ending in endings]
    await client.ask(lambda store: store.acknowledge(queue, receipts))
