"""Wait for a condition, with a deadline that only a hang should reach."""

import asyncio
import inspect
import time

DEADLINE = 30
_TRUTHY = object()


async def eventually(probe, equals=_TRUTHY, *, timeout=DEADLINE, interval=None, ignore=()):
    """Call `probe`, sync or async, until its value is true or `equals`; return that value.

    A failed `assert` inside the probe, or an error among `ignore`, means "not yet". Without an
    `interval`, the pause between calls grows, or long waits would use up the machine.
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            last = probe()
            if inspect.isawaitable(last):
                last = await last
            if _holds(last, equals):
                return last
        except (AssertionError, *ignore) as error:
            last = error
        if time.monotonic() > deadline:
            _give_up(probe, equals, last, timeout)
        await asyncio.sleep(_pause(interval, deadline - timeout))


def eventually_sync(probe, equals=_TRUTHY, *, timeout=DEADLINE, interval=None, ignore=()):
    """`eventually`, for code with no event loop."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if _holds(last := probe(), equals):
                return last
        except (AssertionError, *ignore) as error:
            last = error
        if time.monotonic() > deadline:
            _give_up(probe, equals, last, timeout)
        time.sleep(_pause(interval, deadline - timeout))


def _pause(interval, began):
    return interval or max(0.02, min((time.monotonic() - began) / 10, 0.2))


def _holds(value, equals):
    return bool(value) if equals is _TRUTHY else value == equals


def _give_up(probe, equals, last, timeout):
    name = getattr(probe, "__qualname__", repr(probe))
    wanted = "a true value" if equals is _TRUTHY else repr(equals)
    cause = last if isinstance(last, BaseException) else None
    raise AssertionError(f"after {timeout} s, {name} gave {last!r}, not {wanted}") from cause
