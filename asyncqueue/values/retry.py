"""The two retry policies: by time and by position."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable

from asyncqueue.errors import ConfigurationError
from asyncqueue.logs import log
from asyncqueue.values import checks
from asyncqueue.values.checks import Duration

ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]

_DEFAULT_CAP = 3600.0
_MAX_OFFSET = 1000


class _Policy:
    def __init__(self, attempts: int, on: ErrorTypes) -> None:
        self.attempts = checks.integer("attempts (the total, with the first)", attempts, 1)
        kinds = on if isinstance(on, tuple) else (on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise ConfigurationError(
                f"on= must be an exception class or a tuple of them, got {checks.brief(on)}"
            )
        self.on = on

    def _allows(self, attempt: int, error: BaseException) -> bool:
        # The default means any failure, so it covers SystemExit and its kind too.
        return attempt < self.attempts and (self.on is Exception or self._covers(error))

    def _covers(self, error: BaseException) -> bool:
        if isinstance(error, self.on):
            return True
        return isinstance(error, BaseExceptionGroup) and all(map(self._covers, error.exceptions))


class Retry(_Policy):
    """Try again after `base * factor ** (attempt - 1)` seconds, at most `cap`.

    The default `cap` is one hour, or `base` if that is longer.

    `attempts` is the total. Jitter shortens each delay by up to half. Only errors of the types in
    `on` are retried. `delay` replaces the formula with a function from the failed attempt's number
    and its error to a duration, which is capped only if `cap` is given.
    """

    def __init__(
        self,
        attempts: int = 5,
        *,
        base: Duration = 1,
        factor: float = 2,
        cap: Duration | None = None,
        jitter: bool = True,
        on: ErrorTypes = Exception,
        delay: Callable[[int, BaseException], Duration] | None = None,
    ) -> None:
        super().__init__(attempts, on)
        if not isinstance(factor, int | float) or not 1 <= factor < 1e9:
            raise ConfigurationError(f"factor must be 1 or more, got {checks.brief(factor)}")
        if delay is not None:
            _check_delay(delay)
        self.base = checks.seconds("base", base)
        self.factor = float(factor)
        self.cap = max(_DEFAULT_CAP, self.base) if cap is None else checks.seconds("cap", cap)
        self.jitter = jitter
        self.delay = delay
        self._own_cap = checks.MAX_SECONDS if cap is None else self.cap

    def _wait(self, attempt: int, error: BaseException) -> float:
        if self.delay is not None:
            try:
                return min(checks.seconds("its value", self.delay(attempt, error)), self._own_cap)
            except BaseException as problem:
                log.warning(
                    "the retry delay function failed; using exponential backoff",
                    error=checks.brief(problem, 200),
                )
        try:
            wait = min(self.base * self.factor ** (attempt - 1), self.cap)
        except OverflowError:
            wait = self.cap if self.base else 0
        return wait * random.uniform(0.5, 1) if self.jitter else wait


def _check_delay(delay: Callable[..., object]) -> None:
    if inspect.iscoroutinefunction(delay):
        raise ConfigurationError("delay= takes a plain function, not an async one")
    try:
        checks.signature(delay).bind(1, Exception())
    except ValueError:
        pass  # a built-in that doesn't tell its signature
    except TypeError:
        raise ConfigurationError(
            "delay= takes a function of (attempt, error); for a fixed delay, "
            "use Retry(base=seconds, factor=1)"
        ) from None


class Requeue(_Policy):
    """Try again after the next `offset + 1` jobs, on another worker if there is one."""

    def __init__(self, attempts: int = 3, offset: int = 42, *, on: ErrorTypes = Exception) -> None:
        super().__init__(attempts, on)
        self.offset = checks.integer("offset", offset, -_MAX_OFFSET, _MAX_OFFSET)


def allows_retry(policy: Retry | Requeue, attempt: int, error: BaseException) -> bool:
    """Whether another attempt follows when this one fails with `error`."""
    return policy._allows(attempt, error)


def retry_delay(policy: Retry, attempt: int, error: BaseException) -> float:
    """Seconds between this failed attempt and the next."""
    return policy._wait(attempt, error)
