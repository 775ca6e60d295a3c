"""`rate_limit`, which in Celery spaces out one task's starts in each worker."""

from __future__ import annotations

import asyncio
import re
from time import monotonic

from asyncqueue import Snooze
from asyncqueue.celery.exceptions import ImproperlyConfigured

_UNITS = {None: 1, "s": 1, "m": 60, "h": 3600}
_SHORT_WAIT = 0.05
"""A job waits this long in its slot. For any longer, it goes back to the queue."""


class Pace:
    def __init__(self, task: str, rate: float | str) -> None:
        match = re.fullmatch(r"([0-9]*\.?[0-9]+)(?:/([smh]))?", str(rate))
        if match is None:
            raise ImproperlyConfigured(f"{task}: write rate_limit as 10/s, 10/m or 10/h: {rate!r}")
        count = float(match[1])
        self._interval = _UNITS[match[2]] / count if count else 0
        self._next_start = 0.0
        self._last_return = 0.0

    async def wait(self) -> None:
        now = monotonic()
        if (wait := self._next_start - now) > _SHORT_WAIT:
            # The jobs come back one interval apart, rather than all to compete for one start.
            self._last_return = max(self._last_return + self._interval, self._next_start)
            raise Snooze(self._last_return - now)
        self._next_start = max(self._next_start, now) + self._interval
        if wait > 0:
            await asyncio.sleep(wait)
