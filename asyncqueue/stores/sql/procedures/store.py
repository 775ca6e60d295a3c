"""What the stores that have routines share: finding them, and installing them at first use."""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import Generic, TypeVar

from asyncqueue.errors import StoreAccessDenied
from asyncqueue.stores.sql.backend import SqlBackend
from asyncqueue.stores.sql.dialects.base import Work, finding
from asyncqueue.stores.sql.procedures.routines import Routines
from asyncqueue.stores.sql.store import SqlStore
from asyncqueue.values.model import Finding

R = TypeVar("R", bound=Routines)

LOOK_AGAIN = 60
"""Seconds after which a store that found no routines looks for them again."""

_MISSING = (
    "this release's stored routines aren't installed, or this user may not call them, so workers "
    "take turns far more slowly, and a frozen one can pause its queue; run `asyncqueue migrate` as "
    "a user who may create them. MySQL also needs EXECUTE, and PostgreSQL a database in UTF8"
)


class ProcedureStore(SqlStore, Generic[R]):
    """Without its routines, it works by the portable verbs."""

    def __init__(self, backend: SqlBackend, kind: type[R] | None) -> None:
        super().__init__(backend)
        self._kind = kind
        self._found: R | None = None
        self._look_at = 0.0
        self._looking = asyncio.Lock()

    async def _get_ready(self) -> None:
        # This is also where a store starts again, after a verb has missed a table or a routine.
        await super()._get_ready()
        self._look_at = 0
        self._found = None

    async def _routines(self) -> R | None:
        if self._kind is None:
            return None
        if not self._ready:
            await self._get_ready()
        if self._found is None and monotonic() >= self._look_at:
            async with self._looking:
                if self._found is None and monotonic() >= self._look_at:
                    self._found = await self._look(may_install=self._may_migrate)
                    self._look_at = monotonic() + LOOK_AGAIN
        return self._found

    async def _look(self, *, may_install: bool) -> R | None:
        routines = await self.run(self._kind.of, "read") if self._kind else None
        if routines is None or await self.run(routines.are_usable, "read"):
            return routines
        if may_install and await self._try_to(routines.install):
            await self._try_to(routines.drop_earlier)
            if await self.run(routines.are_usable, "read"):
                return routines
        return None

    async def _try_to(self, change: Work[None]) -> bool:
        try:
            await self.run(change, "schema")
        except StoreAccessDenied:
            return False  # which `diagnose` reports
        return True

    async def migrate(self) -> int:
        number = await super().migrate()
        self._found = await self._look(may_install=True)
        return number

    async def diagnose(self) -> list[Finding]:
        findings = await super().diagnose()
        if self._kind is None:
            return [*findings, finding("procedures", None, "turned off by the URL")]
        missing = await self._routines() is None
        return [*findings, finding("procedures", missing and _MISSING, "installed")]
