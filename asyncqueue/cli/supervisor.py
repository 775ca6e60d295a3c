"""Keeps a number of worker processes running, and ends them with itself."""

from __future__ import annotations

import math
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import IO

from asyncqueue.cli import process, stalls
from asyncqueue.cli.process import DRAIN, HAND_BACK, MISCONFIGURED, REACHED_MAX_TASKS, Settings
from asyncqueue.cli.shutdown import OVERTIME, deferring_ctrl_c, on_signals
from asyncqueue.logs import log
from asyncqueue.values.backoff import backoff

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0
_STEADY = 10.0
"""A child that lived this many seconds wasn't in a crash loop."""
_BURST_CRASHES = 5
"""A burst has to end, so it gives up on a child that crashes this often in a row."""


@dataclass(eq=False)
class _Slot:
    settings: Settings
    child: subprocess.Popen[bytes] | None = None
    report: IO[bytes] = field(default_factory=lambda: tempfile.TemporaryFile("a+b", 0))  # noqa: SIM115
    """Where the child writes its stacks if it stalls, or dies of a fault."""
    started_at: float = 0
    crashes: int = 0
    """How many of its children in a row have crashed soon after they started."""
    pauses: Iterator[float] = field(default_factory=backoff)
    due: float = 0
    """When to start a child if there is none, or else when to kill the one there is."""


class Supervisor:
    """Everything happens on the main thread; signals and other threads only post events."""

    def __init__(
        self, settings: Settings, processes: int, *, grace: float, reloading: bool
    ) -> None:
        self._grace = grace
        self._settings = settings
        self._reloading = reloading
        self._slots = [_Slot(settings.for_child(n, processes)) for n in range(processes)]
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopping = False
        self._code = 0

    def run(self) -> int:
        """Returns the exit code, once every child has ended."""
        on_signals(lambda at_once: self._events.put(partial(self._stop, at_once)))
        log.info("supervisor started", processes=len(self._slots))
        while self._slots:
            slot = min(self._slots, key=lambda slot: slot.due)
            try:
                # A second at most, as on Windows a signal doesn't interrupt the wait.
                event = self._events.get(timeout=min(1, max(0, slot.due - time.monotonic())))
            except Empty:
                event = partial(self._start_or_kill, slot)
            event()
        log.info("supervisor stopped")
        return self._code

    def reload(self, file: str) -> None:
        """Replace every child. Any thread may call it."""
        self._events.put(partial(self._reload, file))

    def _start_or_kill(self, slot: _Slot) -> None:
        if slot.due > time.monotonic():
            return
        slot.due = math.inf
        if slot.child is None:
            self._start(slot)
        else:
            log.warning("process did not stop in time; killing it", pid=slot.child.pid)
            slot.child.kill()

    def _start(self, slot: _Slot) -> None:
        slot.started_at = time.monotonic()
        # Windows can't pass on a descriptor, so there the stacks go to standard error.
        passed = [] if sys.platform == "win32" else [slot.report.fileno()]
        try:
            # A fresh interpreter, not a fork: it shares no connection or lock, and reads new code.
            with deferring_ctrl_c():
                child = slot.child = subprocess.Popen(
                    [sys.executable, "-m", process.__name__, *map(str, passed)],
                    stdin=subprocess.PIPE,
                    bufsize=0,
                    pass_fds=passed,
                )
        except OSError as error:
            self._crashed(slot, error=str(error))
            return
        _tell(child, slot.settings.dump())

        def wait() -> None:
            self._events.put(partial(self._exited, slot, child.pid, child.wait()))

        threading.Thread(target=wait, daemon=True).start()

    def _exited(self, slot: _Slot, pid: int, code: int) -> None:
        assert slot.child is not None and slot.child.stdin is not None
        slot.child.stdin.close()
        asked_to_stop, slot.child = slot.due != math.inf, None
        stacks = _read_and_clear(slot.report)
        if stalled := stalls.is_stall(stacks):
            log.error("process stopped answering, and was ended", pid=pid, stack=stacks)
        if self._stopping or (code == 0 and self._settings.burst):
            self._slots.remove(slot)
        elif asked_to_stop or stalled or code in (0, REACHED_MAX_TASKS):
            slot.crashes, slot.due = 0, 0
        elif self._reloading and code in (1, MISCONFIGURED):
            log.error("process failed; waiting for a file to change", pid=pid)
        elif code == MISCONFIGURED:
            self._code = 1
            self._stop(False)
        else:
            cause: dict[str, object] = (
                {"signal": signal.strsignal(-code)} if code < 0 else {"exit_code": code}
            )
            if stacks:  # a job crashed it, and workers set such a job aside, so restart at once
                slot.crashes, cause["stack"] = 0, stacks
            self._crashed(slot, pid=pid, **cause)

    def _crashed(self, slot: _Slot, **details: object) -> None:
        now = time.monotonic()
        slot.crashes = 1 if now - slot.started_at > _STEADY else slot.crashes + 1
        if slot.crashes == 1:
            slot.pauses = backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        if self._settings.burst and slot.crashes >= _BURST_CRASHES:
            log.error("process keeps crashing; giving up", **details)
            self._code = 1
            self._slots.remove(slot)
            return
        pause = round(next(slot.pauses), 3)
        log.error("process crashed", **details, restart_in=pause)
        slot.due = now + pause

    def _stop(self, at_once: bool) -> None:
        self._stopping = True
        self._slots = [slot for slot in self._slots if slot.child is not None]
        for slot in self._slots:
            self._ask_to_stop(slot, at_once)

    def _reload(self, file: str) -> None:
        if not self._stopping:
            log.info("reloading", file=file)
            for slot in self._slots:
                self._ask_to_stop(slot, at_once=True)

    def _ask_to_stop(self, slot: _Slot, at_once: bool) -> None:
        if slot.child is None:
            slot.due = 0
            return
        _tell(slot.child, HAND_BACK if at_once else DRAIN)
        grace = 0 if at_once else self._grace
        slot.due = min(slot.due, time.monotonic() + grace + OVERTIME + 1)


def _read_and_clear(report: IO[bytes]) -> str:
    report.seek(0)
    text = report.read().decode(errors="replace")
    report.truncate(0)
    return text.strip()


def _tell(child: subprocess.Popen[bytes], message: bytes) -> None:
    assert child.stdin is not None
    with suppress(OSError):  # it has died, and `_exited` will be called for it
        child.stdin.write(message)
