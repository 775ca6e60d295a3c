"""Brings a store of format 1 or 2 to format 3. No other code knows of those formats.

1. `begin` keeps older code from opening queues, and `close` stops all code on each queue.
2. `convert` empties each queue's old keys into the new ones, a batch at a time.
3. The moves that format 2 left half done are delivered, while no job can run.
4. `reopen` lets this release work on each queue, and `finish` on the store.

Every script looks at what is stored, and does nothing if its part is done. So a migration may be
killed at any point, and any number of processes may run it at once. An empty store takes the same
steps, with no queues.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from time import monotonic
from typing import Any

from asyncqueue.errors import IncompatibleStore
from asyncqueue.logs import log
from asyncqueue.stores.contract.store import FORMAT
from asyncqueue.stores.redis.migrations.moves import deliver_half_done_moves
from asyncqueue.stores.redis.runner import Runner

_REPORT_EVERY = 2.0


async def migrate(runner: Runner) -> None:
    """Migrate whatever needs it, even beside older workers."""
    _, queues = await _survey(runner)
    await _migrate(runner, queues)


async def migrate_on_first_use(runner: Runner, queue: str | None) -> None:
    """Migrate the store, or only a queue that older code has made since, unless that is refused."""
    stage, queues = await _survey(runner)
    queues = sorted({*(queues if stage != "current" else ()), *([queue] if queue else ())})
    if queues and not runner.may_migrate:
        raise IncompatibleStore(
            f"{runner.description} holds queues of an earlier format, and this app may not migrate "
            "them; run: asyncqueue migrate"
        )
    if stage != "migrating":
        await _refuse_beside_old_workers(runner, queues)
    await _migrate(runner, queues, whole_store=stage != "current")


async def _survey(runner: Runner) -> tuple[str, list[str]]:
    stage, old_queues, queues = await runner.send("migrations/survey", None)
    return stage.decode(), sorted({name.decode() for name in old_queues + queues})


async def _refuse_beside_old_workers(runner: Runner, queues: Sequence[str]) -> None:
    for queue in queues:
        if found := await runner.send("migrations/old_worker", queue):
            info: dict[str, Any] = json.loads(found[1].partition(b" ")[2])
            raise IncompatibleStore(
                f"a worker of an earlier release ({found[0].decode()}, pid {info.get('pid')} on "
                f"{info.get('host')}) still serves queue {queue!r} at {runner.description}; stop "
                "it, or run `asyncqueue migrate`, which stops it"
            )


async def _migrate(runner: Runner, queues: Sequence[str], *, whole_store: bool = True) -> None:
    await runner.check_rights()
    if not await runner.send("migrations/begin", None, () if whole_store else queues):
        log.warning(
            "this Redis user may not run UNLINK, so the first release of asyncqueue can still make "
            "new queues; grant it, and run: asyncqueue migrate"
        )
    if whole_store and queues:  # older code may have listed more since the survey
        queues = sorted({*queues, *(await _survey(runner))[1]})
    closed = [queue for queue in queues if await runner.send("migrations/close", queue)]
    if closed:
        log.info("migrating", store=runner.description, format=FORMAT, queues=len(closed))
    for queue in closed:
        await _convert(runner, queue)
    for queue in closed:
        await deliver_half_done_moves(runner, queue)
    if closed and whole_store:  # a move may have made its target
        closed = sorted({*closed, *(await _survey(runner))[1]})
    for queue in closed:
        await _convert(runner, queue)
        await runner.send("migrations/reopen", queue)
    if whole_store:
        await runner.send("migrations/finish", None)
    if closed:
        log.info("migrated", store=runner.description, format=FORMAT, queues=len(closed))


async def _convert(runner: Runner, queue: str) -> None:
    cursor, total, reported_at = b"0", 0, monotonic()
    while step := await runner.send("migrations/convert", queue, (cursor,)):
        cursor, total = step[0], total + step[1]
        if monotonic() > reported_at + _REPORT_EVERY:
            reported_at = monotonic()
            log.info("migrating", queue=queue, records=total)
