"""The backend behind an app, and the patience that callers have with it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from asyncqueue.client.session import Session
from asyncqueue.errors import IncompatibleStore, StoreUnavailable
from asyncqueue.logs import log
from asyncqueue.stores import load_backend, package_for
from asyncqueue.stores.contract.store import FORMAT, Backend, Store, StoreOptions
from asyncqueue.values.backoff import backoff

T = TypeVar("T")

_DEFAULT_FILE = "asyncqueue.db"


class Client:
    """`target` is a URL, a redis-py client, a ready backend, None for the environment's, or a
    function that gives one of these on first use."""

    def __init__(self, target: object, options: StoreOptions, timeout: float) -> None:
        if target is not None and not callable(target):
            package_for(target)
        self.options = options
        self.timeout = timeout
        self._target = target
        self._loaded: list[Backend] = []
        self._upgraded = False
        self._sessions: dict[asyncio.AbstractEventLoop, Session] = {}

    @property
    def target(self) -> object:
        return self._target() if callable(self._target) else self._target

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
        before = dict(vars(self))
        options = replace(self.options, prefix=prefix or self.options.prefix)
        fresh = Client(self._target if target is None else target, options, timeout or self.timeout)
        vars(self).update(vars(fresh))
        return lambda: vars(self).update(before)

    @property
    def sessions(self) -> list[Session]:
        """Those of every event loop, as they are now."""
        return list(self._sessions.values())

    def session(self) -> Session:
        loop = asyncio.get_running_loop()
        sessions = self._sessions
        session = sessions.get(loop)
        if session is None:
            for old in list(sessions):
                if old.is_closed():
                    sessions.pop(old, None)
            session = Session(self.backend.open(), lambda: sessions.pop(loop, None))
            sessions[loop] = session
        return session

    async def require_upgrade(self, feature: str) -> None:
        """Refuse a feature while the store still admits code that would mishandle it."""
        if self._upgraded:
            return
        if (await self.ask(lambda store: store.format())).oldest < FORMAT:
            raise IncompatibleStore(
                f"{feature} can't be used while {self.backend.description} still admits the "
                "previous release; once no process runs that, run: asyncqueue migrate --finish"
            )
        self._upgraded = True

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
