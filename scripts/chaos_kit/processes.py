"""Workers and producers, each with its output in a file that outlasts it."""

import os
import signal

from tests.support import reaper
from tests.support.forks import Fork
from tests.support.processes import wait_until_frozen


class Forked:
    """Runs the `main()` of a module, in `folder`.

    A fresh interpreter for each would take most of the machine when faults are dense.
    """

    def __init__(self, name, module, arguments, folder, environment):
        self.name = name
        starting = folder / f"{name}.log"
        starting.touch()
        words = ["-c", f"from {module} import main; main()", *arguments]
        streams = os.devnull, starting, starting
        self._fork = Fork(words, streams=streams, env={**os.environ, **environment}, cwd=folder)
        self.pid = self._fork.pid
        self._log = starting.rename(folder / f"{name} pid {self.pid}.log")
        reaper.watch(self.pid)

    @property
    def code(self):
        """The exit code, or None while it lives."""
        return self._fork.poll()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def signal(self, number):
        self._fork.send_signal(number)
        if number == signal.SIGSTOP:  # or it could still take a lock after we have looked
            wait_until_frozen(self.pid)

    def close(self):
        self.signal(signal.SIGKILL)
        self._fork.wait()
        reaper.forget(self.pid)
