"""One of the store's own connections to a database server, and the deadlines that it keeps."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Sequence

from asyncqueue.stores.sql.dialects.base import Connection, Row, Statement, T
from asyncqueue.stores.sql.engines.base import Mode

ABANDONED = 5
"""Seconds after which a transaction is ended if its client has frozen or been cut off."""
LOCK_WAIT = ABANDONED + 1
"""Seconds for which a statement waits for a lock."""
LOCK_TRY = 1
"""The same within a transaction, which is then begun again. A client that froze while it waited
would otherwise be given the lock, and hold everyone up for `ABANDONED` seconds more."""
ABANDONED_SOON = 1
"""Takes the place of `ABANDONED` in a transaction that waits for the whole of `LOCK_WAIT`, and so
may well be given the lock after its client has frozen."""
NOWAIT_MS = 10
PATIENCE = LOCK_WAIT + 2
"""Seconds that one round trip may take."""
MIGRATION_PATIENCE = 3600


class Conflict(Exception):
    """The transaction lost a deadlock, or waited too long for a lock. It can simply run again."""


class ServerConnection(Connection):
    patience: float = PATIENCE
    idle_since = 0.0
    answered = False
    """Whether the server has answered since the connection left the pool."""
    called = False
    """Whether the current work is a `call`."""
    lock_wait = LOCK_TRY
    """Seconds for which the current transaction waits for a lock, unless it is `nowait`."""
    may_wait = False
    """Whether `lock_wait` is in force."""
    max_idle = ABANDONED
    """Seconds for which the server waits for the current transaction's next statement."""

    def prepare(self, *, waits_long: bool) -> None:
        """Forget the previous work."""
        self.lock_wait = LOCK_WAIT if waits_long else LOCK_TRY
        self.max_idle = ABANDONED_SOON if waits_long else ABANDONED
        self.notices = []
        self.patience = PATIENCE
        self.answered = self.called = self.may_wait = False

    @abstractmethod
    async def begin(self, mode: Mode) -> None:
        """Start a transaction, unless work of this mode needs none."""

    @abstractmethod
    async def commit(self) -> None: ...

    @abstractmethod
    async def rollback(self) -> None: ...

    @abstractmethod
    async def close(self) -> None:
        """Hang up without waiting for the server, which rolls back whatever is open."""

    def is_closed(self) -> bool:
        """Whether the server is known to have hung up."""
        return False

    async def call(self, statement: Statement) -> Sequence[Row]:
        """Send a whole verb, which commits and notifies by itself and is safe to send again."""
        self.called = True
        return await self.query(statement)

    async def in_time(self, round_trip: Awaitable[T]) -> T:
        async with asyncio.timeout(self.patience):
            answer = await round_trip
        self.answered = True
        return answer
