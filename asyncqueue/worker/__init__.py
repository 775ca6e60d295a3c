"""The worker.

worker    the public face: options, start and stop
shift     one run, from the lifespan's entry to handing back
dealer    shares free slots among the queues, in `rotation`
fetcher   one for each queue: settles and claims in one round trip, at its `pace`
runner    runs one attempt, which `outcomes` turns into a verdict
leases    keeps locks alive, with the `watchdog` behind it
upkeep    limits, pruning, and the schedules that `ticker` fires
"""

from asyncqueue.worker.worker import Worker

__all__ = ["Worker"]
