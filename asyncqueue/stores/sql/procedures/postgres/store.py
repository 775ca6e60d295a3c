"""The store on PostgreSQL. What only reads, and `move`, `restore` and `remove`, stay portable."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, Literal

from pydantic_core import from_json

from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.contract.journal import (
    Appended,
    Ending,
    JournalPage,
    JournalRead,
    JournalWrite,
)
from asyncqueue.stores.contract.records import (
    Added,
    Amendment,
    Exchange,
    ExchangeResult,
    NewJob,
    ScheduleWrite,
    TaskStats,
)
from asyncqueue.stores.contract.registers import Register, RegisterWrite, register_topic
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql import runner
from asyncqueue.stores.sql.dialects.base import Connection, Row, T, Work
from asyncqueue.stores.sql.engines.base import Mode
from asyncqueue.stores.sql.engines.postgres_connection import PostgresConnection
from asyncqueue.stores.sql.procedures.postgres import encoding
from asyncqueue.stores.sql.procedures.postgres.encoding import Request
from asyncqueue.stores.sql.procedures.postgres.routines import PostgresRoutines
from asyncqueue.stores.sql.procedures.store import ProcedureStore
from asyncqueue.stores.sql.schema.encoding import pack_limits
from asyncqueue.stores.sql.schema.tables import key_of
from asyncqueue.stores.sql.verbs.aside import AllowAppend, ConfirmLocks, FreeIds, Share
from asyncqueue.stores.sql.verbs.holding import Lock
from asyncqueue.values.limits import Limits


class PostgresStore(ProcedureStore[PostgresRoutines]):
    async def _call(
        self,
        routines: PostgresRoutines,
        verb: str,
        queue: str,
        request: Request,
        mode: Mode = "autocommit",
    ) -> Row:
        return await self.run(partial(routines.call, verb=verb, queue=queue, request=request), mode)

    async def _ask(
        self, routines: PostgresRoutines, verb: str, queue: str, request: Request
    ) -> Any:
        """A verb's answer. A row that another transaction holds is waited for between tries."""
        await self._trim_changes()
        row = await self._outwait(
            lambda _: self._call(routines, verb, queue, request), runner.LONG_WAIT
        )
        return row[0] and from_json(row[0])

    # Producers

    async def _add_once(self, queue: str, jobs: Sequence[NewJob], *, again: bool) -> list[Added]:
        if not (routines := await self._routines()):
            return await super()._add_once(queue, jobs, again=again)
        request = Request(is_ordered=any(job.key or job.sequence for job in jobs))
        row = await self._call(routines, "add", queue, request.set(jobs=request.new_jobs(jobs)))
        return [True] * len(jobs) if row[0] is None else encoding.added(from_json(row[0]))

    async def _admit_once(self, queue: str) -> bool:
        if not (routines := await self._routines()):
            return await super()._admit_once(queue)
        return bool(await self._ask(routines, "admit", queue, Request()))

    async def _aside(self, work: Work[T]) -> T:
        routines = await self._routines()
        if routines and isinstance(work, FreeIds | Share | AllowAppend | ConfirmLocks):
            answer: T = await self._step_aside(routines, work)
            return answer
        return await super()._aside(work)

    async def _step_aside(
        self, routines: PostgresRoutines, step: FreeIds | Share | AllowAppend | ConfirmLocks
    ) -> Any:
        ask = partial(self._ask, routines)
        match step:
            case FreeIds(queue, ids):
                return await ask("free_ids", queue, Request(ids=list(ids)))
            case Share(queue, callbacks, shared):
                request = _with_callbacks(callbacks).set(shared=list(shared))
                return set(await ask("share_jobs", queue, request))
            case AllowAppend(queue, append, tx_lock):
                request = Request(tx_lock=tx_lock)
                request.set(writes=[request.journal_write(append)])
                return await ask("allow_append", queue, request)
            case ConfirmLocks(queue, locks):
                request = Request(locks=[(*lock, tx_lock) for lock, tx_lock in locks.items()])
                return set(compress(locks, await ask("confirm_locks", queue, request)))

    # Workers

    async def exchange(self, queue: str, request: Exchange) -> ExchangeResult:
        if not (routines := await self._routines()):
            return await super().exchange(queue, request)
        row = await self._call(routines, "exchange", queue, encoding.exchanging(request))
        return encoding.exchange_result(row)

    async def _exchange_in(self, db: Connection, queue: str, request: Exchange) -> ExchangeResult:
        assert isinstance(db, PostgresConnection)
        answer = await super()._exchange_in(db, queue, request)
        spare_slots = len(answer.jobs) < request.count
        db.note_idleness(key_of(queue), request.worker, spare_slots=spare_slots, more=answer.more)
        return answer

    async def _extend_once(
        self, queue: str, locks: Sequence[Lock], lease: int
    ) -> tuple[list[Lock], list[Lock]]:
        if not (routines := await self._routines()):
            return await super()._extend_once(queue, locks, lease)
        ids, tokens = zip(*locks, strict=True)
        request = Request(ids=ids, tokens=tokens, lease=lease)
        answers = from_json(
            (await self._call(routines, "extend", queue, request, "urgent call"))[0]
        )
        lost = [lock for lock, answer in zip(locks, answers, strict=True) if "lost" in answer]
        return lost, [lock for lock, answer in zip(locks, answers, strict=True) if "busy" in answer]

    async def amend(self, queue: str, amendments: Sequence[Amendment]) -> list[bool]:
        if not (routines := await self._routines()):
            return await super().amend(queue, amendments)
        request = Request()
        encoded = [request.amendment(each) for each in amendments]
        return list(await self._ask(routines, "amend", queue, request.set(amendments=encoded)))

    async def progress(self, queue: str, job: str, token: str, data: bytes) -> bool:
        if not (routines := await self._routines()):
            return await super().progress(queue, job, token, data)
        request = Request(id=job, token=token)
        request.blob(data)
        return bool(await self._ask(routines, "progress", queue, request))

    # Jobs

    async def _watch(self, queue: str, ids: Sequence[str], level: int) -> None:
        if not (routines := await self._routines()):
            await super()._watch(queue, ids, level)
            return
        await self._ask(routines, "watch", queue, Request(ids=list(ids), level=int(level)))

    async def change(self, queue: str, change: Change) -> int:
        if not (routines := await self._routines()):
            return await super().change(queue, change)
        return int(await self._ask(routines, "change", queue, encoding.changing(change)))

    async def prune(self, queue: str, limit: int = BATCH) -> int:
        if not (routines := await self._routines()):
            return await super().prune(queue, limit)
        return int(await self._ask(routines, "prune", queue, Request(limit=limit)))

    # Journals and the outbox

    async def append(self, queue: str, appends: Sequence[JournalWrite]) -> list[Appended]:
        if not (appends and (routines := await self._routines())):
            return await super().append(queue, appends)
        return list(await self._ask(routines, "append", queue, encoding.appending(appends)))

    async def read_journal(
        self, queue: str, reads: Sequence[JournalRead], *, watch: bool = False
    ) -> tuple[int, list[JournalPage]]:
        if not (routines := await self._routines()):
            return await super().read_journal(queue, reads, watch=watch)
        request = Request(reads=list(reads), ids=list({read.job for read in reads}), watch=watch)
        return encoding.journal_pages(await self._call(routines, "read_journal", queue, request))

    async def add_callbacks(self, queue: str, follows: Sequence[tuple[str, bytes]]) -> None:
        if not (follows and (routines := await self._routines())):
            await super().add_callbacks(queue, follows)
            return
        await self._ask(routines, "add_callbacks", queue, _with_callbacks(follows))

    async def endings(self, queue: str) -> list[Ending]:
        if not (routines := await self._routines()):
            return await super().endings(queue)
        return encoding.endings(await self._call(routines, "endings", queue, Request()))

    # Queues

    async def add_task_stats(self, queue: str, minutes: Sequence[TaskStats]) -> None:
        if not (routines := await self._routines()):
            await super().add_task_stats(queue, minutes)
            return

        async def add(db: Connection) -> None:
            request = Request(minutes=list(minutes))
            await routines.call(db, "add_task_stats", queue, request, may_repeat=False)

        await self.run(add, "autocommit")

    async def set_paused(self, queue: str, paused: bool, duration: int | None = None) -> None:
        if not (routines := await self._routines()):
            await super().set_paused(queue, paused, duration)
            return
        request = Request(paused=paused, duration=duration if paused else None)
        await self._ask(routines, "set_paused", queue, request)

    async def set_limits(
        self, queue: str, layer: Literal["declared", "override"], limits: Limits | None
    ) -> None:
        if not (routines := await self._routines()):
            await super().set_limits(queue, layer, limits)
            return
        request = Request(layer=layer)
        request.blob(pack_limits(limits))
        await self._ask(routines, "set_limits", queue, request)

    async def write_schedules(self, queue: str, writes: Sequence[ScheduleWrite]) -> list[bool]:
        if not (writes and (routines := await self._routines())):
            return await super().write_schedules(queue, writes)
        request = Request()
        request.set(writes=[request.schedule_write(each) for each in writes])
        return list(await self._ask(routines, "write_schedules", queue, request))

    # The whole store

    async def swap(self, name: str, group: str, write: RegisterWrite | None) -> Register:
        if not (write and (routines := await self._routines())):
            return await super().swap(name, group, write)
        await self._trim_changes()
        request = Request(name=name, grp=group, expect=write.expect, revision=write.revision)
        request.set(keep=write.keep, notify=write.signal).blob(write.data)
        answer, _, data = await self._call(routines, "swap", register_topic(name), request)
        now, revision, written_at = from_json(answer)
        return Register(name, group, now, revision or "", written_at or 0, data or b"")


def _with_callbacks(callbacks: Sequence[tuple[str, bytes]]) -> Request:
    return Request(
        ids=[job for job, _ in callbacks], callbacks=[each.decode() for _, each in callbacks]
    )
