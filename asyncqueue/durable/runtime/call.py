"""One call of a workflow's code that is still open."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any

from asyncqueue.durable.history.events import Event
from asyncqueue.durable.history.history import Record
from asyncqueue.durable.history.identity import CallId

AFTER_ENTRIES = 1 << 62
DEADLINE = AFTER_ENTRIES + 1
"""Within one millisecond, entries of the journal come first, then steps, and then deadlines."""


@dataclass(slots=True)
class Conclusion:
    """A call's last event, which has its outcome, and its result."""

    event: Event
    result: bytes = b""
    at: int | None = None
    """When the outcome reached the store or fell due. None if it has only now come about."""
    order: int = DEADLINE
    """For an outcome that is an entry of the journal, that entry's order."""


Work = Callable[[Any, "Call"], Coroutine[Any, Any, Conclusion]]
"""Carries a call out, given the attempt's `Runner`. It runs on the worker's event loop."""


@dataclass(slots=True, eq=False)
class Call:
    id: CallId
    work: Work | None
    """None for a patch, which has nothing to wait for."""
    given: str = ""
    arguments: str = ""
    record: Record | None = None
    context: Context = field(default_factory=Context)
    """A copy of the context variables of the code that made the call."""
    is_direct: bool = False
    """Its work needs no task. See `runner.py`."""
    waiters: list[asyncio.Future[None]] = field(default_factory=list)
    """On the workflow's event loop. Calls with one chosen id share an outcome."""

    @property
    def until(self) -> int | None:
        """The recorded end of the call's wait."""
        return self.record.until if self.record else None
