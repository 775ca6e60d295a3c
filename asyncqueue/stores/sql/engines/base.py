"""What a store needs of whatever runs its transactions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Literal

from asyncqueue.errors import StoreUnavailable
from asyncqueue.stores.sql.dialects.base import T, Work
from asyncqueue.stores.sql.notifications.polling import Read
from asyncqueue.stores.sql.notifications.subscribers import Subscribers

Mode = Literal["read", "write", "urgent", "nowait", "autocommit", "urgent call", "schema"]
"""An `urgent` write waits behind no other verb. A `nowait` one raises `RowLocked` rather than wait
for a locked row. In a `read` or with `autocommit`, each statement on a server is a transaction of
its own, so no lock is held between round trips. An `urgent call` is both urgent and that. A
change of `schema` may take long."""


class MissingSchema(StoreUnavailable):
    """The tables or routines have gone since the store last looked. Its next verb looks again."""


class Engine(ABC):
    """Runs one store's transactions."""

    @abstractmethod
    async def run(self, work: Work[T], mode: Mode) -> T:
        """Run work in a transaction, again if it loses a race, and publish its notices."""

    @abstractmethod
    async def notify(self, listeners: Subscribers, read: Read) -> None:
        """Keep the listeners informed until cancelled."""

    @abstractmethod
    async def close(self) -> None: ...
