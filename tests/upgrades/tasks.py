"""One program, for the released code and the current code alike.

Run as a script, it enqueues the numbers in a range, waits for them, and prints the results.
"""

import asyncio
import json
import sys

import asyncqueue
from asyncqueue import Limit, Requeue, Retry, current_job
from tests.support import Ledger, app_from_env

CODE = "new" if hasattr(asyncqueue, "Limiter") else "old"
GROUP_LIMIT = 2


def declare(app, ledger):
    app.queue(group_limit=Limit(concurrency=GROUP_LIMIT))

    async def work(n: int, padding: str = "") -> int:
        job = current_job()
        ledger.append("start", n=n, code=CODE, group=job.group, attempt=job.attempt)
        await job.progress(0.5)
        await asyncio.sleep(0.005)
        ledger.append("end", n=n, group=job.group)
        if n % 4 == 0 and job.attempt == 1:
            raise OSError("once")
        return n + len(padding)

    retried = app.task(name="retried", retry=Retry(base=0.01))(work)
    requeued = app.task(name="requeued", retry=Requeue(offset=2))(work)

    def call(n):
        task = requeued if n % 8 == 0 else retried
        options = {"group": f"g{n % 3}" if n % 2 else None, "priority": n % 3 - 1}
        return task.options(**options, delay=0.02 * (n % 5 == 0)).call(n, padding(n))

    return retried, call


def padding(n):
    return "x" * 3000 * (n % 7 == 0)


async def produce(app, call, numbers):
    await app.queue().resume()  # so that the queue exists, even with no numbers
    jobs = await app.enqueue_many(call(n) for n in numbers)
    return await asyncio.gather(*(job.result(60) for job in jobs))


if "pytest" not in sys.modules:
    app = app_from_env()
    _, call = declare(app, Ledger())

if __name__ == "__main__":
    print(json.dumps(asyncio.run(produce(app, call, range(*map(int, sys.argv[1:]))))))
