"""One Celery program, with Celery's defaults. `BENCH_SIDE` says whose `celery` it imports.

Run as a script, it sends a backlog, or times a chord. A task's end is noted in a file.
"""

import os
import struct
import sys
import time

if os.environ["BENCH_SIDE"] == "celery":
    from celery import Celery, chord, group
else:
    from asyncqueue.celery import Celery, chord, group

END = struct.Struct("id")

app = Celery(broker=os.environ["BENCH_URL"], backend=os.environ["BENCH_URL"])
app.conf.worker_pool = os.environ["BENCH_POOL"]
app.conf.worker_prefetch_multiplier = int(os.environ["BENCH_PREFETCH"])
ends = os.open(os.environ["BENCH_ENDS"], os.O_WRONLY | os.O_APPEND)


@app.task(name="work")
def work(number):
    os.write(ends, END.pack(os.getpid(), time.monotonic()))
    return number


@app.task(name="total")
def total(numbers):
    return sum(numbers)


def backlog(size):
    group(map(work.s, range(size))).delay()


def delays(size):
    work.delay(0)
    began = time.monotonic()
    for number in range(size):
        work.delay(number)
    print(size / (time.monotonic() - began))


def chords(size):
    for count in (size // 4, size):  # the first warms both ends up
        began = time.monotonic()
        value = chord([*map(work.s, range(count))])(total.s()).get(120, interval=0.01)
        assert value == sum(range(count))
    print(size / (time.monotonic() - began))


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
