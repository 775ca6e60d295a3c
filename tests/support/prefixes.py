"""Prefixes whose tables exist already. Making them costs a SQL server more than most tests do."""

import uuid
from collections import deque
from contextlib import contextmanager

from asyncqueue.stores.sql.schema.tables import FORMAT, TABLES


def new_prefix():
    return f"t{uuid.uuid4().hex[:12]}"


class UsedPrefixes:
    def __init__(self, server):
        self._server = server
        self._connection = None
        self._free = deque()

    @contextmanager
    def lend(self):
        # One rests for a whole test, since the server may still be running a closed app's request.
        prefix = self._free.popleft() if len(self._free) > 1 else None
        if prefix is None or not self._empty(prefix):
            prefix = new_prefix()
        yield prefix
        self._free.append(prefix)

    def close(self):
        if self._connection is not None:
            self._connection.close()

    def _empty(self, prefix):
        """False if its last test made no tables."""
        self._connection = self._connection or self._server.connect()
        with self._connection.cursor() as cursor:
            try:
                cursor.execute(f"SELECT version FROM {prefix}_{FORMAT.name} WHERE stage IS NULL")
            except self._connection.ProgrammingError:
                return False
            if not cursor.fetchall():
                return False
            for table in TABLES:
                if table is not FORMAT:
                    cursor.execute(f"DELETE FROM {prefix}_{table.name}")
        return True
