"""Workers and producers, forked from a server that has already paid for the imports.

A fresh interpreter for each would take most of the machine when faults are dense.
"""

import multiprocessing
import os
import signal
import sys
from importlib import import_module

from tests.support import reaper

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("asyncqueue.cli.worker", "asyncqueue.workflows", "asyncqueue.stores.redis.store"),
        *("asyncqueue.stores.sql.engines.server", "asyncpg", "asyncmy", "uvloop"),
        *("scripts.chaos_kit.stores", __name__),
    ]
)


class Forked:
    """Runs the `main()` of a module, in `folder`, with its output in a file there."""

    def __init__(self, name, module, arguments, folder, environment):
        self.name = name
        self._process = _FORKS.Process(
            target=_run, args=(name, module, [*map(str, arguments)], folder, environment)
        )
        self._process.start()
        self.pid = self._process.pid
        self._log = _log_of(folder, name, self.pid)
        reaper.watch(self.pid)

    @property
    def code(self):
        """The exit code, or None while it lives."""
        return self._process.exitcode

    @property
    def output(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def signal(self, number):
        if self.code is None:
            try:
                os.kill(self.pid, number)
            except ProcessLookupError:
                self._process.join()

    def close(self):
        self.signal(signal.SIGKILL)
        self._process.join()
        reaper.forget(self.pid)


def _log_of(folder, name, pid):
    return folder / f"{name} pid {pid}.log"


def _run(name, module, arguments, folder, environment):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    log = os.open(_log_of(folder, name, os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = [module, *arguments]
    import_module(module).main()
