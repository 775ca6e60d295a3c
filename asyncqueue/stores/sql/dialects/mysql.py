"""The spelling of statements on MySQL and MariaDB, and what can be wrong with their set-up."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from asyncqueue.errors import StoreUnavailable
from asyncqueue.stores.contract.store import BATCH
from asyncqueue.stores.sql.dialects.base import Connection, Dialect, Rows, Statement, finding
from asyncqueue.stores.sql.engines.connection import LOCK_WAIT, MIGRATION_PATIENCE
from asyncqueue.stores.sql.schema.tables import Table, Type, key_of
from asyncqueue.values.model import Finding

PACKET = 1 << 20
"""Rows and statements share a packet up to this size."""
MAX_STATEMENT = 32 << 20
"""asyncmy 0.3 garbles a longer one."""
AFTER_TRANSACTION = (
    f"SET SESSION autocommit = 1, wait_timeout = 28800, lock_wait_timeout = {LOCK_WAIT}, "
    f"innodb_lock_wait_timeout = {LOCK_WAIT}"
)
"""Undoes what a transaction of the store's may have set."""
ROW_LOCKED = (1205, 3572)
"""The codes of the errors that end a wait for a row."""
_OVERHEAD = 64 << 10
# Each server reads only its own comment. Both collations compare bytes, and heed trailing spaces.
EXACT = (
    "CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */"
)


def _code(error: Exception) -> object:
    arguments = getattr(error, "orig", error).args  # SQLAlchemy wraps the driver's error
    return arguments[0] if arguments else None


def _as_text(value: bytes) -> int:
    """The length of a value in a statement, once it is escaped."""
    return len(value) + sum(map(value.count, b"\"'\\\n\r\0\x1a"))


def _as_base64(value: bytes) -> int:
    return len(value) * 4 // 3


def packets(rows: Rows) -> Iterator[slice]:
    """Split rows so that each part fits in a packet."""
    start = size = 0
    for at, row in enumerate(rows):
        more = sum([2 * len(value) if isinstance(value, bytes | str) else 24 for value in row])
        if at > start and (size + more > PACKET or at - start == BATCH):
            yield slice(start, at)
            start, size = at, 0
        size += more
    yield slice(start, None)


class MySql(Dialect):
    title = "MySQL"
    now = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000)"
    types: ClassVar[Mapping[Type, str]] = {
        "serial": "BIGINT AUTO_INCREMENT PRIMARY KEY",
        "int": "BIGINT",
        "name": "VARCHAR(255)",
        "word": "VARCHAR(64)",
        "bytes": "LONGBLOB",
    }
    marker = "%s"
    has_table = (
        "SELECT 1 FROM information_schema.tables "
        "WHERE table_schema = DATABASE() AND table_name = :name"
    )
    whereabouts = "SELECT DATABASE()"
    max_packet = 1 << 30
    """The server's `max_allowed_packet`, as of the latest connection."""
    least_wait = 1
    """The lowest `innodb_lock_wait_timeout` that the server takes, likewise."""

    def table(self, word: str, index: str | None = None) -> str:
        if index is None:
            return self.name(word)
        name = {"seq": "PRIMARY", "id": "id"}.get(index) or self.name(index)
        return f"{self.name(word)} FORCE INDEX ({name})"

    def value(self, value: Any, args: list[Any]) -> str:
        if isinstance(value, bytes):
            # Drivers send bytes in hex, at twice the size.
            if len(value) < _OVERHEAD or _as_text(value) <= _as_base64(value):
                with suppress(UnicodeDecodeError):
                    return super().value(value.decode(), args)
            return f"FROM_BASE64({super().value(b64encode(value).decode(), args)})"
        return super().value(value, args)

    def delete(self, table: Table, seqs: Sequence[int]) -> Iterator[Statement]:
        # Given a list, MySQL may scan a small table, and wait for rows in callers' transactions.
        for seq in seqs:
            yield Statement(f"DELETE FROM {self.name(table.name)} WHERE seq = %s", [seq])

    def chunks(self, rows: Rows) -> Iterator[Rows]:
        return (rows[part] for part in packets(rows))

    def insert(
        self, table: Table, columns: Sequence[str], rows: Rows, *, replace: bool
    ) -> Iterator[Statement]:
        changes = ", ".join(f"{name} = VALUES({name})" for name in columns if name not in table.key)
        # Unlike an update that changes nothing, IGNORE leaves the row that is there unlocked.
        verb, ending = ("", f" ON DUPLICATE KEY UPDATE {changes}") if replace else (" IGNORE", "")
        for chunk in self.chunks(rows):
            args: list[Any] = []
            values = ", ".join([self.row(row, args) for row in chunk])
            target = f"{self.name(table.name)} ({', '.join(columns)})"
            yield Statement(f"INSERT{verb} INTO {target} VALUES {values}{ending}", args)

    def refusal(self, value: bytes) -> str | None:
        room = min(self.max_packet, MAX_STATEMENT) - _OVERHEAD
        if _as_base64(value) < room or _as_text(value) < room:
            return None
        if self.max_packet > MAX_STATEMENT:
            return f"of {len(value):,} bytes doesn't fit in a MySQL statement of 32 MiB"
        return (
            f"of {len(value):,} bytes doesn't fit the server's max_allowed_packet of "
            f"{self.max_packet:,}; raise that setting"
        )

    def create(self, table: Table) -> list[str]:
        # One statement that can be repeated, because a schema change here can't be rolled back.
        lines = self.definitions(table)
        for index in table.indexes:
            lines.append(f"KEY {self.name(index.name)} ({index.without_where or index.columns})")
        body = ",\n    ".join(lines)
        return [
            f"CREATE TABLE IF NOT EXISTS {self.name(table.name)} (\n    {body}\n) "
            f"ENGINE = InnoDB ROW_FORMAT = DYNAMIC {EXACT}"
        ]

    async def refuse_held(self, db: Connection, key: int, ids: Sequence[str]) -> None:
        if self.least_wait:
            # One by one: given a list, MySQL may scan a small index, and meet other held ids.
            sql = "SELECT 1 FROM {jobs@id} WHERE id = :id AND queue_key = :key FOR SHARE NOWAIT"
            await db.query_all([self.bind(sql, {"id": name, "key": key}) for name in ids])

    async def undeletable(self, db: Connection, key: int, ids: Sequence[str]) -> set[str]:
        # An insert that meets its id in the index, even deleted, locks entries there to the end.
        sql = (
            "SELECT id FROM {jobs@id} WHERE id IN :ids AND queue_key = :key FOR UPDATE SKIP LOCKED"
        )
        return (
            set(ids) - {row[0] for row in await db.fetch(sql, ids=ids, key=key)} if ids else set()
        )

    def is_too_new(self, error: Exception) -> bool:
        return _code(error) == 1412

    async def is_transaction_open(self, db: Connection, lock: int) -> bool:
        sql = (
            "SELECT seq FROM {staged} FORCE INDEX (tx_lock) WHERE tx_lock = :key FOR UPDATE NOWAIT"
        )
        try:
            await db.fetch(sql, key=lock)
        except Exception as error:
            if _code(error) not in ROW_LOCKED:
                raise
            return True
        return False

    async def lock_schema(self, db: Connection) -> None:
        [(database,)] = await db.fetch(self.whereabouts)
        name = f"asyncqueue_{key_of(f'{database}.{self.prefix}'):x}"
        [(won,)] = await db.fetch(f"SELECT GET_LOCK(:name, {MIGRATION_PATIENCE})", name=name)
        if not won:
            raise StoreUnavailable("another process is still migrating the asyncqueue schema")

    async def limit_lock_wait(self, db: Connection) -> None:
        await db.run(Statement("SET SESSION lock_wait_timeout = 1"))

    async def diagnose(self, db: Connection) -> list[Finding]:
        [(version, packet, *durability)] = await db.fetch(
            "SELECT VERSION(), @@max_allowed_packet, @@innodb_flush_log_at_trx_commit, "
            "@@innodb_flush_method, @@log_bin, @@sync_binlog"
        )
        unsafe = _unsafe_settings(*durability)
        return [
            finding("version", None, version if "MariaDB" in version else f"MySQL {version}"),
            finding(
                "persistence",
                unsafe and f"{unsafe}: a crash of the server's machine can lose acknowledged jobs",
                "commits reach the disk before they are acknowledged",
            ),
            finding(
                "sizes",
                None,
                f"max_allowed_packet limits a payload or result to {packet >> 20} MiB",
            ),
        ]


def _unsafe_settings(flush: int, method: str | None, log_bin: int, sync_binlog: int) -> str:
    unsafe = {
        f"innodb_flush_log_at_trx_commit is {flush}": flush in (0, 2),
        f"innodb_flush_method is {method}": method in ("nosync", "littlesync"),
        # Recovery rolls back a transaction that the binary log lacks.
        f"the binary log is on and sync_binlog is {sync_binlog}": log_bin and sync_binlog != 1,
    }
    return ", and ".join(setting for setting, applies in unsafe.items() if applies)
