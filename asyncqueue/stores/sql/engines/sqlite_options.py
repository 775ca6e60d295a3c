"""The options of a SQLite URL, and who may read the file."""

from __future__ import annotations

import os
import sqlite3
import stat
import threading
from contextlib import suppress
from urllib.parse import parse_qsl

from asyncqueue.errors import ConfigurationError

_LEVELS = ("OFF", "NORMAL", "FULL", "EXTRA")
_FOR_OTHER_CLIENTS = {
    *("timeout", "busy_timeout", "check_same_thread", "isolation_level", "detect_types"),
    *("cached_statements", "cache", "foreign_keys", "connection_limit", "procedures"),
}
"""These tune the application's own connections, and say nothing about the file."""
_AS_WE_DO = {("mode", "rwc"), ("journal_mode", "wal")}
_PRIVATE, _SQLITE_DEFAULT = 0o600, 0o644
_creating = threading.Lock()


def pragmas(query: str) -> str:
    """The statements that set up a connection, given what follows the `?` of its URL."""
    level = "FULL"
    for name, value in parse_qsl(query, keep_blank_values=True):
        name = name.lower().removeprefix("_")
        if name == "synchronous":
            level = _LEVELS[int(value)] if value in ("0", "1", "2", "3") else value.upper()
            if level not in _LEVELS:
                raise ConfigurationError(
                    "the URL's synchronous= must be OFF, NORMAL, FULL or EXTRA"
                )
        elif name not in _FOR_OTHER_CLIENTS and (name, value.lower()) not in _AS_WE_DO:
            raise ConfigurationError(
                f"asyncqueue can't honour the SQLite URL's option {name}; remove it"
            )
    # On macOS, only fullfsync makes the drive itself write.
    return (
        f"PRAGMA synchronous = {level}; PRAGMA fullfsync = {level in ('FULL', 'EXTRA')}; "
        "PRAGMA journal_mode = WAL; PRAGMA cache_size = -16384; "
        "PRAGMA journal_size_limit = 33554432"
    )


def create_private(path: str) -> None:
    """Create the file for its owner alone, unless it exists. SQLite's side files copy its mode."""
    # Closing a file drops this process's locks on it, so no other thread may have opened it yet.
    # If the file can't be created, SQLite reports why.
    with _creating, suppress(OSError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, _PRIVATE))


def make_private(connection: sqlite3.Connection, path: str, prefix: str) -> None:
    """Close a file to other users, if it has SQLite's default mode and only the queue's tables."""
    with suppress(OSError):  # `diagnose` reports a file that stays readable
        if stat.S_IMODE(os.stat(path).st_mode) != _SQLITE_DEFAULT:
            return
        rows = connection.execute("SELECT DISTINCT tbl_name FROM sqlite_master").fetchall()
        ours = [name.startswith(f"{prefix}_") for (name,) in rows if not name.startswith("sqlite_")]
        if ours and all(ours):
            for suffix in ("", "-wal", "-shm"):
                os.chmod(path + suffix, _PRIVATE)
