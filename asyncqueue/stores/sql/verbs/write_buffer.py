"""Writes that gather in memory and go out as a few statements, however many jobs there are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from asyncqueue.stores.sql.dialects.base import Connection, Statement
from asyncqueue.stores.sql.schema.tables import JOBS, Table


class WriteBuffer:
    """One queue's unsent writes. Those of one flush may run in any order, so no two may touch the
    same row, unless they are an `update` or a `delete` of a job."""

    def __init__(self, db: Connection, key: int) -> None:
        self._db = db
        self._key = key
        self._jobs: dict[int, dict[str, Any]] = {}
        self._statements: list[Statement] = []

    def update(self, seq: int, columns: dict[str, Any]) -> None:
        """Set columns of a job. The buffer keeps the dictionary."""
        earlier = self._jobs.setdefault(seq, columns)
        if earlier is not columns:
            earlier.update(columns)

    def delete(self, seqs: Sequence[int]) -> None:
        """Delete jobs."""
        if seqs:
            for seq in seqs:
                self._jobs.pop(seq, None)
            self.send(*self._db.dialect.delete(JOBS, seqs))

    def put(self, table: Table, rows: Sequence[dict[str, Any]]) -> None:
        """Insert or update rows of this queue."""
        if rows:
            values = [(self._key, *row.values()) for row in rows]
            columns = ["queue_key", *rows[0]]
            self.send(*self._db.dialect.insert(table, columns, values, replace=True))

    def execute(self, sql: str, **params: Any) -> None:
        self.send(self._db.dialect.bind(sql, {"key": self._key, **params}))

    def send(self, *statements: Statement) -> None:
        self._statements += statements

    async def flush(self) -> None:
        if not (self._jobs or self._statements):
            return
        alike: defaultdict[tuple[str, ...], list[tuple[Any, ...]]] = defaultdict(list)
        for seq, columns in self._jobs.items():
            alike[tuple(columns)].append((*columns.values(), seq))
        statements, self._statements, self._jobs = self._statements, [], {}
        for names, rows in alike.items():
            statements += self._db.dialect.update(JOBS, names, rows)
        await self._db.run_all(statements)
