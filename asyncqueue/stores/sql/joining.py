"""The verbs that join a caller's own transaction."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from asyncqueue.stores.contract.journal import Append, Appended
from asyncqueue.stores.contract.records import Added, NewJob, Outcome
from asyncqueue.stores.contract.store import BlockingWrites
from asyncqueue.stores.sql.backend import SqlBackend
from asyncqueue.stores.sql.dialects.base import T, Work, drive
from asyncqueue.stores.sql.engines.caller import CallerConnection, wrap_connection
from asyncqueue.stores.sql.runner import Runner
from asyncqueue.stores.sql.verbs.caller import Caller


class JoiningVerbs(Runner):
    def __init__(self, backend: SqlBackend) -> None:
        super().__init__(backend.engine(), backend.description, may_migrate=backend.options.migrate)
        self._backend = backend

    async def add_in(self, tx: object, queue: str, jobs: Sequence[NewJob]) -> Sequence[Added]:
        return await (await self._join(tx, queue)).add(jobs)

    async def append_in(self, tx: object, queue: str, appends: Sequence[Append]) -> list[Appended]:
        return await (await self._join(tx, queue)).append(appends)

    async def complete_in(self, tx: object, queue: str, outcomes: Sequence[Outcome]) -> list[bool]:
        return await (await self._join(tx, queue)).complete(outcomes)

    async def prepare_sync(self, tx: object) -> BlockingWrites:
        db = wrap_connection(tx, self._backend.dialect, blocking=True)
        validate = await self._backend.prepare_caller(self)
        loop = asyncio.get_running_loop()

        async def wait(step: Coroutine[Any, Any, T]) -> T:
            return asyncio.run_coroutine_threadsafe(step, loop).result()

        def caller(queue: str) -> Caller:
            return drive(self._caller(db, validate, queue, wait))

        return BlockingWrites(
            lambda queue, jobs: drive(caller(queue).add(jobs)),
            lambda queue, appends: drive(caller(queue).append(appends)),
            lambda queue, outcomes: drive(caller(queue).complete(outcomes)),
        )

    async def _join(self, tx: object, queue: str) -> Caller:
        db = wrap_connection(tx, self._backend.dialect, blocking=False)
        return await self._caller(db, await self._backend.prepare_caller(self), queue, lambda s: s)

    async def _caller(
        self,
        db: CallerConnection,
        validate: Work[None],
        queue: str,
        wait: Callable[[Coroutine[Any, Any, Any]], Awaitable[Any]],
    ) -> Caller:
        """`wait` runs a step of this store's from the caller's thread."""
        db.notices.clear()
        await db.open()
        await validate(db)

        async def aside(work: Work[T]) -> T:
            answer: T = await self._backend.run_aside(db, work, lambda w: wait(self._aside(w)))
            return answer

        return Caller(db, queue, aside)

    async def _aside(self, work: Work[T]) -> T:
        """Take one of the steps in `verbs.aside`, or else read, for a caller's transaction."""
        return await self.run(work)
