"""Ids, and the facts that travel with a job but mean nothing to a store."""

from __future__ import annotations

import os
from binascii import b2a_base64

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from asyncqueue.values import checks

_KEEP_CHOSEN = 30 * 86_400_000
_KEEP_GENERATED = 3_600_000
_ALPHANUMERIC = bytes.maketrans(b"+/", b"xy")


class Meta(TypedDict, total=False):
    """Most jobs have none of these. A release ignores keys that it doesn't know."""

    nonce: str
    """Marks an id that the caller chose, and tells this enqueue's replay from a duplicate."""
    timeout: float
    keep: float
    tick: int
    headers: dict[str, str]
    hook: bool
    """The job runs an `on_failure` hook."""
    workflow: bool
    parent: tuple[str, str]
    """The queue and the id of the workflow that made the job."""


_META = TypeAdapter(Meta)


def new_id() -> str:
    """Letters and digits with 83 random bits, so that forks and threads need no coordination.

    Fourteen is the most that Redis fits in a 16-byte allocation; the next size is twice that.
    """
    return b2a_base64(os.urandom(12))[:14].translate(_ALPHANUMERIC).decode()


def new_ids(count: int) -> list[str]:
    """Many of `new_id`, for one call to the operating system."""
    text = b2a_base64(os.urandom(12 * count)).translate(_ALPHANUMERIC).decode()
    return [text[start : start + 14] for start in range(0, 16 * count, 16)]


def dump(meta: Meta) -> bytes:
    return _META.dump_json(meta) if meta else b""


def load(data: bytes) -> Meta:
    """Damaged metadata counts as none: the job can run without it."""
    try:
        return _META.validate_json(data) if data else {}
    except ValueError:
        return {}


def retention(meta: Meta, keep: float | None = None) -> int:
    """How many milliseconds a completed or cancelled job is kept. The task's `keep` comes first."""
    if keep is None:
        keep = meta.get("keep")
    if keep is not None:
        return checks.millis(keep)
    return _KEEP_CHOSEN if "nonce" in meta else _KEEP_GENERATED
