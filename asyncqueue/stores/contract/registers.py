"""Registers: small values that belong to no queue, and change by compare-and-set.

Named limiters keep their windows, holders and waiters in these, one for each group.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class RegisterWrite:
    expect: str
    """The revision that the register must have; empty for one that is absent or has lapsed."""
    revision: str
    """Letters and digits, at most 32; new with every write."""
    data: bytes
    keep: int
    """The register lapses this long after the write, and later writes reclaim its room."""
    signal: bool = False
    """Whether watchers that `listen` on `register_topic(name)` get `CHANGED`, with the group."""


@dataclass(frozen=True, slots=True)
class Register:
    name: str
    group: str
    now: int
    revision: str = ""
    written_at: int = 0
    """The store's time at the write."""
    data: bytes = b""


def register_topic(name: str) -> str:
    """What to pass to `Store.listen` as the queue. No queue's name has a tab."""
    return f"\t{name}"
