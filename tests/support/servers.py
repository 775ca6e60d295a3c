"""What every server launcher shares: a port, a folder and a life cycle."""

import contextlib
import os
import pwd
import random
import shutil
import signal
import socket
import tempfile
from pathlib import Path

from tests.support import reaper
from tests.support.processes import Process
from tests.support.waiting import eventually_sync

HOST = "127.0.0.1"
START_DEADLINE = 90


class Port:
    """A loopback port that stays ours until `close`, whether or not anything listens on it.

    It lies below the range that the kernel hands out, so no connection takes it while a server
    restarts. A UDP socket on the same number keeps parallel test runs off it.
    """

    def __init__(self):
        while True:
            self.number = random.SystemRandom().randrange(12_000, 32_000)
            self._claim = socket.socket(type=socket.SOCK_DGRAM)
            with contextlib.suppress(OSError), socket.socket() as trial:
                self._claim.bind((HOST, self.number))
                trial.bind((HOST, self.number))
                return
            self._claim.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._claim.close()


class Launcher:
    """Use in a `with` block, or call `start()` and in the end `close()`."""

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()


class Server(Launcher):
    """One server process. It keeps its port and folder across `stop`, `kill` and `start`."""

    host = HOST
    stop_signal = signal.SIGTERM
    kill_signal = signal.SIGKILL
    refuses_root = False
    home = "/tmp"
    """Where folders are made. Not the user's TMPDIR, which may be private, or too long for a unix
    socket's path."""

    def __init__(self):
        self._ports = []
        self.port = self.reserve_port()
        self.process = None
        self.folder = Path(tempfile.mkdtemp(prefix="asyncqueue-", dir=self.home))
        reaper.watch(str(self.folder))
        self._account = {}
        if self.refuses_root and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    @property
    def address(self):
        return f"{self.host}:{self.port}"

    @property
    def alive(self):
        return self.process is not None and self.process.alive

    def reserve_port(self):
        self._ports.append(Port())
        return self._ports[-1].number

    def start(self, *, wait=True):
        """Start the server unless it is running, and wait until it answers."""
        if not self.alive:
            self.kill()
            self.process = self._spawn(self._prepare(), ending=self.kill_signal)
        if wait:
            eventually_sync(self._started, timeout=START_DEADLINE)
        return self

    def stop(self):
        """Shut down cleanly."""
        if self.alive:
            self.process.signal(self.stop_signal)
            self.thaw()
            self.process.wait_sync(START_DEADLINE)
        self.kill()

    def kill(self):
        """End at once, as in a crash."""
        if self.process is not None:
            self.process.close()

    def restart(self, *, kill=False):
        (self.kill if kill else self.stop)()
        return self.start()

    def freeze(self):
        self.process.freeze()

    def thaw(self):
        self.process.thaw()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
        reaper.forget(str(self.folder))
        for port in self._ports:
            port.close()

    def _prepare(self):
        """Set the folder up if that is still to do, and return the server's command."""
        raise NotImplementedError

    def _probe(self):
        """Raise unless the server is ready."""
        raise NotImplementedError

    def _spawn(self, command, **options):
        return Process(command, cwd=self.folder, **self._account, **options)

    def _run(self, *command):
        with self._spawn(command) as process:
            if process.wait_sync(START_DEADLINE) != 0:
                raise RuntimeError(f"{command[0]} failed:\n{process.output}")

    def _started(self):
        if not self.alive:
            raise RuntimeError(f"{type(self).__name__} did not start:\n{self.process.output}")
        try:
            self._probe()
        except Exception as error:
            raise AssertionError(f"{error!r}\n{self.process.output[-2000:]}") from error
        return True
