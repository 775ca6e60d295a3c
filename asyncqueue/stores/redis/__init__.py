"""The Redis store, for one server, Sentinel or Cluster."""

from __future__ import annotations

from asyncqueue.stores.contract.store import Backend, Store, StoreOptions
from asyncqueue.stores.redis.connection import endpoint
from asyncqueue.stores.redis.migrations import migrate_on_first_use
from asyncqueue.stores.redis.runner import Runner
from asyncqueue.stores.redis.store import RedisStore

__all__: list[str] = []


class RedisBackend(Backend):
    def __init__(self, target: object, options: StoreOptions) -> None:
        self._endpoint = (
            endpoint.from_url(target) if isinstance(target, str) else endpoint.from_client(target)
        )
        self._options = options
        self.description = self._endpoint.description

    def open(self) -> Store:
        return RedisStore(Runner(self._endpoint, self._options, migrate_on_first_use))


load = RedisBackend
