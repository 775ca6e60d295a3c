"""Whose turn it is, among a worker's queues."""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Mapping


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
        self._places: dict[str, list[int]] = {queue: [] for queue in weights}
        for place, queue in enumerate(self._cycle):
            self._places[queue].append(place)
        self._next = self._confirmed = random.randrange(len(self._cycle))

    def deal(self, slots: int, ready: Collection[str]) -> dict[str, int]:
        """Share slots among the ready queues, one turn at a time. Other queues cost nothing."""
        size, start = len(self._cycle), self._next
        if not ready or slots <= 0:
            return {}
        if size == 1:
            return {self._cycle[0]: slots}
        ahead = sorted((place - start) % size for queue in ready for place in self._places[queue])
        rounds, extra = divmod(slots, len(ahead))
        shares: dict[str, int] = {}
        for index, distance in enumerate(ahead[:slots]):
            queue = self._cycle[(start + distance) % size]
            shares[queue] = shares.get(queue, 0) + rounds + (index < extra)
        self._next = (start + ahead[extra - 1] + 1) % size
        return shares

    def confirm(self) -> None:
        """A job was taken, so the turns dealt so far count."""
        self._confirmed = self._next

    def rewind(self) -> None:
        """Every queue is empty: take back the turns that found nothing."""
        self._next = self._confirmed
