"""How much of a queue's work shares one exchange."""

from __future__ import annotations

from time import monotonic, thread_time

from asyncqueue.stores.contract.records import ExchangeResult
from asyncqueue.stores.contract.store import BATCH

_SMALLEST_HALF = 25
"""For fewer jobs, the extra round trip costs more than the overlap saves."""
_BUSY_SHARE = 1 / 3
_WINDOW = 0.02
"""Seconds. It spans many cycles, because the first one after a split runs no handler."""
_FEWEST_WORTH_A_PAUSE = 10
_PAUSE_FACTOR = 4
"""A pause, as a multiple of the time that the last exchange waited in line."""
_LONGEST_PAUSE = 0.05


class ClaimSizer:
    """When handlers return at once, a claim that fills every slot makes the worker and the store
    take turns. With two halves, one runs while the other is at the store.

    That doubles the round trips, so it pays only while the worker's own work is much of the cycle.
    With a distant or a slow store, whole claims are faster.
    """

    def __init__(self, concurrency: int) -> None:
        self.halving = False
        self._half = concurrency // 2
        self._wall, self._cpu = monotonic(), thread_time()

    def next_claim(self) -> int:
        """The most jobs that the next claim should take."""
        if self._half >= _SMALLEST_HALF and (wall := monotonic()) - self._wall > _WINDOW:
            cpu = thread_time()
            self.halving = cpu - self._cpu > (wall - self._wall) * _BUSY_SHARE
            self._wall, self._cpu = wall, cpu
        return min(self._half, BATCH) if self.halving else BATCH


def pause_after(result: ExchangeResult, running: int) -> float:
    """The most seconds to wait for running jobs to end before the next exchange.

    Where a queue's exchanges take turns, each costs the server as much as twenty jobs do. A worker
    that would only wait in line can instead let more jobs end, and settle them all at once. The
    line then gets shorter, and so does the pause.
    """
    if not result.more or running < _FEWEST_WORTH_A_PAUSE:
        return 0
    return min(result.contention / 1000 * _PAUSE_FACTOR, _LONGEST_PAUSE)
