"""A workflow's streams: what a replay must not write again, and what a retry withdraws.

The workflow's own code writes in turns. A turn is all that the code does with one outcome, and has
that outcome's number. Its items are stored after the outcome is, and never in the history. Each
stream has a checkpoint that says which turn it has reached, so a replay skips the turns up to that.

A retry that forgets outcomes makes a cut in the history. The turns from the cut on will be played
again, so their items are withdrawn, and so are those of the steps that it forgot.
"""

from __future__ import annotations

import asyncio
from hashlib import blake2b
from typing import Any, NamedTuple

from asyncqueue.durable.history.identity import step_key
from asyncqueue.durable.runtime.journal import Journal
from asyncqueue.errors import LockLost
from asyncqueue.streams.chunks import Chunk
from asyncqueue.streams.output import Output
from asyncqueue.streams.stored import StoredStreams
from asyncqueue.streams.writers import StreamWriter

Written = dict[tuple[int, str], Chunk]
"""What the workflow's own code has written, by turn and stream, in order."""

_UNFINISHED = ""


class Checkpoint(NamedTuple):
    restarts: int
    cuts: int = 0
    """How many of the history's cuts the stream has been brought in line with."""
    turn: int = -1
    digest: str | None = None
    """Of that turn's items; `_UNFINISHED` until the last is stored; None if it isn't known."""


class WorkflowStreams:
    """A chunk's source is `[restarts, step key]` for a step, and `[restarts, cuts, turn]` for the
    workflow's own code."""

    def __init__(self, journal: Journal) -> None:
        host, history = journal.host, journal.history
        self.has_cuts = bool(history.cuts)
        """The streams may have items that a cut has made void."""
        self.reruns: list[str] = []
        """The keys of the steps that are about to run again."""
        self._journal = journal
        self._restarts = history.restart["count"] if history.restart else 0
        self._last_turn = history.turns
        stored = StoredStreams(host.app.client, host.queue, host.claimed.id, host.token)
        self._output = Output(stored, asyncio.get_running_loop(), host.app.max_stream, resumes=True)

    def writer_for(self, key: str) -> StreamWriter:
        return StreamWriter((self._output,), [self._restarts, key])

    async def store(self, written: Written) -> None:
        """Withdraw what is void, and add what is new. The history must have been flushed.

        Raises `LockLost` or `StreamFull`.
        """
        try:
            found = await self._output.checkpoints()
            reached = {name: self._checkpoint(stored) for name, stored in found.items()}
            steps = [[self._restarts, key] for key in self.reruns]
            for name, checkpoint in reached.items():
                if self.has_cuts:
                    reached[name] = await self._cut(name, checkpoint)
                if steps:
                    await self._output.withdraw(name, steps.__contains__)
            self.has_cuts, self.reruns = False, []
            for (turn, name), chunk in written.items():
                await self._store_turn(name, turn, chunk, reached.get(name))
            if not self._output.is_idle:
                await self._output.flush()
        except LockLost:
            self._journal.lock_lost = True
            raise

    def _checkpoint(self, stored: Any) -> Checkpoint:
        is_current = stored is not None and stored[0] == self._restarts
        return Checkpoint(*stored) if is_current else Checkpoint(self._restarts)

    async def _cut(self, name: str, reached: Checkpoint) -> Checkpoint:
        history, run = self._journal.history, self._journal.run_id
        cuts = history.cuts
        if reached.cuts == len(cuts):
            return reached
        steps = {step_key(run, each.generation, id) for id, each in history.records.items()}

        def is_withdrawn(source: Any) -> bool:
            match source:
                case [self._restarts, str(key)]:
                    return key not in steps
                case [self._restarts, int(known), int(turn)]:
                    return any(cut <= turn for cut in cuts[known:])
            return False

        if (cut := min(cuts[reached.cuts :])) <= reached.turn:
            reached = reached._replace(turn=cut - 1, digest=None)
        reached = reached._replace(cuts=len(cuts))
        await self._output.withdraw(name, is_withdrawn, reached)
        return reached

    async def _store_turn(
        self, name: str, turn: int, chunk: Chunk, reached: Checkpoint | None
    ) -> None:
        if reached and turn < reached.turn:
            return
        output, cuts = self._output, len(self._journal.history.cuts)
        digest = blake2b(b"\n".join(chunk.items), digest_size=8).hexdigest()
        unfinished = Checkpoint(self._restarts, cuts, turn, _UNFINISHED)
        if reached and turn == reached.turn:
            # The last turn may differ from its earlier run, as when a deploy has mended an error.
            has_changed = turn == self._last_turn and reached.digest not in (None, digest)
            if not has_changed and reached.digest != _UNFINISHED:
                return
            await output.withdraw(
                name, lambda each: each[::2] == [self._restarts, turn], unfinished
            )
        chunk.source, chunk.checkpoint = [self._restarts, cuts, turn], unfinished
        for number, item in enumerate(chunk.items, 1):
            if number == len(chunk.items):
                chunk.checkpoint = unfinished._replace(digest=digest)
            while not output.offer(name, item, chunk):
                await asyncio.wrap_future(output.make_room(item))
