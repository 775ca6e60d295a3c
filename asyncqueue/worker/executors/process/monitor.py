"""The small process between a worker and its child, which sees that nothing outlives either.

A child that is stuck in native code can't notice that its worker has died, and a worker that was
killed can't end its children. The monitor waits for either to go, and then kills all that is below
it. It is run by its path, and forks the child before anything large has been imported.

Its arguments are three file descriptors (control, jobs, calls) and then the worker's `sys.path`.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import select
import signal
import sys
import time
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_BROADCAST_TIME = 0.2
"""Seconds within which a signal that is sent to a whole service has reached the monitor too."""
_STOPS = (signal.SIGTERM, signal.SIGHUP)


def main() -> None:
    control, jobs, calls = map(int, sys.argv[1:4])
    sys.path[:] = sys.argv[4:]
    for descriptor in (control, jobs, calls):
        os.set_inheritable(descriptor, False)
    if sys.platform == "linux":  # orphans, daemons included, then become our children
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    worker = os.getppid()
    broadcast = mmap.mmap(-1, 1)
    for number in _STOPS:
        signal.signal(number, lambda *_: broadcast.__setitem__(0, 1))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if child := os.fork():
        os.close(jobs)
        os.close(calls)
        _keep(worker, child, control)
    os.close(control)
    _outlast_broadcasts(broadcast)
    from asyncqueue.worker.executors.process.main import serve

    serve(jobs, calls)


def _outlast_broadcasts(broadcast: mmap.mmap) -> None:
    """systemd sends SIGTERM to every process of a service, and a running job should still get the
    worker's grace. Only a signal that is meant for the child alone ends it."""
    child = os.getpid()

    def handle(number: int, frame: object) -> None:
        if os.getpid() == child:
            time.sleep(0 if broadcast[0] else _BROADCAST_TIME)
            if broadcast[0]:
                return
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    for number in _STOPS:
        signal.signal(number, handle)
    # Or a process that a handler forks could not be terminated while it runs native code.
    os.register_at_fork(after_in_child=lambda: [signal.signal(n, signal.SIG_DFL) for n in _STOPS])


def _keep(worker: int, child: int, control: int) -> None:
    """Tell the worker the child's exit code, once nothing that the child started is left."""
    try:
        code = _wait(worker, child, control)
        _kill_descendants()
        os.write(control, b"%d" % code)
    finally:
        os.killpg(0, signal.SIGKILL)  # ourselves, and any orphans where we can't adopt them


def _wait(worker: int, child: int, control: int) -> int:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    events = select.poll()
    events.register(control, select.POLLIN)
    events.register(woken, select.POLLIN)
    # A process that the worker forked may hold the socket open after the worker has died.
    while os.getppid() == worker:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child:
            return os.waitstatus_to_exitcode(status)
        if not pid:
            ready = dict(events.poll(1000))
            if control in ready:
                break
            if woken in ready:
                os.read(woken, 4096)
    return -signal.SIGKILL


def _kill_descendants() -> None:
    import psutil  # here, since it may be found only on the worker's path

    # One of them may fork between the listing and its death, so list until none is left.
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with suppress(ChildProcessError):
            os.wait()


if __name__ == "__main__":
    main()
