"""One child process, as its worker sees it."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from asyncqueue.errors import ProcessDied
from asyncqueue.worker.executors.process import errors
from asyncqueue.worker.executors.process.loading import AppLoader
from asyncqueue.worker.executors.process.messages import Channel, Raised
from asyncqueue.worker.executors.process.services import Services

_MONITOR = str(Path(__file__).with_name("monitor.py"))
_KILL_TIME = 1.0
"""Seconds that the monitor gets to end the child's tree, before the worker does that."""


class Child:
    """Making one starts the process. `ended` is done once all that it started has gone too."""

    def __init__(self, services: Services) -> None:
        self.services = services
        self.fresh_memory = 0
        """The bytes that it used before its first attempt."""
        self.used = False
        self._loop = asyncio.get_running_loop()
        self._process: psutil.Process | None = None
        self._jobs: asyncio.Future[Channel] = self._loop.create_future()
        self._killing: asyncio.TimerHandle | None = None
        with ExitStack() as theirs, ExitStack() as ours:
            pairs = [socket.socketpair() for _ in range(3)]
            self._control, jobs, calls = (ours.enter_context(near) for near, _ in pairs)
            passed = [theirs.enter_context(far).fileno() for _, far in pairs]
            # In a session of its own, a terminal's Ctrl-C reaches only the worker.
            self._monitor = subprocess.Popen(
                [sys.executable, "-P", _MONITOR, *map(str, [*passed, *sys.path])],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,
            )
            ours.pop_all()
        self._control.setblocking(False)
        self.ended = asyncio.create_task(self._attend(jobs, calls))

    @property
    def alive(self) -> bool:
        return self._killing is None and not self.ended.done()

    async def load(self, loader: AppLoader) -> None:
        """Wait until it can run attempts, or raise why it can't."""
        await asyncio.shield(self._jobs)
        answer = await self.ask(loader)
        if isinstance(answer, Raised):
            raise errors.unpack(answer)
        self._process = psutil.Process(answer)
        self.fresh_memory = self.memory()

    async def ask(self, message: object) -> Any:
        jobs = self._jobs.result()
        jobs.send(message)
        try:
            return await jobs.receive()
        except EOFError:
            pass
        # The monitor is about to say why, unless the child has only closed its end of the socket.
        await asyncio.wait([self.ended], timeout=_KILL_TIME)
        await self.end()
        raise ProcessDied(f"the child process {_explain(self.ended.result())}")

    def memory(self) -> int:
        return 0 if self._process is None else _resident(self._process)

    def descendants_memory(self) -> int:
        """The bytes used by what it has started. This reads the system's whole process table."""
        return sum(_resident(process) for process in self._family() if process != self._process)

    def retire(self, patience: float) -> None:
        """Let it leave its lifespan and exit, and kill it if that takes longer than `patience`."""
        if self._process is None:
            self.kill()
        elif self.alive:
            self._jobs.result().close()
            self._killing = self._loop.call_later(patience, self.kill)

    def kill(self) -> None:
        if not self.ended.done():
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)
            if self._killing is not None:
                self._killing.cancel()
            self._killing = self._loop.call_later(_KILL_TIME, self._kill_all)

    async def end(self) -> None:
        self.kill()
        await asyncio.wait([self.ended])

    async def _attend(self, jobs: socket.socket, calls: socket.socket) -> int | None:
        """Serve the child until it ends. Returns its exit code, unless the monitor was killed."""
        report = b""
        with ExitStack() as cleanup:
            cleanup.enter_context(self._control)
            cleanup.callback(lambda: self._reap(reported=bool(report)))
            job_channel, call_channel = [
                Channel(*await asyncio.open_connection(sock=end)) for end in (jobs, calls)
            ]
            cleanup.callback(job_channel.close)
            cleanup.callback(call_channel.close)
            self._jobs.set_result(job_channel)
            cleanup.callback(asyncio.create_task(self.services.serve(call_channel)).cancel)
            with suppress(OSError):
                while part := await self._loop.sock_recv(self._control, 16):
                    report += part
        return int(report) if report else None

    def _kill_all(self) -> None:
        """Do the monitor's work, since it is stuck or dead, or the event loop is closing."""
        for process in self._family():
            with suppress(psutil.Error):
                process.kill()
        with suppress(OSError):
            os.killpg(self._monitor.pid, signal.SIGKILL)

    def _family(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self._monitor.pid).children(recursive=True)
        except psutil.Error:
            return []

    def _reap(self, *, reported: bool) -> None:
        if self._killing is not None:
            self._killing.cancel()
        if not reported:
            self._kill_all()
        self._monitor.wait()


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def _explain(code: int | None) -> str:
    if code is None:
        return "was killed, together with the process that watched over it"
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = "perhaps by the system, for lack of memory" if name == "SIGKILL" else None
    return f"was killed by {name} ({hint or signal.strsignal(-code)})"
