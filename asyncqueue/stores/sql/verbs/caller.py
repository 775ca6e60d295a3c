"""Writing in a caller's transaction, which may stay open for long, and so locks only new rows."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from asyncqueue.errors import AsyncQueueError, PayloadTooLarge
from asyncqueue.stores.contract.journal import Append, Appended
from asyncqueue.stores.contract.records import Added, IdTaken, NewJob, Notification, Outcome
from asyncqueue.stores.sql.dialects.base import Connection, T, Work
from asyncqueue.stores.sql.notifications.subscribers import Notice
from asyncqueue.stores.sql.schema.encoding import pack_callbacks, unpack_callbacks
from asyncqueue.stores.sql.schema.rows import VERSION
from asyncqueue.stores.sql.schema.tables import JOBS, REGISTERS, STAGED, digest_of, key_of
from asyncqueue.stores.sql.schema.version import refuse_newer
from asyncqueue.stores.sql.verbs import adding, journal
from asyncqueue.stores.sql.verbs.aside import AllowAppend, ConfirmLocks, FreeIds, Share

_STAGED_ROW = "{staged} WHERE tx_lock = :lock AND topic = :topic AND id = :id"


class Aside(Protocol):
    """Runs work in a transaction of the store's own, which sees what is committed now."""

    def __call__(self, work: Work[T], /) -> Awaitable[T]: ...


class Caller:
    """A caller's open transaction, writing to one queue."""

    def __init__(self, db: Connection, queue: str, aside: Aside) -> None:
        self._db = db
        self._queue = queue
        self._key = key_of(queue)
        self._aside = aside

    async def add(self, jobs: Sequence[NewJob]) -> list[Added]:
        db, queue, key = self._db, self._queue, self._key
        now, can_read = await self._begin()
        await self._wait_for_turn(sorted({job.sequence for job in jobs if job.sequence}))
        # An insert that meets a duplicate would, on MySQL, lock the job that is there.
        existing = await adding.read_existing(db, key, jobs, now) if can_read else {}
        # The caller's snapshot may show a job that has gone since, whose id is free.
        if seen := [job for job in jobs if job.id in existing]:
            existing = await self._aside(lambda own: adding.read_existing(own, key, seen, now))
        if ids := adding.outlived(jobs, existing):
            await self._aside(FreeIds(queue, ids))
            existing = {name: job for name, job in existing.items() if name not in ids}
        existing = await adding.insert_missing(db, queue, jobs, now, existing, from_caller=True)
        if unseen := [job for job in jobs if job.id in existing and existing[job.id].meta is None]:
            existing |= await self._aside(lambda own: adding.read_existing(own, key, unseen, now))
        addition = adding.judge(jobs, existing)
        if addition.needs_lock:
            await self._finish(addition)
        await self._announce()
        return addition.answers

    async def _finish(self, addition: adding.Addition) -> None:
        """Give callbacks to the jobs that were there, and take away their owners. The store's own
        connection can't see a job that this transaction has added, so that is changed here."""
        db = self._db
        ids = [*addition.shared, *(name for name, _ in addition.callbacks)]
        found = await self._aside(Share(self._queue, addition.callbacks, addition.shared))
        own = await journal.read_jobs(db, self._key, [name for name in ids if name not in found])
        for job in own.values():
            added = [callback for name, callback in addition.callbacks if name == job.id]
            callbacks = [*dict.fromkeys([*unpack_callbacks(job.callbacks), *added])]
            values = [pack_callbacks(callbacks), None if job.id in addition.shared else job.owner]
            await db.run_all(
                [*db.dialect.update(JOBS, ["callbacks", "owner"], [[*values, job.seq]])]
            )

    async def append(self, appends: Sequence[Append]) -> list[Appended]:
        starts = {at: each.start for at, each in enumerate(appends) if each.start}
        added = await self.add(list(starts.values())) if starts else []
        conflicts = {
            at for at, each in zip(starts, added, strict=True) if isinstance(each, IdTaken)
        }
        now, can_read = await self._begin()
        unlocked = [each for each in appends if each.token is None]
        preview = partial(journal.preview, key=self._key, now=now, writes=unlocked)
        journals = await (preview(self._db) if can_read else self._aside(preview))
        answers: list[Appended] = []
        for at, each in enumerate(appends):
            if at in conflicts:
                answers.append("conflict")
            elif each.token is not None:
                answers.append(await self._append_as_holder(each, each.token, now))
            else:
                answers.append(journals.write(each))
                if answers[-1] == "added":
                    await self._stage(secrets.randbits(63), now, self._entry(each))
                    self._db.notices.append(Notice(self._key, Notification.ADDED))
        await self._announce()
        return answers

    async def complete(self, outcomes: Sequence[Outcome]) -> list[bool]:
        now, _ = await self._begin()
        for each in outcomes:
            if reason := self._db.dialect.refusal(each.result):
                raise PayloadTooLarge(f"job {each.id}: the result {reason}")
        locks = {(each.id, each.token): self._tx_lock(each.id, each.token) for each in outcomes}
        staged: set[tuple[str, str]] = set()
        try:
            for each in outcomes:
                if await self._stage_completion(each, locks[each.id, each.token], now):
                    staged.add((each.id, each.token))
            held = staged & await self._aside(ConfirmLocks(self._queue, locks))
            accepted = [each for each in outcomes if (each.id, each.token) in held]
            if followups := [job for each in accepted for job in each.followups]:
                await self.add(followups)
        except (AsyncQueueError, asyncio.CancelledError):
            # The caller may catch this and commit. A row that was never confirmed would then stay
            # for ever. If the transaction has broken, it can't commit anyway.
            with suppress(Exception):
                for lock in staged:
                    await self._unstage(locks[lock], "", "")
            raise
        for lock in staged - held:
            await self._unstage(locks[lock], "", "")
        return [(each.id, each.token) in held for each in outcomes]

    async def _stage_completion(self, outcome: Outcome, lock: int, now: int) -> bool:
        await self._db.dialect.hold_for_transaction(self._db, lock)
        row = {"topic": "", "id": "", "job": outcome.id, "locked_by": outcome.token}
        ending = {"data": outcome.result, "keep": outcome.keep, "waited": outcome.waited}
        return await self._stage(lock, now, row | ending)

    async def _append_as_holder(self, append: Append, token: str, now: int) -> Appended:
        lock = self._tx_lock(append.job, token)
        allow = AllowAppend(self._queue, append, lock)
        # Asking first applies an earlier transaction's entry with this id. On MySQL, an insert that
        # met its row would lock that, and nobody could apply it until this transaction ended.
        answer = await self._aside(allow)
        if answer != "added":
            return answer
        await self._db.dialect.hold_for_transaction(self._db, lock)
        if not await self._stage(lock, now, self._entry(append)):
            return "repeated"
        answer = await self._aside(allow)
        if answer == "added" or await self._unstage(lock, append.topic, append.id):
            return answer
        # The row has gone, so it is this entry that was applied: the store's transaction was a
        # part of the caller's, as on SQLite, or the caller's connection commits each statement.
        return "added" if answer == "repeated" else answer

    async def _begin(self) -> tuple[int, bool]:
        """The store's time, and whether this transaction can read the tables."""
        try:
            [(now, version)] = await self._db.fetch(f"SELECT {{now}}, {VERSION}")
        except Exception as error:
            if not self._db.dialect.is_too_new(error):
                raise
            # First use has just made the tables. The caller can't read them, but can insert.
            return await self._db.now(), False
        refuse_newer(version)
        return now, True

    async def _wait_for_turn(self, sequences: Sequence[str]) -> None:
        """Where the database can't tell the order of commits, make it the order of the inserts:
        wait for any other open transaction that has added to one of these sequences.

        The lock is that of a row which is inserted and deleted again, and so is never seen.
        """
        db = self._db
        for name in () if db.dialect.orders_commits else sequences:
            row = [f"\tsequence {self._key}", name, ""]
            columns = ["name", "grp", "revision"]
            await db.run_all([*db.dialect.insert(REGISTERS, columns, [row], replace=True)])
            sql = "DELETE FROM {registers} WHERE name = :name AND grp = :grp"
            await db.execute(sql, name=row[0], grp=name)

    def _tx_lock(self, job: str, token: str) -> int:
        return digest_of(f"{self._db.dialect.prefix}\n{self._queue}\n{job}\n{token}")

    def _entry(self, append: Append) -> dict[str, Any]:
        return {
            "queue_key": self._key,
            "job": append.job,
            "topic": append.topic,
            "id": append.id,
            "data": append.data,
            "locked_by": append.token,
            "most": append.limit,
            "unless_topic": append.unless,
            "finished_too": int(append.finished_too),
        }

    async def _stage(self, lock: int, now: int, row: dict[str, Any]) -> bool:
        columns = ["tx_lock", "staged_at", *row]
        return await self._db.insert_new(STAGED, columns, [[lock, now, *row.values()]]) == 1

    async def _unstage(self, lock: int, topic: str, name: str) -> bool:
        sql = f"DELETE FROM {_STAGED_ROW}"
        return await self._db.execute(sql, lock=lock, topic=topic, id=name) == 1

    async def _announce(self) -> None:
        db = self._db
        for sql in db.dialect.announce(db.notices):
            await db.execute(sql)
        db.notices.clear()
