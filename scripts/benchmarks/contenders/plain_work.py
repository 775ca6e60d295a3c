"""The body of a plain `def` handler, which notes each job's end in a file that processes share."""

import os
import struct
import time

END = struct.Struct("qd")
"""A process's id, and the time on the monotonic clock."""
SPINS = 300_000


def spin(count):
    """Pure Python, which holds the GIL throughout."""
    return sum(number * number for number in range(count))


def handler(path, spins):
    ends = os.open(path, os.O_WRONLY | os.O_APPEND)

    def handle(due):
        if spins:
            spin(spins)
        os.write(ends, END.pack(os.getpid(), time.monotonic()))
        return due

    return handle
