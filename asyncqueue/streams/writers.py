"""One attempt's way to its streams, whether it is a job's, a batch's or a step's."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from asyncqueue.client import blocking
from asyncqueue.errors import ConfigurationError, LockLost, StoreUnavailable
from asyncqueue.stores.contract.journal import Append
from asyncqueue.streams.chunks import Chunk
from asyncqueue.streams.output import Output
from asyncqueue.values import checks


@dataclass(slots=True, eq=False)
class StreamWriter:
    outputs: Sequence[Output]
    """One for each job of the attempt."""
    source: Any = None
    closed: bool = False
    """The step's attempt has ended, though its workflow still holds the lock."""
    yielded_at: float = 0.0
    """When a write last let the event loop run."""

    def write(
        self, name: str, keep_last: int | None, data: bytes, item: int | None
    ) -> Iterator[Future[None]]:
        """Write to every job, or to one item of a batch. The caller waits for what this yields."""
        if self.closed:
            raise LockLost(
                f"the step has ended, so what it left running can't write to stream {name!r}"
            )
        outputs, like = self.outputs, Chunk("", 0, 0, keep_last, self.source)
        if item is not None and outputs:
            outputs = [outputs[checks.integer("item", item, 0, len(outputs) - 1)]]
        for output in outputs:
            try:
                while not output.offer(name, data, like):
                    room = output.make_room(data)
                    yield room
                    room.result()
            except LockLost:
                if self._has_no_other(output):
                    raise

    async def flush(self) -> None:
        busy = [output for output in self.outputs if not output.is_idle]
        await asyncio.gather(*map(self._flush, busy))

    async def withdraw(self) -> None:
        """Withdraw what a step has written, without waiting for it to run again."""
        for output in self.outputs:
            for name in await output.checkpoints():
                await output.withdraw(name, lambda source: source == self.source)

    async def flush_into(self, tx: object) -> None:
        """Store what has been written no later than a transaction that completes the attempt."""
        for output in await self._hand_over():
            if entries := await _unstored(output):
                async with output.stored.client.session() as session:
                    await session.store.append_in(tx, output.stored.queue, entries)

    def flush_into_sync(self, tx: object) -> None:
        if all(output.is_idle for output in self.outputs):
            return
        if is_on(self.outputs[0].loop):
            raise ConfigurationError(
                "complete_sync() would block the event loop that stores the job's streams; first "
                "`await stream.flush()`"
            )
        for output in blocking.run(self._hand_over()):
            if entries := blocking.run(_unstored(output)):
                writes = blocking.run(
                    output.stored.client.ask(lambda store: store.prepare_sync(tx))
                )
                writes.append(output.stored.queue, entries)

    async def _hand_over(self) -> Sequence[Output]:
        """The outputs whose entries the transaction must carry, once the others are flushed.

        SQLite has one write lock. The transaction may hold it, and a flush would then never end.
        """
        if not self.outputs:
            return ()
        client = self.outputs[0].stored.client
        if client.backend.description.startswith("sqlite:"):
            return [output for output in self.outputs if not output.is_idle]
        try:
            async with asyncio.timeout(client.timeout):
                await self.flush()
        except TimeoutError:
            raise _too_slow(client.timeout) from None
        return ()

    async def _flush(self, output: Output) -> None:
        try:
            await output.flush()
        except LockLost:
            if self._has_no_other(output):
                raise

    def _has_no_other(self, output: Output) -> bool:
        """A batch goes on for as long as it holds any of its items."""
        return all(each is output or each.error for each in self.outputs)


STEP_WRITER: ContextVar[StreamWriter | None] = ContextVar("asyncqueue_step_writer", default=None)
"""Set inside a workflow's step."""


def is_on(loop: asyncio.AbstractEventLoop | None) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


async def _unstored(output: Output) -> list[Append]:
    timeout = output.stored.client.timeout
    packing = asyncio.run_coroutine_threadsafe(output.unstored(), output.loop)
    try:
        return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(packing)), timeout)
    except TimeoutError:
        raise _too_slow(timeout) from None


def _too_slow(timeout: float) -> StoreUnavailable:
    return StoreUnavailable(
        f"complete() could not store the job's streams in {timeout:g} s; "
        "call the stream's flush() before you open the transaction"
    )
