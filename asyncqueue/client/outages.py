"""Waiting out a store's outage, for the work of an attempt, which has no deadline of its own."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from asyncqueue.errors import StoreFull, StoreUnavailable
from asyncqueue.values.backoff import backoff

T = TypeVar("T")


async def persist(request: Callable[[], Awaitable[T]]) -> T:
    """Repeat a request for as long as the store is absent or full."""
    pauses = backoff()
    while True:
        try:
            return await request()
        except (StoreUnavailable, StoreFull):
            await asyncio.sleep(next(pauses))
