"""The store on a server that has procedures: it tries them first, where they may apply."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from asyncqueue.errors import StoreError, StoreUnavailable
from asyncqueue.stores.contract.records import Added, Exchange, ExchangeResult, NewJob
from asyncqueue.stores.sql.dialects.base import Connection, RowLocked, T, finding
from asyncqueue.stores.sql.engines.base import MissingSchema
from asyncqueue.stores.sql.engines.connection import ServerConnection
from asyncqueue.stores.sql.procedures.base import NoProcedure, Procedures
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.store import SqlBackend, SqlStore
from asyncqueue.stores.sql.verbs.adding import CROWD
from asyncqueue.values.model import Finding

LOOK_AGAIN = 60
"""Seconds after which a store that found no procedures looks for them again."""
HELD_ID_TIME = 10
"""Seconds for which adds take the portable verb after one has met an id in an open transaction."""
MOST_SKIPPED = 32

_MISSING = (
    "the stored procedures of this release aren't installed, or this user may not call them, so "
    "workers take turns more slowly; run `asyncqueue migrate` as a user who may create them, and "
    "on MySQL grant EXECUTE"
)


@dataclass(slots=True)
class _Declines:
    """A queue whose procedure keeps declining skips it, for twice as many requests each time."""

    skipped: int = 0
    to_skip: int = 0


def _never_expires(job: NewJob) -> bool:
    return job.expires_in is None and job.expires_at is None


def _is_common(request: Exchange) -> bool:
    if request.replay or request.leaving or request.fills or request.wanted:
        return False
    return not any(
        each.verdict != "complete" or each.error or each.refund or each.note or each.followups
        for each in request.outcomes
    )


class ProcedureStore(SqlStore):
    def __init__(self, backend: SqlBackend, kind: type[Procedures] | None) -> None:
        super().__init__(backend)
        self._kind = kind
        self._procedures: Procedures | None = None
        self._look_at = 0.0
        self._id_held_until = 0.0
        self._declines: dict[tuple[str, str], _Declines] = {}

    async def add(self, queue: str, jobs: Sequence[NewJob]) -> list[Added]:
        if (
            0 < len(jobs) <= CROWD
            and monotonic() > self._id_held_until
            and all(map(_never_expires, jobs))
        ):
            try:
                if await self._call("add", queue, lambda them, db: them.add(db, queue, jobs)):
                    return [True] * len(jobs)
            except RowLocked:
                self._id_held_until = monotonic() + HELD_ID_TIME
        return await super().add(queue, jobs)

    async def exchange(self, queue: str, request: Exchange) -> ExchangeResult:
        if _is_common(request):
            key = key_of(queue)
            answer = await self._call(
                "exchange", queue, lambda them, db: them.exchange(db, key, request)
            )
            if answer is not None:
                return answer
        return await super().exchange(queue, request)

    async def _exchange_in(self, db: Connection, queue: str, request: Exchange) -> ExchangeResult:
        assert isinstance(db, ServerConnection)
        answer = await super()._exchange_in(db, queue, request)
        spare_slots = len(answer.jobs) < request.count
        db.note_turn(key_of(queue), request.worker, spare_slots=spare_slots, more=answer.more)
        return answer

    async def _watch(self, queue: str, ids: Sequence[str], level: int) -> None:
        key = key_of(queue)
        if not await self._call("watch", queue, lambda them, db: them.watch(db, key, ids, level)):
            await super()._watch(queue, ids, level)

    async def _call(
        self,
        verb: str,
        queue: str,
        call: Callable[[Procedures, ServerConnection], Awaitable[T | None]],
    ) -> T | None:
        """The procedure's answer, or None if the portable verb has to do the work."""
        declines = self._declines.get((verb, queue))
        if declines and declines.to_skip:
            declines.to_skip -= 1
            return None
        procedures = self._procedures or await self._look_for_procedures()
        if procedures is None:
            return None

        async def work(db: Connection) -> T | None:
            assert isinstance(db, ServerConnection)
            return await call(procedures, db)

        try:
            answer = await self.run(work, "autocommit")
        except NoProcedure:
            self._procedures = None
            return None
        except MissingSchema:
            self._procedures, self._look_at = None, 0
            raise
        if answer is not None:
            self._declines.pop((verb, queue), None)
        elif declines is None:
            self._declines[verb, queue] = _Declines()
        else:
            declines.skipped = declines.to_skip = min(2 * declines.skipped or 1, MOST_SKIPPED)
        return answer

    async def _look_for_procedures(self) -> Procedures | None:
        if self._kind is None or monotonic() < self._look_at:
            return None
        procedures = await self.run(self._kind.of, "read")
        usable = not await self.run(procedures.missing, "read") or (
            self._backend.options.migrate and await self._install(procedures)
        )
        self._procedures, self._look_at = procedures if usable else None, monotonic() + LOOK_AGAIN
        return self._procedures

    async def _install(self, procedures: Procedures) -> bool:
        try:
            await self._send(procedures.install, "schema")
        except StoreUnavailable:
            raise
        except StoreError:
            return False  # as a rule for want of rights, which `diagnose` reports
        return True

    async def migrate(self, *, finish: bool = False) -> int:
        number = await super().migrate(finish=finish)
        if self._kind is not None:
            await self._install(await self._send(self._kind.of, "read"))
            self._look_at = 0
        return number

    async def diagnose(self) -> list[Finding]:
        findings = await super().diagnose()
        if self._kind is None:
            return [*findings, finding("procedures", None, "turned off by the URL")]
        missing = not (self._procedures or await self._look_for_procedures())
        return [*findings, finding("procedures", missing and _MISSING, "installed")]
