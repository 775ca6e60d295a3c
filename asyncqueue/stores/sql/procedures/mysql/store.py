"""The store on MySQL and MariaDB: it tries the routines first, where they may apply."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from asyncqueue.stores.contract.records import Added, Exchange, ExchangeResult, NewJob
from asyncqueue.stores.sql.backend import SqlBackend
from asyncqueue.stores.sql.dialects.base import Connection, T
from asyncqueue.stores.sql.engines.connection import ServerConnection
from asyncqueue.stores.sql.procedures.mysql.routines import MySqlRoutines
from asyncqueue.stores.sql.procedures.routines import only_completes
from asyncqueue.stores.sql.procedures.store import ProcedureStore
from asyncqueue.stores.sql.verbs.adding import CROWD

MOST_SKIPPED = 32


@dataclass(slots=True)
class _Declines:
    """A queue whose routine keeps declining skips it, for twice as many requests each time."""

    skipped: int = 0
    to_skip: int = 0


def _is_plain(job: NewJob) -> bool:
    never_expires = job.expires_in is None and job.expires_at is None
    return never_expires and not (job.key or job.sequence or job.callback or job.owner)


def _is_common(request: Exchange) -> bool:
    if request.replay or request.leaving or request.fills or request.wanted:
        return False
    return all(map(only_completes, request.outcomes))


class MySqlStore(ProcedureStore[MySqlRoutines]):
    def __init__(self, backend: SqlBackend, kind: type[MySqlRoutines] | None) -> None:
        super().__init__(backend, kind)
        self._declines: dict[tuple[str, str], _Declines] = {}

    async def _add_once(self, queue: str, jobs: Sequence[NewJob], *, again: bool) -> list[Added]:
        is_common = not again and len(jobs) <= CROWD and all(map(_is_plain, jobs))
        if is_common and await self._try("add", queue, lambda it, db: it.add(db, queue, jobs)):
            return [True] * len(jobs)
        return await super()._add_once(queue, jobs, again=again)

    async def exchange(self, queue: str, request: Exchange) -> ExchangeResult:
        answer = None
        if _is_common(request):
            answer = await self._try(
                "exchange", queue, lambda it, db: it.exchange(db, queue, request)
            )
        return answer or await super().exchange(queue, request)

    async def _watch(self, queue: str, ids: Sequence[str], level: int) -> None:
        if not await self._try("watch", queue, lambda it, db: it.watch(db, queue, ids, level)):
            await super()._watch(queue, ids, level)

    async def _try(
        self,
        verb: str,
        queue: str,
        call: Callable[[MySqlRoutines, ServerConnection], Awaitable[T | None]],
    ) -> T | None:
        """The routine's answer, or None if the portable verb has to do the work."""
        declines = self._declines.get((verb, queue))
        if declines and declines.to_skip:
            declines.to_skip -= 1
            return None
        routines = await self._routines()
        if routines is None:
            return None

        async def work(db: Connection) -> T | None:
            assert isinstance(db, ServerConnection)
            return await call(routines, db)

        answer = await self.run(work, "autocommit")
        if answer is not None:
            self._declines.pop((verb, queue), None)
        elif declines is None:
            self._declines[verb, queue] = _Declines()
        else:
            declines.skipped = declines.to_skip = min(2 * declines.skipped or 1, MOST_SKIPPED)
        return answer
