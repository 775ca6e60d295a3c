"""A record of what handlers did, kept outside the store."""

import json
import os
import time
from pathlib import Path

VARIABLE = "ASYNCQUEUE_TEST_LEDGER"


class Ledger:
    """A file of JSON lines that any number of processes append to.

    Without a path it is the ledger that this process was given by `WorkerProcess(ledger=...)`.
    """

    def __init__(self, path=None):
        self._path = path
        self._entries = []
        self._offset = 0

    @property
    def path(self):
        return Path(self._path or os.environ[VARIABLE])

    def append(self, event, **fields):
        """Add an entry, with the writer's `pid` and the wall-clock time `at`."""
        line = json.dumps({"event": event, "pid": os.getpid(), "at": time.time(), **fields})
        # One unbuffered write in append mode: lines don't interleave, and `kill -9` loses none.
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            os.write(descriptor, line.encode() + b"\n")
        finally:
            os.close(descriptor)

    def entries(self, event=None, **fields):
        """The entries so far, in the order written, that have this event and these values."""
        self._catch_up()
        wanted = fields if event is None else {"event": event, **fields}
        return [e for e in self._entries if all(e.get(k) == v for k, v in wanted.items())]

    def count(self, event=None, **fields):
        return len(self.entries(event, **fields))

    def _catch_up(self):
        if self.path.exists():
            with self.path.open("rb") as file:
                file.seek(self._offset)
                fresh = file.read()
            whole = fresh[: fresh.rfind(b"\n") + 1]
            self._offset += len(whole)
            self._entries.extend(json.loads(line) for line in whole.splitlines())
