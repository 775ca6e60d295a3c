"""Celery's chord, with Redis as its result backend, which joins without polling."""

import sys
import time

from celery import Celery, chord

from scripts.benchmarks.contenders.probe import ORDERS, main, report

app = Celery(broker=ORDERS.url, backend=ORDERS.url)
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=64)


@app.task(name="child")
def child(number):
    return number


@app.task(name="count")
def count(results):
    return len(results)


async def producer():
    for size in (ORDERS.warm_up, ORDERS.count):
        began = time.monotonic()
        assert chord(map(child.s, range(size)))(count.s()).get(interval=0.01) == size
    report(seconds=time.monotonic() - began)


if __name__ == "__main__":
    command = [sys.executable, "-m", "celery", "--app", __spec__.name, "worker", "--pool=prefork"]
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=WARNING"]
    main(producer, [*command, *quiet, "--concurrency", 2])
