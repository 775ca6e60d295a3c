"""Real Python processes, forked from a server that has already paid for the imports.

A fresh interpreter spends most of a second on those, which is longer than most tests use it for.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import types

from tests.support.waiting import eventually_sync

_FORKS = multiprocessing.get_context("forkserver")
_COMMANDS = "worker status lists enqueue jobs show changes queues store deployment"
_FORKS.set_forkserver_preload(
    [
        *(f"asyncqueue.cli.{name}" for name in _COMMANDS.split()),
        *(f"asyncqueue.stores.sql.engines.{name}" for name in ("file", "mysql", "postgres")),
        *("asyncqueue.stores.redis.store", "asyncqueue.worker.executors.process.executor"),
        *("asyncqueue.testing", "anyio._backends._asyncio", "time_machine", "uvloop"),
        *("tests.support.redis_servers", "tests.support.sql_servers", __name__),
    ]
)


class Fork:
    """Like `Popen([sys.executable, *words], start_new_session=True)`, with `streams` as the paths
    of its standard input, output and error.

    `words` begin with `-m`, `-c` or a script. The process runs no `atexit` handlers.
    """

    def __init__(self, words, *, streams, env, cwd=None):
        self.args = [*map(str, words)]
        arguments = self.args, [*map(str, streams)], env, str(cwd or os.getcwd())
        self._process = _FORKS.Process(target=_run, args=arguments)
        self._process.start()
        self.pid = self._process.pid
        eventually_sync(self._leads_its_group, interval=0.002, ignore=[ProcessLookupError])

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            try:
                os.kill(self.pid, number)
            except ProcessLookupError:
                self.wait()

    def _leads_its_group(self):
        return self.poll() is not None or os.getpgid(self.pid) == self.pid


def _run(words, streams, env, cwd):
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY), number)
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.stdin = os.fdopen(0)
    sys.stdout.reconfigure(write_through=True)
    kind, *rest = words
    sys.argv = rest if kind == "-m" else [kind, *rest[1:]] if kind == "-c" else words
    sys.path.insert(0, cwd if kind in ("-m", "-c") else os.path.dirname(os.path.abspath(kind)))
    if kind == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif kind == "-c":
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    else:
        runpy.run_path(kind, run_name="__main__")
