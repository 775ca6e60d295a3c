"""What signals mean to a worker's process, and the guarantee that the process then ends."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from asyncqueue.logs import log

OVERTIME = 5.0
"""Seconds past the grace for handing jobs back and leaving the lifespan."""
_CLEAN_UP = 2.0
"""Seconds for stray tasks, threads and exit hooks, once the worker itself has stopped."""


def on_signals(stop: Callable[[bool], None], *, ctrl_c: bool = True) -> None:
    """Call `stop(at_once)` on each signal to stop. Only a Ctrl-C that isn't the first is at once.

    SIGTERM never escalates, as init systems send it to a process and again to its group.
    """
    stopping = False

    def handle(number: int, frame: object) -> None:
        nonlocal stopping
        if ctrl_c or number != signal.SIGINT:
            at_once, stopping = stopping and number == signal.SIGINT, True
            stop(at_once)

    numbers = [signal.SIGTERM, signal.SIGINT]
    if sys.platform != "win32":
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # not under nohup
            numbers.append(signal.SIGHUP)
        # Or a process that a handler forks could not be terminated.
        os.register_at_fork(
            after_in_child=lambda: [signal.signal(n, signal.SIG_DFL) for n in numbers]
        )
    for number in numbers:
        signal.signal(number, handle)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


@contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """A child started in this block gets no Ctrl-C until it has called `on_signals`."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


class Deadline:
    """Ends the process at the earliest time set, whatever its loop and its threads are doing."""

    def __init__(self) -> None:
        self._times: SimpleQueue[float] = SimpleQueue()  # safe to use in a signal handler
        self._code: int | None = None
        threading.Thread(target=self._watch, name="asyncqueue-deadline", daemon=True).start()

    def stopping(self, grace: float) -> None:
        self._times.put(time.monotonic() + grace + OVERTIME)

    def stopped(self, code: int) -> None:
        self._code = code
        self._times.put(time.monotonic() + _CLEAN_UP)

    def _watch(self) -> None:
        end = self._times.get()
        with suppress(Empty):
            while True:
                end = min(end, self._times.get(timeout=max(0, end - time.monotonic())))
        # Writing may block too, on a pipe that nobody reads.
        flushing = threading.Thread(target=self._flush_output, daemon=True)
        with suppress(RuntimeError):  # the interpreter may be too far gone to start a thread
            flushing.start()
            flushing.join(0.5)
        os._exit(self._code or 0)

    def _flush_output(self) -> None:
        if self._code is None:
            log.warning("worker did not stop in time; its jobs return when their locks expire")
        sys.stdout.flush()
