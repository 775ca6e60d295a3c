"""The pauses between tries at anything that may work later."""

from __future__ import annotations

import random
from collections.abc import Iterator


def backoff(first: float = 0.05, longest: float = 1.0) -> Iterator[float]:
    """Seconds to pause: none at all, then from `first`, doubling up to `longest`.

    The first try follows at once because a stale connection is the usual cause of a failure.
    Jitter shortens each pause by up to half, so that processes that failed together spread out.
    """
    yield 0
    pause = first
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(pause * 2, longest)
