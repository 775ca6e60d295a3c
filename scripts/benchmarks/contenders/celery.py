"""Celery's prefork pool, with late acknowledgements. It keeps no results, which is its fastest."""

import sys

from celery import Celery

from scripts.benchmarks.contenders.plain_work import handler
from scripts.benchmarks.contenders.probe import ORDERS, main, produce

app = Celery(broker=ORDERS.url)
app.conf.update(
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    task_ignore_result=True,
    worker_prefetch_multiplier=ORDERS.prefetch,
)
handle = handler(ORDERS.ends, ORDERS.spins)


@app.task(name="work")
def work(due):
    return handle(due)


async def producer():
    with app.producer_or_acquire() as connection:

        async def one(due):
            work.apply_async((due,), producer=connection)

        await produce(one)


if __name__ == "__main__":
    command = [sys.executable, "-m", "celery", "--app", __spec__.name, "worker", "--pool=prefork"]
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=WARNING"]
    main(producer, [*command, *quiet, "--concurrency", ORDERS.processes])
