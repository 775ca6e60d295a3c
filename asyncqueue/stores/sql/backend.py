"""What the backends of all SQL databases share."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from asyncqueue.stores.contract.store import Backend, StoreOptions
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, Work
from asyncqueue.stores.sql.engines.base import Engine
from asyncqueue.stores.sql.runner import Runner
from asyncqueue.stores.sql.schema import migrations
from asyncqueue.stores.sql.verbs import adding


class SqlBackend(Backend):
    def __init__(self, dialect: Dialect, options: StoreOptions, description: str) -> None:
        self.dialect = dialect
        self.options = options
        self.description = description

    def migration_sql(self, since: int = 0) -> str:
        return "".join(f"{text};\n\n" for text in migrations.statements(self.dialect, since))[:-1]

    @abstractmethod
    def engine(self) -> Engine: ...

    @abstractmethod
    async def prepare_caller(self, store: Runner) -> Work[None]:
        """What checks a caller's connection, and makes it fit to add jobs with."""

    async def run_aside(self, caller: Connection, work: Work[Any], own: adding.Aside) -> Any:
        """Run work that locks a queue, while the `caller`'s transaction stays open."""
        return await own(work)
