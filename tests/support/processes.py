"""Child processes whose output is kept, and that never outlive their parent."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile

import psutil

from tests.support import ledger as ledgers
from tests.support import reaper
from tests.support.forks import Fork
from tests.support.programs import ROOT
from tests.support.waiting import DEADLINE, eventually, eventually_sync

PREFIX_VARIABLE = "ASYNCQUEUE_TEST_PREFIX"
_AT_REST = {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE}

# A shell's background job ignores Ctrl-C, and its children would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


def wait_until_frozen(pid):
    """SIGSTOP reaches one thread, and the others run on until that one has had a turn."""

    def is_frozen():
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            threads = [psutil.Process(t.id) for t in process.threads()] if psutil.LINUX else []
            return {each.status() for each in [process, *threads]} <= _AT_REST
        return not psutil.pid_exists(pid)

    eventually_sync(is_frozen, interval=0.002)


class Process:
    """A command, started at once in a process group of its own.

    `env` is added to the environment. `ending` is the signal that `close` sends first.
    """

    def __init__(self, command, *, env=None, ending=signal.SIGKILL, **popen):
        self.command = [str(word) for word in command]
        self._ending = ending
        self._final_output = None
        self._file = tempfile.NamedTemporaryFile("a+b")  # noqa: SIM115 (it lives until `close`)
        added = {name: str(value) for name, value in (env or {}).items()}
        self.popen = self._start({**os.environ, **added}, **popen)
        self.pid = self.popen.pid
        reaper.watch(self.pid, ending)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def returncode(self):
        return self.popen.poll()

    @property
    def alive(self):
        return self.returncode is None

    @property
    def output(self):
        """Standard output and standard error so far."""
        if self._final_output is not None:
            return self._final_output
        descriptor = self._file.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def logs(self, event=None, **fields):
        """The JSON lines of the output whose event contains `event` and that have these values."""
        lines = []
        for line in self.output.splitlines():
            if line.startswith("{"):
                with contextlib.suppress(ValueError):
                    lines.append(json.loads(line))
        return [
            line
            for line in lines
            if (event is None or event in str(line.get("event")))
            and all(line.get(name) == value for name, value in fields.items())
        ]

    async def logged(self, event=None, *, timeout=DEADLINE, **fields):
        """Wait for a line that `logs` would return, and return it."""

        def line():
            alive, found = self.alive, self.logs(event, **fields)
            if not found and not alive:
                raise RuntimeError(f"exited with {self.returncode}:\n{self.output}")
            assert found, f"no log line {event!r} {fields} in:\n{self.output}"
            return found[0]

        return await eventually(line, timeout=timeout)

    def signal(self, number, *, group=False):
        if not group:
            self.popen.send_signal(number)
        elif self._final_output is None:
            reaper.signal_group(self.pid, number)

    def terminate(self):
        self.signal(signal.SIGTERM)

    def kill(self):
        """`kill -9` the process and its children, and wait until it is gone."""
        self.signal(signal.SIGKILL, group=True)
        self.popen.wait()

    def freeze(self):
        self.signal(signal.SIGSTOP, group=True)
        wait_until_frozen(self.pid)

    def thaw(self):
        self.signal(signal.SIGCONT, group=True)

    async def wait(self, timeout=DEADLINE):
        """Wait for the process to exit, and return its code."""
        await eventually(self._exited, timeout=timeout)
        return self.returncode

    def wait_sync(self, timeout=DEADLINE):
        eventually_sync(self._exited, timeout=timeout)
        return self.returncode

    async def stop(self, timeout=DEADLINE):
        """Send SIGTERM, wait, and return the exit code."""
        self.terminate()
        return await self.wait(timeout)

    def close(self):
        """End the process and its children. The output stays readable."""
        if self._final_output is not None:
            return
        self.signal(self._ending)
        self.thaw()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(10)
        self.kill()
        reaper.forget(self.pid)
        self._final_output = self.output
        self._file.close()

    def _start(self, env, **popen):
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._file, "stderr": subprocess.STDOUT}
        return subprocess.Popen(self.command, env=env, start_new_session=True, **streams, **popen)

    def _exited(self):
        assert not self.alive, f"still running: {self.command}\n{self.output[-4000:]}"
        return True


class Python(Process):
    """`python WORDS...`, able to import from `tests`, and forked with the package imported.

    It is a `fresh` interpreter if that is asked for, or if `env` has a variable of Python's own.
    Ask for one to test what a process imports, or how it exits.
    """

    def __init__(self, *words, env=None, fresh=False, **options):
        env = env or {}
        self._fresh = fresh or any(name.startswith("PYTHON") for name in env)
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        env = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **env}
        super().__init__([sys.executable, *words], env=env, **options)

    def _start(self, env, **popen):
        if self._fresh:
            return super()._start(env, **popen)
        streams = os.devnull, self._file.name, self._file.name
        return Fork(self.command[1:], streams=streams, env=env, **popen)


class WorkerProcess(Python):
    """`python -m asyncqueue worker TARGET FLAGS...`.

    The target's module takes up `url` and `prefix` with `app_from_env()`, and the ledger with
    `Ledger()`.
    """

    def __init__(self, target, *flags, url=None, prefix=None, ledger=None, env=None, **popen):
        settings = {
            "ASYNCQUEUE_URL": url,
            PREFIX_VARIABLE: prefix,
            ledgers.VARIABLE: ledger and ledger.path,
            **(env or {}),
        }
        super().__init__(
            *("-m", "asyncqueue", "worker", target, *flags),
            env={name: value for name, value in settings.items() if value is not None},
            **popen,
        )


def app_from_env(**options):
    """The app for the URL and the prefix that `WorkerProcess` passed to this process."""
    from asyncqueue import App

    url = os.environ.get("ASYNCQUEUE_URL", "memory://")
    return App(url, prefix=os.environ.get(PREFIX_VARIABLE, "asyncqueue"), **options)
