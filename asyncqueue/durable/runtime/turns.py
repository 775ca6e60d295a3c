"""Telling when a workflow's branches have all got as far as they can.

asyncio can't say that a set of tasks is blocked. But it takes an outcome two turns of the event
loop to pass up through a gather or a task group, so after enough turns the branches must be.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextvars import Context
from typing import cast

from asyncqueue.client.session import Session

_QUIET_TURNS = 16


class Turns:
    """Counts an event loop's turns, for all its workflows and only while one is waiting."""

    def __init__(self) -> None:
        self.count = 0
        self._loop = asyncio.get_running_loop()
        self._context = Context()
        self._callbacks: dict[int, list[Callable[[], None]]] = defaultdict(list)
        self._counting = False

    @classmethod
    def of(cls, session: Session) -> Turns:
        if cls not in session.parts:
            session.parts[cls] = cls()
        return cast(Turns, session.parts[cls])

    def call_at(self, turn: int, callback: Callable[[], None]) -> None:
        self._callbacks[turn].append(callback)
        if not self._counting:
            self._counting = True
            self._loop.call_soon(self._turn, context=self._context)

    async def close(self) -> None:
        """The count stops by itself."""

    def _turn(self) -> None:
        self.count += 1
        for callback in self._callbacks.pop(self.count, ()):
            callback()
        self._counting = bool(self._callbacks)
        if self._counting:
            self._loop.call_soon(self._turn, context=self._context)


class Quiet:
    """`reached` is true, and `wake` is called, once enough turns have passed since `reset`."""

    def __init__(self, turns: Turns, wake: Callable[[], None]) -> None:
        self.reached = True
        self._turns = turns
        self._wake = wake
        self._at = 0

    def reset(self) -> None:
        """A branch may be on its way to another call."""
        self._at = self._turns.count + _QUIET_TURNS
        if self.reached:
            self.reached = False
            self._turns.call_at(self._at, self._check)

    def _check(self) -> None:
        if self._at > self._turns.count:
            self._turns.call_at(self._at, self._check)
        else:
            self.reached = True
            self._wake()
