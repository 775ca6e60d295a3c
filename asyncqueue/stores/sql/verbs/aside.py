"""The steps that the store takes under a queue's lock for a caller, whose own transaction must not.

Each is work for a transaction of the store's own, which commits at once.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from asyncqueue.stores.contract.journal import Append, Appended
from asyncqueue.stores.sql.dialects.base import Connection
from asyncqueue.stores.sql.verbs import adding, journal, staged, transaction
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue


@dataclass(frozen=True, slots=True)
class FreeIds:
    """Prunes those of these jobs that have outlived their retention."""

    queue: str
    ids: Collection[str]

    async def __call__(self, db: Connection) -> None:
        await adding.freeing(self.queue, self.ids)(db)


@dataclass(frozen=True, slots=True)
class Share:
    """Gives callbacks to jobs, and takes away the owners of `shared` ones. Answers which of all
    those jobs it found; a callback for any other is left out."""

    queue: str
    callbacks: Sequence[tuple[str, bytes]]
    shared: Sequence[str]

    async def __call__(self, db: Connection) -> set[str]:
        return await transaction.locking(self.queue, self._share)(db)

    async def _share(self, locked: LockedQueue) -> set[str]:
        found = set(await locked.jobs([*self.shared, *(name for name, _ in self.callbacks)]))
        callbacks = [each for each in self.callbacks if each[0] in found]
        await adding.finish(locked, adding.Addition([], callbacks, list(self.shared)))
        return found


@dataclass(frozen=True, slots=True)
class AllowAppend:
    """Answers as `append` would, without writing. If that is "added", the job gets `tx_lock`."""

    queue: str
    append: Append
    tx_lock: int

    async def __call__(self, db: Connection) -> Appended:
        missing: Appended = "missing"
        return await transaction.locking_existing(self.queue, self._allow, missing)(db)

    async def _allow(self, locked: LockedQueue) -> Appended:
        while locked.inbox_pending and await staged.apply_entries(locked):
            pass
        append = self.append
        answer = (await journal.preview(locked.db, locked.key, locked.now, [append])).write(append)
        if answer == "added":
            locked.update((await locked.jobs([append.job]))[append.job], tx_lock=self.tx_lock)
        return answer


@dataclass(frozen=True, slots=True)
class ConfirmLocks:
    """Gives each job its `tx_lock` if the token holds its lock, and answers which locks do."""

    queue: str
    tx_locks: Mapping[tuple[str, str], int]
    """By job id and token."""

    async def __call__(self, db: Connection) -> set[tuple[str, str]]:
        none: set[tuple[str, str]] = set()
        return await transaction.locking_existing(self.queue, self._confirm, none)(db)

    async def _confirm(self, locked: LockedQueue) -> set[tuple[str, str]]:
        held = set()
        for job in (await locked.jobs([name for name, _ in self.tx_locks])).values():
            if (lock := (job.id, job.locked_by or "")) in self.tx_locks:
                locked.update(job, tx_lock=self.tx_locks[lock])
                held.add(lock)
        return held
