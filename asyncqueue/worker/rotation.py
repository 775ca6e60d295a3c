"""Whose turn it is, among a worker's queues."""

from __future__ import annotations

import math
import random
from collections.abc import Container, Mapping


class Rotation:
    """A cycle in which each queue has as many turns as its weight, spread evenly.

    The start is random, so that workers that each take one job and exit don't all favour the
    same queue.
    """

    def __init__(self, weights: Mapping[str, int]) -> None:
        unit = math.gcd(*weights.values())
        turns = [
            ((turn + 0.5) * unit / weight, index, queue)
            for index, (queue, weight) in enumerate(weights.items())
            for turn in range(weight // unit)
        ]
        self._cycle = [queue for _, _, queue in sorted(turns)]
        self._next = self._confirmed = random.randrange(len(self._cycle))

    def deal(self, slots: int, ready: Container[str]) -> dict[str, int]:
        """Share slots among the ready queues, one turn at a time."""
        size = len(self._cycle)
        places = (place % size for place in range(self._next, self._next + size))
        turns = [place for place in places if self._cycle[place] in ready]
        shares: dict[str, int] = {}
        if turns and slots > 0:
            rounds, extra = divmod(slots, len(turns))
            for index, place in enumerate(turns[:slots]):
                queue = self._cycle[place]
                shares[queue] = shares.get(queue, 0) + rounds + (index < extra)
            self._next = (turns[extra - 1] + 1) % size
        return shares

    def confirm(self) -> None:
        """A job was taken, so the turns dealt so far count."""
        self._confirmed = self._next

    def rewind(self) -> None:
        """Every queue is empty: take back the turns that found nothing."""
        self._next = self._confirmed
