"""The Redis store, for one server, Sentinel or Cluster.

endpoint  what a URL or a client says to connect to
link      one pipelined connection; `listener` is the subscribed one
topology  which server holds a key just now
router    sends a command to the right link, and names what went wrong
keys      a queue's keys and channels; `scripts` builds the Lua that uses them
record    jobs and outcomes as the Lua takes and returns them
store     the contract's verbs
"""

from __future__ import annotations

from asyncqueue.stores.base import Backend, Store, StoreOptions
from asyncqueue.stores.redis import endpoint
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
        return RedisStore(self._endpoint, self._options)


load = RedisBackend
