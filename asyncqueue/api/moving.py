"""Moving jobs from one queue to another, beside running workers.

Two queues may be on different servers, so no one step can do it. A job is replaced by a copy in its
queue's outbox, and delivering that adds it to the other queue. It is never in both, and if the
mover dies, the next one or any worker of the first queue finishes the move.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from pydantic import ConfigDict, TypeAdapter

from asyncqueue.client import Client
from asyncqueue.client.batching import batches
from asyncqueue.stores.contract.journal import Ending, Handover
from asyncqueue.stores.contract.transfer import JobCopy


@dataclass(frozen=True, slots=True)
class _Move:
    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    to: str
    copy: JobCopy


@cache
def _codec() -> TypeAdapter[_Move]:
    return TypeAdapter(_Move)


async def start_moves(client: Client, queue: str, to: str, copies: Sequence[JobCopy]) -> int:
    """Take out the jobs that are still as they were copied, and return how many."""
    handovers = [
        Handover(
            job.id, job.state, job.attempts, job.enqueued_at, _codec().dump_json(_Move(to, copy))
        )
        for copy in copies
        for job in [copy.job]
    ]

    async def send(batch: list[Handover]) -> int:
        return sum(await client.ask(lambda store: store.hand_over(queue, batch)))

    return sum([await send(batch) for batch in batches(handovers, lambda each: len(each.data))])


async def finish_moves(client: Client, queue: str, endings: Sequence[Ending]) -> None:
    by_target: dict[str, list[JobCopy]] = defaultdict(list)
    for ending in endings:
        move = _codec().validate_json(ending.callback)
        by_target[move.to].append(move.copy)
    for target, copies in by_target.items():
        # If an id was taken during the move, its job goes back to where it was.
        await restore(client, queue, await restore(client, target, copies))


async def restore(client: Client, queue: str, copies: Sequence[JobCopy]) -> list[JobCopy]:
    """Add the copies to a queue, and return those whose ids other jobs have there."""

    async def send(batch: list[JobCopy]) -> list[JobCopy]:
        answers = await client.ask(lambda store: store.restore(queue, batch))
        return [copy for copy, there in zip(batch, answers, strict=True) if not there]

    parts = batches(copies, lambda copy: len(copy.job.payload) + len(copy.job.result))
    return [copy for batch in parts for copy in await send(batch)]
