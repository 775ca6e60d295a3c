"""The answer of a read that may have to be made again, after a step under the queue's lock."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

from asyncqueue.stores.sql.dialects.base import T


@dataclass(slots=True)
class Reading(Generic[T]):
    answer: T
    needs_admission: bool
    """The answer may change once the inbox is admitted and the staged entries are applied."""
    unwatched: list[str]
    """The unfinished jobs that aren't watched as closely as was asked."""
