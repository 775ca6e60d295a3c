"""When to try a script of lua/short/, which costs a wasted round trip if it declines."""

from __future__ import annotations

_MOST_SKIPPED = 256


class ShortPath:
    """For one verb on one queue. Each refusal in a row doubles the calls that go the long way."""

    __slots__ = ("_penalty", "_to_skip")

    def __init__(self) -> None:
        self._penalty = 0
        self._to_skip = 0

    def is_worth_trying(self) -> bool:
        self._to_skip -= 1
        return self._to_skip < 0

    def record(self, *, served: bool) -> None:
        self._to_skip = 0 if served else self._penalty
        self._penalty = self._penalty // 2 if served else min(2 * self._penalty + 1, _MOST_SKIPPED)
