"""What the tests run in other processes: `python -m` this module, a name and arguments."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

from asyncqueue.stores import StoreOptions, load_backend
from asyncqueue.stores.contract.changes import Change
from asyncqueue.stores.sql.verbs.locked_queue import LockedQueue
from tests.stores.contract.driver import Claimer, add, job


async def on_signal(path):
    print("ready", flush=True)
    while not Path(path).exists():
        await asyncio.sleep(0.005)


async def enqueue(store, id):
    await add(store, id)


def _enqueue_together(barrier, id):
    barrier.wait()
    asyncio.run(main(enqueue, [id]))


def start_together(count):
    # Forked, which spares each of them the imports.
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(count)
    children = [context.Process(target=_enqueue_together, args=[barrier, n]) for n in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * count


async def cancel(store, id):
    assert await store.change("q", Change("cancel", [id])) == 1


async def enqueue_and_die(store, id):
    await add(store, id)
    os.kill(os.getpid(), signal.SIGKILL)


async def churn(store, name, count, go):
    """Add, claim and complete jobs. No verb is tried twice, so any error ends the process."""
    await store.queues()
    await on_signal(go)
    claimer = Claimer(store, name)
    for number in range(int(count)):
        await add(store, f"{name}-{number}")
        await claimer.settle(await claimer.take())


async def freeze_with_the_lock(store):
    async def work(db):
        await LockedQueue(db, "q").lock()
        print("locked", flush=True)
        # Sent to this thread, which might otherwise run on and commit before the stop reached it.
        signal.raise_signal(signal.SIGSTOP)

    await store.run(work)


async def fork(store):
    """The child goes on writing after the parent has closed its last connection."""
    await add(store, "parent")
    child_wrote, parent_closed = os.pipe(), os.pipe()

    async def child():
        own = backend.open()
        await own.add("q", [job("child before")])
        os.write(child_wrote[1], b".")
        os.read(parent_closed[0], 1)
        await own.add("q", [job("child after")])
        print("child sees", (await own.inspect("q")).counts["waiting"], flush=True)

    if not (pid := os.fork()):
        thread = threading.Thread(target=asyncio.run, args=[child()])
        thread.start()
        thread.join()
        os._exit(0)  # as in a crash: nothing is closed
    os.read(child_wrote[0], 1)
    await add(store, "parent again")
    await store.close()
    os.write(parent_closed[1], b".")
    os.waitpid(pid, 0)


async def main(function, arguments):
    store = backend.open()
    await function(store, *arguments)
    await store.close()


if __name__ == "__main__":
    _, name, url, prefix, *arguments = sys.argv
    backend = load_backend(url, StoreOptions(prefix=prefix))
    if name == "start_together":
        start_together(int(*arguments))
    else:
        asyncio.run(main(globals()[name], arguments))
