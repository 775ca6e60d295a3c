"""Enqueue some jobs, and watch a worker run them. One fails twice before it succeeds.

    python examples/quickstart.py

Jobs are kept in ./asyncqueue.db, or wherever ASYNCQUEUE_URL points. With --no-worker this only
enqueues and waits, and the work is left to another process:

    asyncqueue worker examples/quickstart.py
"""

import asyncio
import hashlib
import sys
from contextlib import nullcontext

from asyncqueue import App, Retry, Worker, current_job

app = App(prefix="quickstart")


@app.task(name="mine")
def mine(word: str, zeros: int) -> int:
    """Find a number that gives `word` a hash with leading zeros. A plain `def` gets a thread."""
    number = 0
    while not hashlib.sha256(f"{word}{number}".encode()).hexdigest().startswith("0" * zeros):
        number += 1
    return number


@app.task(name="publish", retry=Retry(attempts=5, base=0.5), timeout=10)
async def publish(numbers: dict[str, int]) -> str:
    """Stands in for a call to a service that is having a bad day."""
    attempt = current_job().attempt
    if attempt < 3:
        raise ConnectionError("the service is not answering")
    return f"published {len(numbers)} numbers on attempt {attempt}"


async def main() -> None:
    words = ["apple", "banana", "cherry"]
    async with nullcontext() if "--no-worker" in sys.argv else Worker(app):
        jobs = await app.enqueue_many(mine.call(word, zeros=4) for word in words)
        numbers = {word: await job.result(60) for word, job in zip(words, jobs, strict=True)}
        print("mined", numbers)

        job = await publish.enqueue(numbers)
        print(await job.result(timeout=60))
        for error in (await job.info()).errors:
            print(f"  attempt {error.attempt} had failed with {error}")


if __name__ == "__main__":
    asyncio.run(main())
