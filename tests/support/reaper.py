"""Clean up after a process that died without doing so itself.

Run as a script, this reads what to clean from a pipe and acts when the pipe closes, which the
kernel sees to however the parent ends.
"""

import atexit
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

_lock = threading.Lock()
_reaper = None


def watch(target, ending=signal.SIGKILL):
    """Once this process is gone, send `ending` to a process group, or remove a folder."""
    _send(target, int(ending))


def forget(target):
    _send(target, None)


def _send(target, ending):
    global _reaper
    with _lock:
        if _reaper is None:
            _reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            atexit.register(_finish)
        if not _reaper.stdin.closed:
            _reaper.stdin.write(json.dumps([target, ending]).encode() + b"\n")


def _finish():
    _reaper.stdin.close()
    # A forked child that is still alive holds the pipe open.
    with contextlib.suppress(subprocess.TimeoutExpired):
        _reaper.wait(5)


def signal_group(group, number):
    """Signal a process group, and tell whether it still had a member."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _main():
    endings = dict(json.loads(line) for line in sys.stdin)
    left = {target: ending for target, ending in endings.items() if ending is not None}
    groups = [target for target in left if isinstance(target, int)]
    for group in groups:
        signal_group(group, left[group])
        signal_group(group, signal.SIGCONT)
    deadline = time.monotonic() + 2
    while groups and time.monotonic() < deadline:
        time.sleep(0.05)
        groups = [group for group in groups if signal_group(group, 0)]
    for group in groups:
        signal_group(group, signal.SIGKILL)
    for target in left:
        if isinstance(target, str):
            shutil.rmtree(target, ignore_errors=True)


if __name__ == "__main__":
    _main()
