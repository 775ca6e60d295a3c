"""What holds up work in a store as a whole, rather than in one queue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime

from asyncqueue.api.app import App, state_of
from asyncqueue.operations.formats import duration, plural
from asyncqueue.values.model import Finding, LimiterInfo

_LIMITERS = 5


async def store_notices(app: App, now: datetime) -> list[Finding]:
    client = state_of(app).client
    notices = list(_limiters(await app.limiters(), now))
    # Only PostgreSQL has this check, and on Redis the others would cost a PUBLISH and a CONFIG.
    if client.backend.description.startswith("postgres"):
        findings = await client.ask(lambda store: store.diagnose())
        notices += (
            each for each in findings if each.check == "transactions" and each.level != "ok"
        )
    return notices


def _limiters(limiters: Sequence[LimiterInfo], now: datetime) -> Iterator[Finding]:
    blocking = [each for each in limiters if each.waiters or each.held_until]
    blocking.sort(key=lambda each: -each.waiters)
    for limiter in blocking[:_LIMITERS]:
        name = repr(limiter.name) + (f" of group {limiter.group!r}" if limiter.group else "")
        state = "at its limit"
        if limiter.held_until:
            state = f"on hold for another {duration((limiter.held_until - now).total_seconds())}"
        message = f"limiter {name} is {state}, with {plural(limiter.waiters, 'caller')} waiting"
        yield Finding(check="limiter", level="warning", message=message)
    if others := len(blocking[_LIMITERS:]):
        message = f"{plural(others, 'other limiter')} or groups are at a limit or on hold"
        yield Finding(check="limiter", level="warning", message=message)
