"""Moving jobs between queues. lua/lib/moves.lua explains the steps across a Cluster's slots."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

from asyncqueue.errors import StoreUnavailable
from asyncqueue.stores.contract.store import Moved
from asyncqueue.stores.redis import encoding
from asyncqueue.stores.redis.connection.errors import DifferentSlots
from asyncqueue.stores.redis.connection.pipeline import Command
from asyncqueue.stores.redis.verbs.base import Verbs
from asyncqueue.values.model import State

_ANSWERS: dict[str, Moved] = {"m": "moved", "x": "taken", "c": "changed", "t": "tied"}
_UNDECIDED = b"?"


class MoveVerbs(Verbs):
    async def move(
        self,
        queue: str,
        to: str,
        ids: Sequence[str],
        *,
        only: State,
        before: int | None = None,
        request: str = "",
    ) -> list[Moved]:
        await self._finish_moves(queue, to)
        if not ids:
            return []
        conditions = (encoding.CODES[only], "" if before is None else before)
        arguments = (request or secrets.token_hex(8), *conditions, *ids)
        try:
            answers = await self._move_at_once(queue, to, arguments)
        except DifferentSlots:
            answers = await self._move_in_steps(queue, to, arguments)
        return [_ANSWERS[letter] for letter in answers.decode()]

    async def _move_at_once(self, queue: str, to: str, arguments: Command) -> bytes:
        answers = _UNDECIDED
        while _UNDECIDED in answers:  # large jobs take several scripts
            answers = await self._catalog.write(
                "move/at_once",
                to,
                arguments,
                purpose=self._runner.durable,
                tailored=False,
                other_queue=queue,
            )
        return answers

    async def _move_in_steps(self, queue: str, to: str, arguments: Command) -> bytes:
        while True:
            answers: bytes = await self._runner.script(
                "move/begin", queue, (to, *arguments), purpose=self._runner.durable
            )
            if _UNDECIDED not in answers:
                return answers
            await self._finish_moves(queue, to)

    async def _finish_moves(self, queue: str, needed: str | None = None) -> None:
        """Finish the moves under way from a queue. Only the target `needed` has to be reachable."""
        await self._runner.check_rights(queue)
        for target in map(bytes.decode, await self._runner.script("move/targets", queue)):
            try:
                await self._finish_move(queue, target)
            except StoreUnavailable:
                if target == needed:
                    raise

    async def _finish_move(self, queue: str, to: str) -> None:
        if move := await self._runner.script("move/read", queue, (to,)):
            number, copies = move
            taken = await self._catalog.write(
                "move/receive",
                to,
                (queue, number, copies),
                purpose=self._runner.durable,
                tailored=False,
            )
            outcome = (number, int(taken is not None), taken or b"")
            await self._runner.script("move/finish", queue, outcome)
