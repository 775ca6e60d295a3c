"""The backend behind an app, and how long a request keeps trying to reach it."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from asyncqueue.client.blocking import refuse_workflow_loop
from asyncqueue.client.session import Session
from asyncqueue.errors import ConfigurationError, StoreUnavailable
from asyncqueue.logs import log
from asyncqueue.stores import load_backend, package_for
from asyncqueue.stores.contract.store import Backend, Store, StoreOptions
from asyncqueue.values import checks
from asyncqueue.values.backoff import backoff

T = TypeVar("T")

_DEFAULT_FILE = "asyncqueue.db"
_PREFIX_VARIABLE = "ASYNCQUEUE_PREFIX"


class Client:
    """`target` is a URL, a redis-py client, a ready backend, None for the environment's, or a
    function that gives one of these on first use. A `prefix` of None is the environment's."""

    def __init__(
        self, target: object, prefix: str | None, options: StoreOptions, timeout: float
    ) -> None:
        if target is not None and not callable(target):
            package_for(target)
        self.given_prefix = prefix if prefix is None else _check_prefix("prefix", prefix)
        self._options = options
        self.timeout = timeout
        self._target = target
        self._loaded: list[Backend] = []
        self._sessions: dict[asyncio.AbstractEventLoop, Session] = {}

    @property
    def target(self) -> object:
        return self._target() if callable(self._target) else self._target

    @cached_property
    def options(self) -> StoreOptions:
        """Like the URL, the prefix is read on first use, when a program has loaded its settings."""
        variable = os.environ.get(_PREFIX_VARIABLE, "").strip()
        prefix = self.given_prefix or (variable and _check_prefix(_PREFIX_VARIABLE, variable))
        return replace(self._options, prefix=prefix or self._options.prefix)

    @property
    def backend(self) -> Backend:
        if not self._loaded:
            target = self.target or os.environ.get("ASYNCQUEUE_URL", "").strip()
            path = None if target else os.path.abspath(_DEFAULT_FILE)
            backend = (
                target
                if isinstance(target, Backend)
                else load_backend(target or f"sqlite:///{_DEFAULT_FILE}", self.options)
            )
            self._loaded.append(backend)  # threads may race here; the first to append wins
            if path and self._loaded[0] is backend:
                log.info("keeping jobs in SQLite; set ASYNCQUEUE_URL for another store", file=path)
        return self._loaded[0]

    def retarget(
        self, target: object = None, *, prefix: str | None = None, timeout: float | None = None
    ) -> Callable[[], None]:
        """Change the store under every handle that has this client. Call the result to undo it."""
        before = vars(self)
        self.__dict__ = vars(
            Client(
                self._target if target is None else target,
                prefix or self.given_prefix,
                self._options,
                timeout or self.timeout,
            )
        )
        return lambda: setattr(self, "__dict__", before)

    @property
    def sessions(self) -> list[Session]:
        """Those of every event loop, as they are now."""
        return list(self._sessions.values())

    def session(self) -> Session:
        loop = asyncio.get_running_loop()
        sessions = self._sessions
        session = sessions.get(loop)
        if session is None:
            refuse_workflow_loop("a request to the store")
            for old in list(sessions):
                if old.is_closed():
                    sessions.pop(old, None)
            session = Session(self.backend.open(), lambda: sessions.pop(loop, None))
            sessions[loop] = session
        return session

    async def ask(self, request: Callable[[Store], Awaitable[T]]) -> T:
        """`with_retries` for a request that needs only the store."""
        return await self.with_retries(lambda session: request(session.store))

    async def with_retries(self, request: Callable[[Session], Awaitable[T]]) -> T:
        """Send a request, again and again while the store is away, for at most `timeout`."""
        last: StoreUnavailable | None = None
        async with self.session() as session:
            try:
                async with asyncio.timeout(self.timeout):
                    pauses = backoff()
                    while True:
                        try:
                            return await request(session)
                        except StoreUnavailable as error:
                            last = error
                        await asyncio.sleep(next(pauses))
            except TimeoutError:
                raise StoreUnavailable(
                    str(last or f"{self.backend.description} did not answer in {self.timeout:g} s")
                ) from None


def _check_prefix(what: str, prefix: object) -> str:
    if isinstance(prefix, str) and re.fullmatch(r"[A-Za-z0-9_.:-]{1,40}", prefix):
        return prefix
    raise ConfigurationError(
        f"{what} must be 1 to 40 ASCII letters, digits and _ - . : got {checks.brief(prefix)}"
    )
