"""Child processes whose output is kept, and that never outlive their parent."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile

from tests.support import ledger as ledgers
from tests.support import reaper
from tests.support.programs import ROOT
from tests.support.waiting import DEADLINE, eventually, eventually_sync

PREFIX_VARIABLE = "ASYNCQUEUE_TEST_PREFIX"

# A shell's background job ignores Ctrl-C, and its children would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


class Process:
    """A command, started at once in a process group of its own.

    `env` is added to the environment. `ending` is the signal that `close` sends first.
    """

    def __init__(self, command, *, env=None, ending=signal.SIGKILL, **popen):
        self.command = [str(word) for word in command]
        self._ending = ending
        self._final_output = None
        self._file = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lives until `close`)
        self.popen = subprocess.Popen(
            self.command,
            env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
            stdin=subprocess.DEVNULL,
            stdout=self._file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **popen,
        )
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

    def _exited(self):
        assert not self.alive, f"still running: {self.command}\n{self.output[-4000:]}"
        return True


class WorkerProcess(Process):
    """`python -m asyncqueue worker TARGET FLAGS...`, able to import from `tests`.

    The target's module takes up `url` and `prefix` with `app_from_env()`, and the ledger with
    `Ledger()`.
    """

    def __init__(self, target, *flags, url=None, prefix=None, ledger=None, env=None, **popen):
        settings = {
            "ASYNCQUEUE_URL": url,
            PREFIX_VARIABLE: prefix,
            ledgers.VARIABLE: ledger and ledger.path,
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
            "PYTHONUNBUFFERED": "1",
            **(env or {}),
        }
        super().__init__(
            [sys.executable, "-m", "asyncqueue", "worker", target, *flags],
            env={name: value for name, value in settings.items() if value is not None},
            **popen,
        )


def app_from_env(**options):
    """The app for the URL and the prefix that `WorkerProcess` passed to this process."""
    from asyncqueue import App

    url = os.environ.get("ASYNCQUEUE_URL", "memory://")
    return App(url, prefix=os.environ.get(PREFIX_VARIABLE, "asyncqueue"), **options)
