"""Delivers the jobs that format 2 had taken out of one queue and not yet added to another.

Each is a JSON text in its old queue's outbox. Such a job had no key, journal or callback.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from pydantic import ConfigDict, TypeAdapter

from asyncqueue.stores.contract.transfer import JobCopy
from asyncqueue.stores.redis import encoding
from asyncqueue.stores.redis.runner import Runner


@dataclass(frozen=True, slots=True)
class _Move:
    __pydantic_config__ = ConfigDict(val_json_bytes="base64")

    to: str
    copy: JobCopy


@cache
def _codec() -> TypeAdapter[_Move]:
    return TypeAdapter(_Move)


async def deliver_half_done_moves(runner: Runner, queue: str) -> None:
    """A move that can't be read or delivered is set aside, and `diagnose` reports it."""
    score, targets = b"0", set[str]()
    while page := await runner.send("migrations/old_moves", queue, (score,)):
        score, moves = page
        for ending, job, text in moves:
            is_delivered = await _deliver(runner, queue, text, targets)
            set_aside_as = b"" if is_delivered else b"%b %b" % (job, ending)
            await runner.send("migrations/forget_move", queue, (ending, set_aside_as))


async def _deliver(runner: Runner, source: str, text: bytes, targets: set[str]) -> bool:
    try:
        move = _codec().validate_json(text)
    except ValueError:
        return False
    if move.to not in targets:
        targets.add(move.to)
        await runner.send("migrations/begin", None, (move.to,))
        await runner.send("migrations/close", move.to)
    copy = encoding.pack_copy(move.copy)
    answer = await runner.send("migrations/deliver", move.to, copy)
    if answer == b"taken":
        answer = await runner.send("migrations/deliver", source, copy)
    # A queue is open only once another process has delivered every move, and this one is gone.
    return bool(answer == b"here")
